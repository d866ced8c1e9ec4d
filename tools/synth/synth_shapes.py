"""The tensors and settings of the models that synth_gguf.py writes, as llama.cpp names them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from synth_layers import (
    DOMINANCE,
    Keys,
    Shape,
    Tensor,
    attention,
    biased_expert_keys,
    biased_experts,
    block,
    dominant_ends,
    ends,
    floats,
    head_norms,
    matrix,
    mlp,
    norm,
    recurrence,
    recurrence_keys,
    router,
    stacked,
)

# fmt: off
SHAPES = {
    "llama-1b": Shape("llama", 16, 2048, 32, 8, 64, 8192, 128256, 5e5, tied=True),
    "llama-3b": Shape("llama", 28, 3072, 24, 8, 128, 8192, 128256, 5e5, tied=True),
    "llama-8b": Shape("llama", 32, 4096, 32, 8, 128, 14336, 128256, 5e5),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 32, 4, 128, 768, 151936, 1e6, 128, 8),
    "qwen3.5-9b": Shape("qwen35", 32, 4096, 16, 4, 256, 12288, 248320, 1e7,
        context=262144, state_heads=32),
    "qwen3.5-27b": Shape("qwen35", 64, 5120, 24, 4, 256, 17408, 248320, 1e7,
        context=262144, state_heads=48),
    "qwen3.5-35b-a3b": Shape("qwen35moe", 40, 2048, 16, 2, 256, 512, 248320, 1e7, 256, 8,
        context=262144, state_heads=32, dense_ffn=512),
    "gemma4-e4b": Shape("gemma4", 42, 2560, 8, 2, 256, 10240, 262144, 1e6,
        tied=True, context=131072, window=512, full_kv_heads=2, layer_input=256),
    "gemma4-31b": Shape("gemma4", 60, 5376, 32, 16, 256, 21504, 262144, 1e6,
        tied=True, context=262144, window=1024, full_kv_heads=4),
    "gemma4-26b-a4b": Shape("gemma4", 30, 2816, 16, 8, 256, 704, 262144, 1e6, 128, 8,
        tied=True, context=262144, window=1024, full_kv_heads=2, dense_ffn=2112),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, 1.5e5, 32, 4,
        context=131072, window=128),
    "glm-4.7-flash": Shape("deepseek2", 47, 2048, 20, 1, 256, 1536, 154880, 1e6, 64, 4,
        context=202752, dense_ffn=10240),
    "nemotron3-nano": Shape("nemotron_h_moe", 52, 2688, 32, 2, 128, 1856, 131072, 1e4, 128, 6,
        context=1048576, state_heads=64, dense_ffn=3712),
}
# fmt: on


def llama(s: Shape) -> Iterator[Tensor]:
    yield from ends(s, 1.0)
    for i in range(s.layers):
        layer = [norm("attn_norm", s.hidden), *attention(s), norm("ffn_norm", s.hidden)]
        if s.experts:
            layer += [*stacked(s, mlp(s, s.ffn, "_exps")), *head_norms(s), router(s)]
        else:
            layer += mlp(s, s.ffn)
        yield from block(i, layer)


def delta_net(s: Shape) -> Iterator[Tensor]:
    values = 128 * s.state_heads
    channels = 2 * 16 * 128 + values
    if s.joined:
        yield matrix("attn_qkv_gate", s.hidden, channels + values)
        yield matrix("ssm_beta_alpha", s.hidden, 2 * s.state_heads)
    else:
        yield matrix("attn_qkv", s.hidden, channels)
        yield matrix("attn_gate", s.hidden, values)
        yield matrix("ssm_beta", s.hidden, s.state_heads)
        yield matrix("ssm_alpha", s.hidden, s.state_heads)
    yield from recurrence(channels, s.state_heads)
    yield norm("ssm_norm", 128)
    yield matrix("ssm_out", values, s.hidden)


def qwen35_layer(s: Shape, attends: bool) -> Iterator[Tensor]:
    yield norm("attn_norm", s.hidden)
    yield from [*attention(s, gated=True), *head_norms(s)] if attends else delta_net(s)
    yield norm("post_attention_norm", s.hidden)
    if s.experts:
        yield router(s)
        yield from stacked(s, mlp(s, s.ffn, "_exps"))
        yield matrix("ffn_gate_inp_shexp", s.hidden, kind="F32")
        yield from mlp(s, s.dense_ffn, "_shexp")
    else:
        yield from mlp(s, s.ffn)


def qwen35(s: Shape) -> Iterator[Tensor]:
    yield from dominant_ends(s)
    for i in range(s.layers):
        yield from block(i, qwen35_layer(s, attends=i % 4 == 3))
    if s.mtp:
        layer = [
            *qwen35_layer(s, attends=True),
            replace(matrix("nextn.eh_proj", 2 * s.hidden, s.hidden), gain=DOMINANCE),
            *(norm(f"nextn.{name}", s.hidden) for name in ("enorm", "hnorm", "shared_head_norm")),
        ]
        yield from block(s.layers, (replace(t, read=0.0) for t in layer))


def qwen35_keys(s: Shape) -> Keys:
    keys = recurrence_keys(s, 16, 128) | {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
        "rope.dimension_sections": np.array([11, 11, 10, 0]),
    }
    if s.experts:
        keys |= {"feed_forward_length": None, "expert_shared_feed_forward_length": s.dense_ffn}
    if s.mtp:
        keys |= {"block_count": s.layers + 1, "nextn_predict_layers": 1}
    return keys


def gemma4_shared(s: Shape) -> int:
    """How many last layers read earlier layers' caches: 18 of 42, in whole periods."""
    return 6 * round(s.layers / 14) if s.layer_input else 0


def gemma4_layer(s: Shape, i: int) -> Iterator[Tensor]:
    full, shares = i % 6 == 5, i >= s.layers - gemma4_shared(s)
    heads = replace(s, kv_heads=s.full_kv_heads, head_dim=512) if full else s
    yield norm("attn_norm", s.hidden)
    # Scores have no scale of their own, so the key's gain is small.
    for t in [*attention(heads), *head_norms(heads, 2 / math.sqrt(heads.head_dim))]:
        if t.name == "attn_v.weight" and full and not s.layer_input:
            continue  # the keys serve as values
        # Published files keep the keys and values that sharing layers never compute.
        yield replace(t, read=0.0) if shares and t.name.startswith(("attn_k", "attn_v")) else t
    yield norm("post_attention_norm", s.hidden, gain=1 / DOMINANCE)
    yield norm("ffn_norm", s.hidden)
    yield from mlp(s, s.dense_ffn or s.ffn)
    yield norm("post_ffw_norm", s.hidden, gain=1 / DOMINANCE)
    if s.experts:
        yield router(s)
        yield floats("ffn_gate_inp.scale", s.hidden, mean=math.sqrt(s.hidden))
        yield from stacked(s, [matrix("ffn_gate_up_exps", s.hidden, 2 * s.ffn)])
        yield from stacked(s, [matrix("ffn_down_exps", s.ffn, s.hidden)])
        yield floats("ffn_down_exps.scale", s.experts, mean=1.0)
        for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
            yield norm(name, s.hidden)
    if s.layer_input:
        yield matrix("inp_gate", s.hidden, s.layer_input)
        yield matrix("proj", s.layer_input, s.hidden)
        yield norm("post_norm", s.hidden, gain=1 / DOMINANCE)
    yield floats("layer_output_scale.weight", 1, mean=1.0)


def gemma4(s: Shape) -> Iterator[Tensor]:
    yield matrix("token_embd", s.hidden, s.vocab)
    # Gains of both signs, or the tied head would always predict its own input.
    yield floats("output_norm.weight", s.hidden, spread=1.0)
    yield Tensor("rope_freqs.weight", (256,), "F32", mean=(1.0,) * 64 + (1e30,) * 192, spread=0.0)
    if s.layer_input:
        width = s.layer_input * s.layers
        gain = math.sqrt(s.layers)
        yield Tensor("per_layer_token_embd.weight", (width, s.vocab), gain=gain, read=1 / s.vocab)
        yield matrix("per_layer_model_proj", s.hidden, width, kind="BF16")
        yield norm("per_layer_proj_norm", s.layer_input)
    for i in range(s.layers):
        yield from block(i, gemma4_layer(s, i))


def gemma4_keys(s: Shape) -> Keys:
    slides = np.arange(s.layers) % 6 != 5
    kv_heads = np.where(slides, s.kv_heads, s.full_kv_heads)
    return {
        "feed_forward_length": s.dense_ffn or s.ffn,
        "embedding_length_per_layer_input": s.layer_input,
        "final_logit_softcapping": 30.0,
        "attention.head_count_kv": s.kv_heads if s.kv_heads == s.full_kv_heads else kv_heads,
        "attention.key_length": 512,
        "attention.value_length": 512,
        "attention.key_length_swa": s.head_dim,
        "attention.value_length_swa": s.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": s.window,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": gemma4_shared(s),
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": s.head_dim,
    }


def with_biases(matrices: Iterable[Tensor]) -> Iterator[Tensor]:
    for t in matrices:
        yield t
        yield floats(t.name.removesuffix("weight") + "bias", t.dims[1])


def gpt_oss(s: Shape) -> Iterator[Tensor]:
    yield from dominant_ends(s)
    # The experts are published in MXFP4, and stay so in every mix.
    expert = [replace(t, kind="MXFP4") for t in mlp(s, s.ffn, "_exps")]
    layer = [
        norm("attn_norm", s.hidden),
        *with_biases(attention(s)),
        floats("attn_sinks.weight", s.heads, spread=1.0),
        norm("post_attention_norm", s.hidden),
        *with_biases([router(s)]),
        *stacked(s, with_biases(expert)),
    ]
    for i in range(s.layers):
        yield from block(i, layer)


def gpt_oss_keys(s: Shape) -> Keys:
    return {
        "feed_forward_length": s.ffn,
        "attention.sliding_window": s.window,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }


GLM_Q_RANK, GLM_KV_RANK, GLM_ROTATED = 768, 512, 64


def glm(s: Shape) -> Iterator[Tensor]:
    yield from dominant_ends(s)
    latent = [
        norm("attn_norm", s.hidden),
        matrix("attn_q_a", s.hidden, GLM_Q_RANK),
        norm("attn_q_a_norm", GLM_Q_RANK),
        matrix("attn_q_b", GLM_Q_RANK, s.heads * s.head_dim),
        matrix("attn_kv_a_mqa", s.hidden, GLM_KV_RANK + GLM_ROTATED),
        norm("attn_kv_a_norm", GLM_KV_RANK),
        matrix("attn_k_b", s.head_dim - GLM_ROTATED, GLM_KV_RANK, s.heads),
        matrix("attn_v_b", GLM_KV_RANK, s.head_dim, s.heads),
        matrix("attn_output", s.heads * s.head_dim, s.hidden),
        norm("ffn_norm", s.hidden),
    ]
    for i in range(s.layers):
        yield from block(i, latent)
        yield from block(i, biased_experts(s, s.ffn, gated=True) if i else mlp(s, s.dense_ffn))


def glm_keys(s: Shape) -> Keys:
    return biased_expert_keys(1.8) | {
        "feed_forward_length": s.dense_ffn,
        "leading_dense_block_count": 1,
        "expert_gating_func": 2,
        "attention.q_lora_rank": GLM_Q_RANK,
        "attention.kv_lora_rank": GLM_KV_RANK,
        "attention.key_length": GLM_KV_RANK + GLM_ROTATED,
        "attention.value_length": GLM_KV_RANK,
        "attention.key_length_mla": s.head_dim,
        "attention.value_length_mla": s.head_dim,
        "rope.dimension_count": GLM_ROTATED,
    }


# M is Mamba-2, E experts, * attention.
NEMOTRON_LAYERS = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"


def mamba(s: Shape) -> Iterator[Tensor]:
    inner = 64 * s.state_heads
    channels = inner + 2 * 8 * 128
    yield matrix("ssm_in", s.hidden, inner + channels + s.state_heads)
    yield from recurrence(channels, 1, s.state_heads)
    yield floats("ssm_conv1d.bias", channels)
    yield floats("ssm_d", 1, s.state_heads, mean=1.0)
    yield norm("ssm_norm", inner // 8, 8)
    yield matrix("ssm_out", inner, s.hidden)


def nemotron(s: Shape) -> Iterator[Tensor]:
    yield from dominant_ends(s)
    branches = {
        "M": [*mamba(s)],
        "E": [*biased_experts(s, s.dense_ffn, gated=False)],
        "*": [*attention(s)],
    }
    for i, letter in enumerate(NEMOTRON_LAYERS[: s.layers]):
        yield from block(i, [norm("attn_norm", s.hidden), *branches[letter]])


def nemotron_keys(s: Shape) -> Keys:
    letters = np.array(list(NEMOTRON_LAYERS[: s.layers]))
    return {
        **recurrence_keys(s, 8, 64),
        **biased_expert_keys(2.5),
        "feed_forward_length": np.where(letters == "E", s.ffn, 0),
        "expert_shared_feed_forward_length": s.dense_ffn,
        "attention.head_count_kv": np.where(letters == "*", s.kv_heads, 0),
        "attention.layer_norm_epsilon": 1e-5,
        "rope.scaling.finetuned": False,
    }


@dataclass(frozen=True)
class Family:
    tensors: Callable[[Shape], Iterator[Tensor]]
    keys: Callable[[Shape], Keys] = lambda s: {}  # changes to the common keys; None removes
    period: int = 1  # the layer count is a multiple of this
    fewest: int = 1  # layers needed to have one of each kind


FAMILIES = {
    "llama": Family(llama),
    "qwen3moe": Family(llama),
    "qwen35": Family(qwen35, qwen35_keys, period=4),
    "qwen35moe": Family(qwen35, qwen35_keys, period=4),
    "gemma4": Family(gemma4, gemma4_keys, period=6),
    "gpt-oss": Family(gpt_oss, gpt_oss_keys, period=2),
    "deepseek2": Family(glm, glm_keys, fewest=2),
    "nemotron_h_moe": Family(nemotron, nemotron_keys, fewest=6),
}


def with_layers(s: Shape, wanted: int) -> Shape:
    """The shape with its layer count rounded up until the family's pattern is whole."""
    family = FAMILIES[s.arch]
    layers = max(family.fewest, wanted + -wanted % family.period)
    if s.arch == "deepseek2" and layers in (26, 27):
        layers = 28  # llama.cpp takes those counts for DeepSeek-V2-Lite
    if s.arch == "nemotron_h_moe":
        layers = min(layers, len(NEMOTRON_LAYERS))
    return replace(s, layers=layers)
