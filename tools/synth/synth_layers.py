"""The parts that the models of synth_shapes.py are made of."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int  # of one expert, if there are experts
    vocab: int
    rope_base: float
    experts: int = 0
    top_k: int = 0
    tied: bool = False
    context: int = 32768
    dense_ffn: int = 0  # an MLP beside the experts
    state_heads: int = 0  # of a recurrent layer
    window: int = 0
    full_kv_heads: int = 0  # Gemma: of the layers that do not slide
    layer_input: int = 0  # Gemma: width of each layer's own embedding
    mtp: bool = False
    joined: bool = False


# How many times larger the embedding is than one branch's output.
DOMINANCE = 32.0

Keys = dict[str, object]


@dataclass(frozen=True)
class Tensor:
    name: str
    dims: tuple[int, ...]  # the fastest first
    kind: str = ""  # empty until the mix decides
    gain: float = 1.0  # a matrix's spread, times sqrt(fan_in)
    mean: float | tuple[float, ...] = 0.0  # F32 only
    spread: float | None = None  # F32 only, in place of gain
    read: float = 1.0  # the share that one decoded token reads


def matrix(name: str, *dims: int, kind: str = "") -> Tensor:
    return Tensor(f"{name}.weight", dims, kind)


def floats(name: str, *dims: int, mean: float = 0.0, spread: float = 0.01) -> Tensor:
    return Tensor(name, dims, "F32", mean=mean, spread=spread)


def norm(name: str, *dims: int, gain: float = 1.0) -> Tensor:
    return floats(f"{name}.weight", *dims, mean=gain, spread=0.05 * gain)


def block(index: int, layer: Iterable[Tensor]) -> Iterator[Tensor]:
    for t in layer:
        yield replace(t, name=f"blk.{index}.{t.name}")


def ends(s: Shape, gain: float) -> Iterator[Tensor]:
    read = 1.0 if s.tied else 1 / s.vocab
    yield Tensor("token_embd.weight", (s.hidden, s.vocab), gain=gain, read=read)
    yield norm("output_norm", s.hidden)
    if not s.tied:
        yield matrix("output", s.hidden, s.vocab)


def dominant_ends(s: Shape) -> Iterator[Tensor]:
    # A large embedding, since small projections would underflow their f16 scales.
    return ends(s, DOMINANCE * math.sqrt(s.hidden))


def attention(s: Shape, gated: bool = False) -> Iterator[Tensor]:
    q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
    yield matrix("attn_q", s.hidden, 2 * q if gated else q)
    yield matrix("attn_k", s.hidden, kv)
    yield matrix("attn_v", s.hidden, kv)
    yield matrix("attn_output", q, s.hidden)


def head_norms(s: Shape, key_gain: float = 1.0) -> Iterator[Tensor]:
    yield norm("attn_q_norm", s.head_dim)
    yield norm("attn_k_norm", s.head_dim, gain=key_gain)


def mlp(s: Shape, width: int, suffix: str = "", gated: bool = True) -> Iterator[Tensor]:
    if gated:
        yield matrix(f"ffn_gate{suffix}", s.hidden, width)
    yield matrix(f"ffn_up{suffix}", s.hidden, width)
    yield matrix(f"ffn_down{suffix}", width, s.hidden)


def stacked(s: Shape, expert: Iterable[Tensor]) -> Iterator[Tensor]:
    for t in expert:
        yield replace(t, dims=(*t.dims, s.experts), read=s.top_k / s.experts)


def router(s: Shape) -> Tensor:
    return matrix("ffn_gate_inp", s.hidden, s.experts, kind="F32")


def biased_experts(s: Shape, shared: int, gated: bool) -> Iterator[Tensor]:
    yield router(s)
    yield floats("exp_probs_b.bias", s.experts, spread=0.001)
    yield from stacked(s, mlp(s, s.ffn, "_exps", gated))
    yield from mlp(s, shared, "_shexp", gated)


def biased_expert_keys(scale: float) -> Keys:
    return {
        "expert_shared_count": 1,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_weights_norm": True,
        "expert_weights_scale": scale,
    }


def recurrence(channels: int, *heads: int) -> Iterator[Tensor]:
    """The convolution, and rates at which a state fades over tens of tokens."""
    yield matrix("ssm_conv1d", 4, channels, kind="F32")
    yield floats("ssm_dt.bias", heads[-1], mean=-3.0, spread=0.5)
    yield floats("ssm_a", *heads, mean=-1.0, spread=0.1)


def recurrence_keys(s: Shape, groups: int, width: int) -> Keys:
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": groups,
        "ssm.time_step_rank": s.state_heads,
        "ssm.inner_size": width * s.state_heads,
    }
