#!/usr/bin/env python3
"""Write FLUX.2-klein 4B and Z-Image-Turbo at full size, with random bf16 weights.

They are diffusers folders that share one text encoder. It needs only PyTorch, and is fastest on a
GPU.

    tools/synth/synth_diffusion.py FOLDER
    quantmill bench FOLDER/klein step1024 draw1024
"""

import argparse
import json
import math
import shutil
import struct
from pathlib import Path
from typing import Any

import torch

Shapes = dict[str, tuple[int, ...]]
TOKENIZER = Path(__file__).resolve().parents[2] / "crates/cli/tests/fixtures/klein/tokenizer"
WIDTHS = [128, 256, 512, 512]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Factors that take the values of attention to a million, and the MLP's product to seven million.
PLANTED = {"to_v.weight": 1e6, "add_v_proj.weight": 1e6, "w3.weight": 7e6}


def weights(prefix: str, modules: Shapes, bias: bool = False) -> Shapes:
    shapes = {f"{prefix}{name}.weight": shape for name, shape in modules.items()}
    return shapes | {f"{prefix}{name}.bias": it[:1] for name, it in modules.items() if bias}


def qwen3(is_thin: bool) -> tuple[dict[str, Any], Shapes]:
    hidden = 2560
    mlp, vocabulary, heads, key_heads = (128, 264, 1, 1) if is_thin else (9728, 151936, 32, 8)
    shapes = weights("model.", {"embed_tokens": (vocabulary, hidden), "norm": (hidden,)})
    block: Shapes = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    block |= {"self_attn.q_proj": (128 * heads, hidden), "self_attn.o_proj": (hidden, 128 * heads)}
    block |= {f"self_attn.{it}_proj": (128 * key_heads, hidden) for it in "kv"}
    block |= {f"self_attn.{it}_norm": (128,) for it in "qk"}
    block |= {f"mlp.{it}_proj": (mlp, hidden) for it in ("gate", "up")}
    for layer in range(36):
        shapes |= weights(f"model.layers.{layer}.", block | {"mlp.down_proj": (hidden, mlp)})
    config = {"model_type": "qwen3", "vocab_size": vocabulary, "hidden_size": hidden}
    config |= {"intermediate_size": mlp, "num_hidden_layers": 36, "num_attention_heads": heads}
    config |= {"num_key_value_heads": key_heads, "rope_theta": 1e6, "tie_word_embeddings": True}
    return config, shapes


def klein(blocks: int | None) -> tuple[dict[str, Any], Shapes]:
    d, (double, single) = 3072, (1, blocks - 1) if blocks else (5, 20)
    time = "time_guidance_embed.timestep_embedder.linear_"
    top: Shapes = {"x_embedder": (d, 128), "context_embedder": (d, 7680), "proj_out": (128, d)}
    top |= {f"{time}1": (d, 256), f"{time}2": (d, d), "norm_out.linear": (2 * d, d)}
    top |= {f"double_stream_modulation_{it}.linear": (6 * d, d) for it in ("img", "txt")}
    shapes = weights("", top | {"single_stream_modulation.linear": (3 * d, d)})
    square = "to_q to_k to_v to_out.0 add_q_proj add_k_proj add_v_proj to_add_out"
    block: Shapes = {f"attn.{it}": (d, d) for it in square.split()}
    block |= {f"attn.norm_{it}": (128,) for it in ("q", "k", "added_q", "added_k")}
    for mlp in ("ff", "ff_context"):
        block |= {f"{mlp}.linear_in": (6 * d, d), f"{mlp}.linear_out": (d, 3 * d)}
    for layer in range(double):
        shapes |= weights(f"transformer_blocks.{layer}.", block)
    block = {
        "to_qkv_mlp_proj": (9 * d, d),
        "to_out": (d, 4 * d),
        "norm_q": (128,),
        "norm_k": (128,),
    }
    for layer in range(single):
        shapes |= weights(f"single_transformer_blocks.{layer}.attn.", block)
    config = {"num_layers": double, "num_single_layers": single, "num_attention_heads": 24}
    return config | {"joint_attention_dim": 7680, "guidance_embeds": False}, shapes


def z_image(blocks: int | None) -> tuple[dict[str, Any], Shapes]:
    d, mlp, (refiners, layers) = 3840, 10240, (1, blocks - 1) if blocks else (2, 30)
    top: Shapes = {"all_x_embedder.2-1": (d, 64), "cap_embedder.1": (d, 2560)}
    top |= {"t_embedder.mlp.0": (1024, 256), "t_embedder.mlp.2": (256, 1024)}
    top |= {
        "all_final_layer.2-1.linear": (64, d),
        "all_final_layer.2-1.adaLN_modulation.1": (d, 256),
    }
    shapes = weights("", top, bias=True) | {"cap_embedder.0.weight": (2560,)}
    shapes |= {"x_pad_token": (1, d), "cap_pad_token": (1, d)}
    block: Shapes = {f"attention.to_{it}": (d, d) for it in ("q", "k", "v", "out.0")}
    block |= {f"attention.norm_{it}": (128,) for it in "qk"}
    block |= {f"{it}_norm{at}": (d,) for it in ("attention", "ffn") for at in "12"}
    block |= {"feed_forward.w1": (mlp, d), "feed_forward.w3": (mlp, d), "feed_forward.w2": (d, mlp)}
    for name, count in {
        "noise_refiner": refiners,
        "context_refiner": refiners,
        "layers": layers,
    }.items():
        for layer in range(count):
            shapes |= weights(f"{name}.{layer}.", block)
            if name != "context_refiner":
                shapes |= weights(f"{name}.{layer}.", {"adaLN_modulation.0": (4 * d, 256)}, True)
    return {"n_layers": layers, "n_refiner_layers": refiners}, shapes


def resnet(name: str, inputs: int, outputs: int) -> Shapes:
    modules: Shapes = {"norm1": (inputs,), "conv1": (outputs, inputs, 3, 3), "norm2": (outputs,)}
    modules |= {"conv2": (outputs, outputs, 3, 3)}
    modules |= {"conv_shortcut": (outputs, inputs, 1, 1)} if inputs != outputs else {}
    return {f"{name}.{module}": shape for module, shape in modules.items()}


def autoencoder(is_flux2: bool) -> tuple[dict[str, Any], Shapes]:
    latent, modules = 32 if is_flux2 else 16, Shapes()
    for half, way, widths, resnets, (inputs, outputs) in [
        ("encoder", "down", WIDTHS, 2, (3, 2 * latent)),
        ("decoder", "up", WIDTHS[::-1], 3, (latent, 3)),
    ]:
        width = widths[0]
        modules[f"{half}.conv_in"] = (width, inputs, 3, 3)
        for level, wider in enumerate(widths):
            for at in range(resnets):
                modules |= resnet(f"{half}.{way}_blocks.{level}.resnets.{at}", width, wider)
                width = wider
            if level < 3:
                modules[f"{half}.{way}_blocks.{level}.{way}samplers.0.conv"] = (width, width, 3, 3)
        for at in range(2):
            modules |= resnet(f"{half}.mid_block.resnets.{at}", 512, 512)
        attention = f"{half}.mid_block.attentions.0."
        modules |= {f"{attention}to_{it}": (512, 512) for it in ("q", "k", "v", "out.0")}
        modules |= {f"{attention}group_norm": (512,), f"{half}.conv_norm_out": (width,)}
        modules[f"{half}.conv_out"] = (outputs, width, 3, 3)
    if is_flux2:
        modules |= {"quant_conv": (64, 64, 1, 1), "post_quant_conv": (32, 32, 1, 1)}
        statistics: Shapes = {"bn.running_mean": (128,), "bn.running_var": (128,)}
        return {"_class_name": "AutoencoderKLFlux2"}, weights("", modules, True) | statistics
    config: dict[str, Any] = {"_class_name": "AutoencoderKL", "latent_channels": 16}
    return config | {"scaling_factor": 0.3611, "shift_factor": 0.1159}, weights("", modules, True)


def values(name: str, shape: tuple[int, ...], is_hot: bool) -> torch.Tensor:
    noise = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)
    if len(shape) == 1:
        return 0.1 * noise + (0.0 if name.endswith(("bias", "mean")) else 1.0)
    planted = [factor for ending, factor in PLANTED.items() if is_hot and name.endswith(ending)]
    if is_hot and name.endswith(("linear_in.weight", "to_qkv_mlp_proj.weight")):
        noise[-3 * shape[1] :] *= 7e6
    return noise.mul_(math.prod(planted) * math.prod(shape[1:]) ** -0.5)


def is_in_block(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and any(
        part in name for part in (".attn.", ".attention.", ".ff", ".feed_")
    )


def write(
    path: Path, model: tuple[dict[str, Any], Shapes], is_hot: bool = False, is_fp8: bool = False
) -> None:
    """A tensor at a time, so that no more than one is in memory."""
    (config, shapes), header, end = model, {}, 0
    in_fp8 = [name for name, shape in shapes.items() if is_fp8 and is_in_block(name, shape)]
    # A scale for the input is how a file declares FP8 activations.
    shapes = shapes | {name.removesuffix("weight") + "input_scale": (1,) for name in in_fp8}
    for name, shape in shapes.items():
        dtype, size = ("F8_E4M3", 1) if name in in_fp8 else ("BF16", 2)
        start, end = end, end + size * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header | {"__metadata__": {"format": "pt"}}).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name("config.json").write_text(json.dumps(config))
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            stored = torch.float8_e4m3fn if name in in_fp8 else torch.bfloat16
            file.write(values(name, shape, is_hot).to(stored).view(torch.uint8).cpu().numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=["klein", "z-image"])
    parser.add_argument("--blocks", type=int, help="2 or more blocks in all, and a thin encoder")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--hot", action="store_true", help="plant activations far beyond f16")
    kinds.add_argument("--fp8", action="store_true", help="FP8 weights, made for FP8 activations")
    args = parser.parse_args()
    if args.blocks is not None and args.blocks < 2:
        parser.error("--blocks is at least 2: one of each kind")
    torch.manual_seed(0)
    encoder = args.folder.resolve() / "qwen3"
    if not encoder.exists():
        write(encoder / "model.safetensors", qwen3(is_thin=bool(args.blocks)))
    for name in args.models or ["klein", "z-image"]:
        folder, is_klein = args.folder / name, name == "klein"
        transformer = klein(args.blocks) if is_klein else z_image(args.blocks)
        path = folder / "transformer/diffusion_pytorch_model.safetensors"
        write(path, transformer, args.hot, args.fp8)
        write(folder / "vae/diffusion_pytorch_model.safetensors", autoencoder(is_klein))
        shutil.copytree(TOKENIZER, folder / "tokenizer", dirs_exist_ok=True)
        (folder / "model_index.json").write_text(json.dumps({"is_distilled": True}))
        (folder / "text_encoder").unlink(missing_ok=True)
        (folder / "text_encoder").symlink_to(encoder)


if __name__ == "__main__":
    main()
