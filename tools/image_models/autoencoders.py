#!/usr/bin/env python3
"""Hold quantmill's autoencoders to diffusers, with seeded random weights.

`compare` writes full-size models to FOLDER, runs both on photographs, and exits 1 if a bound is
missed. `time` times both. `strips` compares a run under a memory limit with one under none.
`fixtures` writes the tiny models and references that the tests use.

    tools/image_models/autoencoders.py compare FOLDER --device cuda --images a.png b.jpg
    tools/image_models/autoencoders.py time FOLDER --device cuda --models flux2 minimax
    tools/image_models/autoencoders.py strips FOLDER --models flux2 --side 2048 --images a.png
    tools/image_models/autoencoders.py fixtures crates/cli/tests/fixtures
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from PIL import Image, ImageOps
from safetensors.torch import save_file

TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LEVELS = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
}
FLUX1 = {
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
MINIMAX = {
    "latents_mean": [0.02 * at - 0.2 for at in range(24)],
    "latents_std": [0.5 + 0.03 * at for at in range(24)],
    # Its decoder is not used, so it is as small as it can be.
    "decoder_num_layers": 0,
    "decoder_num_attention_heads": 1,
    "decoder_attention_head_dim": 8,
}
# name: (class, configuration). A name that ends in -hot has activations beyond f16's range.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "flux2": ("AutoencoderKLFlux2", {}),
    "flux2-small": ("AutoencoderKLFlux2", {"decoder_block_out_channels": [96, 192, 384, 384]}),
    "sd": ("AutoencoderKL", LEVELS),
    "sdxl-hot": ("AutoencoderKL", LEVELS | {"scaling_factor": 0.13025}),
    "flux1": ("AutoencoderKL", LEVELS | FLUX1),
    "minimax": ("AutoencoderKLMiniMaxH3", MINIMAX),
}
TINY_LEVELS = {key: value[:2] for key, value in LEVELS.items() if isinstance(value, list)}
TINY = TINY_LEVELS | {"block_out_channels": [8, 12], "layers_per_block": 1, "norm_num_groups": 4}
TINY_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "flux2": (
        "AutoencoderKLFlux2",
        TINY | {"latent_channels": 3, "decoder_block_out_channels": [4, 12]},
    ),
    "flux1-hot": ("AutoencoderKL", TINY | FLUX1 | {"latent_channels": 4}),
    "sd": ("AutoencoderKL", TINY),
    "minimax": (
        "AutoencoderKLMiniMaxH3",
        MINIMAX
        | {"block_out_channels": [4, 4, 8, 8, 8, 8], "layers_per_block": 1}
        | {"norm_num_groups": 2},
    ),
}
OLD_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
LDM_NAMES = {
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"group_norm": "norm",
    r"to_([qkv])": r"\1",
    r"to_out\.0": "proj_out",
    r"down_blocks": "down",
    r"resnets": "block",
    r"(down|up)samplers\.0": r"\1sample",
    r"conv_shortcut": "nin_shortcut",
    r"conv_norm_out": "norm_out",
}


class Reference:
    """A seeded model in f32, with what its pipeline does around it."""

    def __init__(self, name: str, class_name: str, config: dict[str, Any]) -> None:
        torch.manual_seed(0)
        self.name, self.model = name, getattr(diffusers, class_name)(**config).eval()
        self.is_video, self.is_packed = "MiniMax" in class_name, "Flux2" in class_name
        for key, weight in self.model.named_parameters():
            if weight.ndim == 1:
                weight.normal_(1.0 if "norm" in key and "weight" in key else 0.0, 0.2)
            elif not key.startswith("decoder") or not self.is_video:
                fan_in = weight.shape[1] * weight.shape[-1] ** 2 if weight.ndim > 2 else len(weight)
                weight.normal_(0.0, fan_in**-0.5)
            if "decoder.conv_out" in key:
                weight.mul_(0.5)
            if name.endswith("-hot") and ".conv_in.weight" in key:
                weight.mul_(2.0**13)
            if name.endswith("-hot") and "samplers.0.conv.weight" in key and "blocks.0" in key:
                weight.mul_(2.0**3)
        if self.is_packed:
            self.model.bn.running_mean.normal_(0.0, 0.2)
            self.model.bn.running_var.uniform_(0.5, 2.0)

    def save(self, folder: Path) -> Path:
        if not (folder / self.name / "diffusion_pytorch_model.safetensors").exists():
            self.model.save_pretrained(folder / self.name)
        self.model.to(TORCH_DEVICE)
        return folder / self.name

    def statistics(self) -> tuple[Any, Any]:
        """The mean and the deviation that latents are normalised by."""
        config = self.model.config
        if self.is_packed:
            pair = self.model.bn.running_mean, (self.model.bn.running_var + 1e-4).sqrt()
        elif self.is_video:
            pair = config.latents_mean, config.latents_std
        else:
            return config.shift_factor or 0.0, 1 / config.scaling_factor
        mean, std = (torch.as_tensor(it, device=TORCH_DEVICE).view(1, -1, 1, 1) for it in pair)
        return mean, std

    def pixels(self, image: Path) -> torch.Tensor:
        rgb = np.array(ImageOps.exif_transpose(Image.open(image)).convert("RGB"))
        x = torch.tensor(rgb, device=TORCH_DEVICE).permute(2, 0, 1)[None] / 255
        unit = 2 ** (len(self.model.config.block_out_channels) - 1 + self.is_packed)
        unit = 16 if self.is_video else unit
        padding = (0, -x.shape[3] % unit, 0, -x.shape[2] % unit)
        return torch.nn.functional.pad(x, padding, mode="replicate")

    def variance(self, image: Path) -> torch.Tensor:
        posterior = self.model.encode(2 * self.pixels(image) - 1).latent_dist
        variance: torch.Tensor = posterior.var / self.statistics()[1] ** 2
        return variance

    def encode(self, image: Path) -> torch.Tensor:
        x = self.pixels(image)
        if self.is_video:
            imagenet = x.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
            frame = ((x - imagenet[0]) / imagenet[1])[:, :, None]
            z = self.model.encode(frame).latent_dist.mean[:, :, 0]
        else:
            z = self.model.encode(2 * x - 1).latent_dist.mean
        mean, std = self.statistics()
        latents: torch.Tensor = (torch.pixel_unshuffle(z, 1 + self.is_packed) - mean) / std
        return latents

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        mean, std = self.statistics()
        z = torch.pixel_shuffle(latents * std + mean, 1 + self.is_packed)
        image: torch.Tensor = self.model.decode(z).sample
        return image


def save(path: Path, values: torch.Tensor) -> None:
    np.save(path, values.contiguous().cpu().numpy())


def load(path: Path) -> torch.Tensor:
    return torch.from_numpy(np.load(path))


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected.cpu()).double().norm() / expected.cpu().double().norm())


def psnr(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Of values from -1 to 1, unclamped."""
    return 10 * math.log10(4 / max(float((found - expected.cpu()).double().square().mean()), 1e-30))


def quantmill(args: argparse.Namespace, *words: object) -> list[dict[str, Any]]:
    command = [args.binary, *map(str, words), "--json", "--device", args.device]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines()]


def compare(args: argparse.Namespace, reference: Reference, folder: Path) -> bool:
    passed = True
    theirs, ours = args.folder / "expected.npy", args.folder / "found.npy"
    for source in args.images:
        # JPEG decoders differ by more than exact precision allows, so both get the same PNG.
        image = args.folder / "image.png"
        ImageOps.exif_transpose(Image.open(source)).convert("RGB").save(image)
        latents = reference.encode(image)
        save(theirs, latents)
        decoded = None if reference.is_video else reference.decode(latents)
        for precision in args.precisions:
            flags = "-o", ours, "--precision", precision
            quantmill(args, "vae", "encode", folder, image, *flags)
            error = relative_error(load(ours), latents)
            line = f"{reference.name} {source.name} {precision}: latents {error:.1e}"
            fine = error <= (1e-4 if precision == "exact" else 5e-3)
            if decoded is not None:
                quantmill(args, "vae", "decode", folder, theirs, *flags)
                error, decibels = relative_error(load(ours), decoded), psnr(load(ours), decoded)
                line += f", image {error:.1e} or {decibels:.1f} dB"
                fine &= error <= 1e-4 if precision == "exact" else decibels > 50
            print(line if fine else f"{line}  FAILED", flush=True)
            passed &= fine
    return passed


def median_ms(work: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        work()
        if TORCH_DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def time_both(args: argparse.Namespace, reference: Reference, folder: Path) -> bool:
    """diffusers runs eagerly: in bf16 on a GPU, and in f32 on the CPU."""
    dtype = torch.bfloat16 if TORCH_DEVICE == "cuda" else torch.float32
    model, side = reference.model.to(dtype), args.side

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(1, *shape, dtype=dtype, device=TORCH_DEVICE)

    pixels = noise(3, *[1] * reference.is_video, side, side)
    latents = noise(model.config.latent_channels, side // 8, side // 8)
    tests = {f"encode{side}": lambda: model.encode(pixels)}
    if not reference.is_video:
        tests[f"decode{side}"] = lambda: model.decode(latents)
    for result in quantmill(args, "bench", folder, *tests, "--runs", args.runs):
        theirs = median_ms(tests[result["test"]], args.runs)
        ours = f"{result['ms']:.1f} ms, {result['peak_mib']} MiB"
        print(f"{reference.name} {result['test']}: {ours}; diffusers {theirs:.1f} ms", flush=True)
    return True


def strips(args: argparse.Namespace, _: Reference, folder: Path) -> bool:
    image, latents, whole, bounded = (
        args.folder / name for name in ("image.png", "latents.npy", "whole.npy", "bounded.npy")
    )
    Image.open(args.images[0]).convert("RGB").resize((args.side, args.side)).save(image)
    quantmill(args, "vae", "encode", folder, image, "-o", latents)
    quantmill(args, "vae", "decode", folder, latents, "-o", whole)
    quantmill(args, "vae", "decode", folder, latents, "-o", bounded, "--memory", args.memory)
    decibels = psnr(load(bounded), load(whole))
    print(f"{folder.name} {args.side}x{args.side} under {args.memory}: {decibels:.1f} dB")
    return decibels > 60


def write_other_names(model: Any, folder: Path) -> None:
    """The same weights under diffusers' old names, and as part of a whole LDM checkpoint."""
    weights, top = model.state_dict(), len(model.config.block_out_channels) - 1
    old, ldm = {}, {"model.diffusion_model.out.0.weight": torch.zeros(1)}
    for key, weight in weights.items():
        old[re.sub("|".join(OLD_NAMES), lambda it: OLD_NAMES[it[0]], key)] = weight
        key = re.sub(r"up_blocks\.(\d+)", lambda it: f"up.{top - int(it[1])}", key)
        for pattern, replacement in LDM_NAMES.items():
            key = re.sub(pattern, replacement, key)
        ldm[f"first_stage_model.{key}"] = weight[..., None, None] if weight.ndim == 2 else weight
    read_back = convert_ldm_vae_checkpoint(ldm, model.config)
    assert all(torch.equal(read_back[key], weight) for key, weight in weights.items())
    save_file(old, folder / "old-names.safetensors")
    save_file(ldm, folder / "ldm.safetensors")


def write_fixtures(folder: Path) -> None:
    """Gradients and ripples, in sizes that need padding. The larger takes two by three tiles."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, (width, height) in {"small": (27, 45), "large": (450, 260)}.items():
        y, x = np.mgrid[:height, :width]
        planes = [255 * x // width, 255 * y // height, (7 * x + 13 * y) % 64 * 4]
        Image.fromarray(np.dstack(planes).astype(np.uint8)).save(folder / f"{name}.png")
    for name, (class_name, config) in TINY_MODELS.items():
        reference = Reference(name, class_name, config)
        if reference.is_video:
            reference.model.decoder = torch.nn.Identity()
        reference.model.save_pretrained(folder / name)
        if name == "sd":
            write_other_names(reference.model, folder / name)
        reference.model.to(TORCH_DEVICE)
        latents = reference.encode(folder / ("large.png" if reference.is_video else "small.png"))
        save(folder / name / "latents.npy", latents)
        if name == "sd":
            save(folder / name / "variance.npy", reference.variance(folder / "small.png"))
        if not reference.is_video:
            save(folder / name / "decoded.npy", reference.decode(latents))


def main() -> None:
    actions = {"compare": compare, "time": time_both, "strips": strips}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=[*actions, "fixtures"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--images", nargs="+", type=Path, default=[])
    parser.add_argument("--precisions", nargs="+", default=["fast", "exact"])
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--memory", default="2GiB")
    args = parser.parse_args()
    if args.action in ("compare", "strips") and not args.images:
        parser.error("give --images")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    if args.action == "fixtures":
        return write_fixtures(args.folder)
    passed = True
    for name in args.models:
        reference = Reference(name, *MODELS[name])
        passed &= actions[args.action](args, reference, reference.save(args.folder))
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
