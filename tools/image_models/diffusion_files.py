#!/usr/bin/env python3
"""Write seeded diffusion models in each kind of file that people have.

`compare` holds each to the velocity that diffusers gives for the weights that it was made from, and
exits 1 if a bound is missed. `fixtures` writes the few that the tests use.

    tools/image_models/diffusion_files.py compare FOLDER --device cpu
    tools/image_models/diffusion_files.py fixtures crates/cli/tests/fixtures
"""

import argparse
import json
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import peft
import torch
from diffusers.loaders import single_file_utils
from diffusion import draw, expected_latents, latents_of, save, tiny_pipelines, velocity_error
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]
# From the names of diffusers to the original ones.
KLEIN_NAMES = {
    r"x_embedder": "img_in",
    r"context_embedder": "txt_in",
    r"time_guidance_embed.*linear_1": "time_in.in_layer",
    r"time_guidance_embed.*linear_2": "time_in.out_layer",
    r"(modulation\w*)\.linear": r"\1.lin",
    r"norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"proj_out": "final_layer.linear",
    r"single_transformer(\S+)attn.to_qkv_mlp_proj": r"single\1linear1",
    r"single_transformer(\S+)attn.to_out": r"single\1linear2",
    r"single_transformer(\S+)attn.norm_(.)": r"single\1norm.\2_norm",
    r"transformer_blocks": "double_blocks",
    r"\.attn.to_[qkv]": ".img_attn.qkv",
    r"\.attn.add_._proj": ".txt_attn.qkv",
    r"\.attn.to_out.0": ".img_attn.proj",
    r"\.attn.to_add_out": ".txt_attn.proj",
    r"\.attn.norm_added_(.)": r".txt_attn.norm.\1_norm",
    r"\.attn.norm_(.)": r".img_attn.norm.\1_norm",
    r"q_norm.weight": "query_norm.scale",
    r"k_norm.weight": "key_norm.scale",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"linear_in": "0",
    r"linear_out": "2",
}
Z_IMAGE_NAMES = {
    r"all_(\w+)\.2-1": r"\1",
    r"to_[qkv]": "qkv",
    r"to_out\.0": "out",
    r"norm_([qk])": r"\1_norm",
}


def original_name(name: str, names: dict[str, str]) -> str:
    for pattern, replacement in names.items():
        name = re.sub(pattern, replacement, name)
    return name


def original(weights: Tensors) -> Tensors:
    """Under the original names, which diffusers must read back as the same weights."""
    is_klein, joined = "proj_out.weight" in weights, dict[str, list[torch.Tensor]]()
    for name, weight in weights.items():
        pieces = weight.chunk(2)[::-1] if name.startswith("norm_out") else [weight]
        new = original_name(name, KLEIN_NAMES if is_klein else Z_IMAGE_NAMES)
        joined.setdefault(new, []).extend(pieces)
    tensors = {name: torch.cat(pieces) for name, pieces in joined.items()}
    family = "flux2" if is_klein else "z_image"
    convert = getattr(single_file_utils, f"convert_{family}_transformer_checkpoint_to_diffusers")
    read_back = convert(dict(tensors))
    assert all(torch.equal(read_back[name], weight) for name, weight in weights.items())
    return tensors


def in_blocks(name: str, weight: torch.Tensor) -> bool:
    return weight.ndim == 2 and weight.shape[1] % 32 == 0 and bool(re.search(r"s\.\d", name))


def fp8(tensors: Tensors, scale_field: str | None) -> Tensors:
    written = {"scaled_fp8": torch.zeros(0)} if scale_field == "scale_weight" else {}
    for name, weight in tensors.items():
        written[name] = weight.bfloat16()
        if in_blocks(name, weight):
            scale = weight.abs().max() / 448 if scale_field else torch.tensor(1.0)
            written[name] = (weight / scale).to(torch.float8_e4m3fn)
            if scale_field:
                written[name.removesuffix("weight") + scale_field] = scale
    return written


def write_gguf(path: Path, tensors: Tensors, kind: str) -> None:
    """Without keys, and with floats in BF16."""
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    for name, weight in tensors.items():
        dtype = gguf.GGMLQuantizationType[kind if in_blocks(name, weight) else "BF16"]
        writer.add_tensor(name, gguf.quants.quantize(weight.numpy(), dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def padded(data: bytes, alignment: int) -> bytes:
    return data + bytes(-len(data) % alignment)


def packed(codes: torch.Tensor, bits: int) -> Any:
    """Bytes, lowest bits first."""
    runs = codes.to(torch.uint8).reshape(len(codes), -1, 8 // bits)
    return (runs << torch.arange(0, 8, bits, dtype=torch.uint8)).sum(-1, dtype=torch.uint8).numpy()


def mlx(model: Any, bits: int, is_wanted: Callable[[str, torch.Tensor], bool]) -> Tensors:
    """Ternary in groups of 128, or 4 bits in groups of 64. The model is rounded too."""
    written = {}
    for name, weight in model.named_parameters():
        written[name] = weight.bfloat16()
        if is_wanted(name, weight):
            groups = weight.view(len(weight), -1, 256 // bits)
            largest = groups.abs().amax(-1, keepdim=True)
            scales = (largest / (2 if bits == 2 else 7)).bfloat16().float()
            biases = -scales if bits == 2 else -largest.bfloat16().float()
            codes = ((groups - biases) / scales).round().clamp(0, 2 if bits == 2 else 15)
            groups.copy_(codes * scales + biases)
            stem = name.removesuffix("weight")
            written[name] = torch.from_numpy(packed(codes, bits).view(np.uint32))
            written[f"{stem}scales"], written[f"{stem}biases"] = (
                it[..., 0].bfloat16() for it in (scales, biases)
            )
    return written


def write_pictor(path: Path, tensors: Tensors) -> None:
    def text(word: str) -> bytes:
        return struct.pack("<Q", len(word)) + word.encode()

    infos, data = [], b""
    for name, weight in tensors.items():
        if name.endswith((".scales", ".biases")):
            continue
        dims, kind, payload = weight.shape[::-1], 30, weight.view(torch.uint8).numpy()
        if weight.dtype == torch.uint32:
            name, dims, kind = name.removesuffix(".weight"), (16 * dims[0], dims[1]), 42
            scales = tensors[f"{name}.scales"].half().view(torch.uint8).numpy().reshape(-1, 2)
            payload = np.hstack([payload.reshape(-1, 32), scales])
        infos.append(
            text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, len(data))
        )
        data += padded(payload.tobytes(), 32)
    keys = text("general.architecture") + struct.pack("<I", 8) + text("bonsai-image")
    header = b"GGUF" + struct.pack("<IQQ", 3, len(infos), 1) + keys + b"".join(infos)
    path.write_bytes(padded(header, 32) + data)


def q8_2f(weight: torch.Tensor) -> bytes:
    factors = weight.square().mean(0).sqrt().half()
    scales = ((weight / factors).abs().amax(1) / 127).half()
    codes = (weight / factors / scales[:, None]).round().clamp(-127, 127).to(torch.int8)
    return b"".join(it.numpy().tobytes() for it in (codes, scales, factors))


def write_cortiq(path: Path, pipeline: Any, folder: Path) -> None:
    """The whole pipeline, with the transformer's matrices in q8_2f."""
    parts = {"dit": pipeline.transformer, "te": pipeline.text_encoder.model, "vae": pipeline.vae}
    configs = {"dit": "transformer", "te": "text_encoder", "vae": "vae"}
    texts = {part: (folder / name / "config.json").read_bytes() for part, name in configs.items()}
    texts["zimage"] = json.dumps({"variant": "turbo", "guidance": 0, "shift": 3}).encode()
    tensors = [(f"{part}.config_json", 6, [len(text)], text) for part, text in texts.items()]
    for part, model in parts.items():
        for name, weight in model.state_dict().items():
            is_8_bit = part == "dit" and in_blocks(name, weight)
            payload = q8_2f(weight) if is_8_bit else weight.numpy().tobytes()
            tensors.append((f"{part}.{name}", 9 * is_8_bit, list(weight.shape), payload))
    records, names, data = b"", b"", b""
    for name, kind, dims, payload in tensors:
        place = len(names), len(name), kind, len(dims), *(dims + [0] * 6)[:6]
        records += struct.pack("<IHBB6IQQQ", *place, len(data), len(payload), 0)
        names, data = names + name.encode(), data + padded(payload, 64)
    directory = struct.pack("<QQ", len(tensors), 16 + len(records)) + records + names
    header = json.dumps({"arch": {"arch_name": "z_image"}}).encode()
    tokenizer = pipeline.tokenizer.backend_tokenizer.to_str().encode()
    envelope, body = b"CMF\x01" + struct.pack("<III", 2, 0, 0), b""
    for section in (header, directory, data, b"", tokenizer, b""):
        envelope += struct.pack("<QQ", 128 + len(body), len(section))
        body += padded(section, 64)
    path.write_bytes(padded(envelope, 128) + body)


def write_loras(pipeline: Any, folder: Path) -> None:
    """One LoRA in three styles. It stays in the pipeline."""
    targets = r".*(\.0\.attn\.to_[qkv]|ff\.linear_in|mlp_proj|single.*to_out|x_embedder)"
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False)
    model = pipeline.transformer
    model.add_adapter(config)
    attention = model.transformer_blocks[0].attn
    # A fused qkv has one down factor.
    for other in (attention.to_k, attention.to_v):
        other.lora_A.default.weight.copy_(attention.to_q.lora_A.default.weight)
    factors = peft.get_peft_model_state_dict(model)
    pipeline.save_lora_weights(
        folder,
        factors,
        weight_name="lora-diffusers.safetensors",
        transformer_lora_adapter_metadata=config.to_dict(),
    )
    fused: Tensors = {}
    for name, factor in factors.items():
        new = original_name(name, KLEIN_NAMES)
        fused[new] = torch.cat([fused[new], factor]) if new in fused and "_B" in new else factor
    toolkit = {
        f"diffusion_model.{key}": (1.5 if "_B" in key else 1) * it for key, it in fused.items()
    }
    save_file(toolkit, folder / "lora-ai-toolkit.safetensors")
    kohya = {}
    for name, factor in fused.items():
        module, side = name.split(".lora_")
        stem = "lora_unet_" + module.replace(".", "_")
        kohya[f"{stem}.lora_{'down' if side[0] == 'A' else 'up'}.weight"] = factor
        kohya[f"{stem}.alpha"] = torch.tensor(3.0)
    save_file(kohya, folder / "lora-kohya.safetensors")


def write_fixtures(folder: Path) -> None:
    klein, z_image = tiny_pipelines()
    files = folder / "single-files"
    files.mkdir(exist_ok=True)
    weights = original(klein.transformer.state_dict())
    save_file(fp8(weights, "weight_scale"), files / "klein-fp8.safetensors")
    write_gguf(files / "z-image-turbo.gguf", original(z_image.transformer.state_dict()), "Q8_0")
    write_loras(klein, files)
    settings = {"width": 80, "height": 48, "num_inference_steps": 4, "guidance_scale": 1.0}
    draw(klein, **settings).save(folder / "pictures/klein-lora.png")


def compare(args: argparse.Namespace) -> bool:
    folder, verdicts = args.folder, []

    def check(name: str, bound: float, *flags: object) -> None:
        found = latents_of(args, folder / name, "--precision", "exact", *flags)
        verdicts.append((error := velocity_error(found, expected)) <= bound)
        shown = " ".join([name, *(Path(str(it)).name for it in flags if it not in parts)])
        print(f"{shown}: {error:.1e}{'' if verdicts[-1] else '  FAILED'}", flush=True)

    klein, z_image = tiny_pipelines(width=128, hidden=64)
    for name, pipeline in {"z-image-turbo": z_image, "klein": klein}.items():
        save(pipeline, folder / name)
        expected, weights = (
            expected_latents(pipeline, args.side),
            original(pipeline.transformer.state_dict()),
        )
        parts = ["--text-encoder", folder / name, "--vae", folder / name]
        check(name, 1e-4)
        check(name, 2e-2, "--quant", "Q8_0")
        prefixed = {f"model.diffusion_model.{key}": it.bfloat16() for key, it in weights.items()}
        save_file(prefixed, folder / f"{name}.safetensors")
        check(f"{name}.safetensors", 1e-4, *parts)
        for field in (None, "scale_weight", "weight_scale"):
            save_file(fp8(weights, field), folder / f"{name}-fp8-{field}.safetensors")
            check(f"{name}-fp8-{field}.safetensors", 6e-2, *parts)
        for kind, bound in {"BF16": 1e-4, "Q8_0": 2e-2, "Q4_0": 0.2}.items():
            write_gguf(folder / f"{name}-{kind}.gguf", weights, kind)
            check(f"{name}-{kind}.gguf", bound, *parts)
        if pipeline is z_image:
            write_cortiq(folder / "cortiq.cmf", pipeline, folder / name)
            check("cortiq.cmf", 2e-2)

    ternary = mlx(klein.transformer, 2, in_blocks)
    save_file(ternary, folder / "bonsai.safetensors")
    write_pictor(folder / "bonsai.gguf", ternary)
    save_file(mlx(klein.text_encoder, 4, lambda _, it: it.ndim == 2), folder / "mlx.safetensors")
    expected = expected_latents(klein, args.side)
    parts = ["--text-encoder", folder / "mlx.safetensors", "--vae", folder / "klein"]
    parts += ["--tokenizer", folder / "klein/tokenizer"]
    for name in ("bonsai.safetensors", "bonsai.gguf"):
        check(name, 1e-4, *parts)
    write_loras(klein, folder)
    expected = expected_latents(klein, args.side)
    for style in ("diffusers", "ai-toolkit", "kohya"):
        check("bonsai.gguf", 1e-4, *parts, "--lora", folder / f"lora-{style}.safetensors")
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["fixtures", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--side", type=int, default=64)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    if args.action == "fixtures":
        return write_fixtures(args.folder)
    raise SystemExit(0 if compare(args) else 1)


if __name__ == "__main__":
    main()
