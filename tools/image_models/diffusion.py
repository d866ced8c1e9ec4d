#!/usr/bin/env python3
"""Hold `quantmill draw` to diffusers, with seeded random weights.

`fixtures` writes the tiny pipelines and the pictures that the tests use. `compare` takes two steps
with the folders of tools/synth/synth_diffusion.py, here and in diffusers in f32, and exits 1 if the
velocities differ. `time` times one pass of both on the CPU.

    tools/image_models/diffusion.py fixtures crates/cli/tests/fixtures
    tools/image_models/diffusion.py compare FOLDER --device cuda
    tools/image_models/diffusion.py time FOLDER --side 256
"""

import argparse
import json
import shutil
import statistics
import subprocess
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import tokenizers
import torch
import transformers
from diffusers.models.transformers.transformer_z_image import TimestepEmbedder
from PIL import Image
from safetensors.torch import load_file

PROMPT, SEED = "A fox in the snow", 7
TEMPLATE = (
    "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
    "{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
)
VAE = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [4, 4, 8, 8],
    "layers_per_block": 1,
    "norm_num_groups": 2,
}
FLUX1_VAE = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}


def seeded(model: Any) -> Any:
    """Gives every weight a say in the result, and a value that bf16 holds exactly."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.normal_(0.0 if name.endswith("bias") else 1.0, 0.2)
        else:
            weight.normal_(0.0, weight[0].numel() ** -0.5)
        weight.mul_(0.5 if "decoder.conv_out" in name else 1.0)
        weight.copy_(weight.bfloat16())
    return model.eval()


def byte_tokenizer() -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {byte: index for index, byte in enumerate(alphabet)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template=TEMPLATE)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def tiny_pipelines(width: int = 32, hidden: int = 16) -> tuple[Any, Any]:
    """klein and Z-Image, which share a text encoder. Their transformers have two heads."""
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": hidden, "head_dim": hidden}
    sizes |= {"vocab_size": 264, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(
        **sizes, num_hidden_layers=36, tie_word_embeddings=True, rope_theta=1e6
    )
    text = {"text_encoder": seeded(transformers.Qwen3ForCausalLM(config))}
    text["tokenizer"] = byte_tokenizer()
    klein = diffusers.Flux2Transformer2DModel(
        in_channels=32,
        num_layers=2,
        num_single_layers=1,
        attention_head_dim=width // 2,
        num_attention_heads=2,
        joint_attention_dim=3 * hidden,
        axes_dims_rope=[width // 8] * 4,
        guidance_embeds=False,
    )
    flux2_vae = diffusers.AutoencoderKLFlux2(**VAE, latent_channels=8)
    flux2_vae.bn.running_mean.normal_(0.0, 0.2)
    flux2_vae.bn.running_var.uniform_(0.5, 2.0)
    for statistic in (flux2_vae.bn.running_mean, flux2_vae.bn.running_var):
        statistic.copy_(statistic.bfloat16())
    z_image = diffusers.ZImageTransformer2DModel(
        dim=width,
        n_layers=2,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=hidden,
        axes_dims=[width * it // 16 for it in (2, 3, 3)],
    )
    # Its 1,024 hidden units would be most of the file.
    z_image.t_embedder = TimestepEmbedder(width, mid_size=32)
    vae = seeded(diffusers.AutoencoderKL(**VAE, **FLUX1_VAE))
    return (
        klein_pipeline(transformer=seeded(klein), vae=seeded(flux2_vae), **text),
        z_image_pipeline(transformer=seeded(z_image), vae=vae, **text),
    )


def klein_pipeline(**parts: Any) -> Any:
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(scheduler=scheduler, is_distilled=True, **parts)


def z_image_pipeline(**parts: Any) -> Any:
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.ZImagePipeline(scheduler=scheduler, **parts)


def save(pipeline: Any, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    pipeline.to(torch.bfloat16).save_pretrained(folder)
    # That has also rounded the buffers of RoPE, which no file holds.
    pipeline.to(torch.float32)
    encoder = pipeline.text_encoder.model
    encoder.rotary_emb = type(encoder.rotary_emb)(encoder.config)


def draw(pipeline: Any, **settings: Any) -> Any:
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(SEED)
    return pipeline(prompt=PROMPT, generator=generator, **settings).images[0]


def write_fixtures(folder: Path) -> None:
    klein, z_image = tiny_pipelines()
    save(klein, folder / "klein")
    save(z_image, folder / "z-image")
    for shared in ("text_encoder", "tokenizer"):
        shutil.rmtree(folder / "z-image" / shared)

    pictures = folder / "pictures"
    pictures.mkdir(exist_ok=True)
    y, x = np.mgrid[:70, :85]
    uneven = Image.fromarray(np.dstack([3 * x, 3 * y, (x + 2 * y) % 32 * 8]).astype(np.uint8))
    even = uneven.crop((0, 0, 80, 64)).rotate(180)
    mask = Image.fromarray(((x + y > 64) & (x < 56))[:64, :80])
    inpaint = diffusers.Flux2KleinInpaintPipeline(**klein.components, is_distilled=True)
    base = diffusers.Flux2KleinPipeline(**klein.components, is_distilled=False)
    from_image = diffusers.ZImageImg2ImgPipeline(**z_image.components)
    masked = diffusers.ZImageInpaintPipeline(**z_image.components)
    size = {"width": 80, "height": 48}
    four = {"num_inference_steps": 4, "guidance_scale": 1.0}
    eight = {"num_inference_steps": 8, "guidance_scale": 0.0}
    for name, picture in {
        "uneven": uneven,
        "even": even,
        "mask": mask,
        "klein": draw(klein, **size, **four),
        "klein-base": draw(base, **size, num_inference_steps=3, guidance_scale=4.0),
        "klein-edit": draw(klein, image=[uneven, even], **four),
        "klein-mask": draw(inpaint, image=even, mask_image=mask, strength=1.0, **four),
        "z-image": draw(z_image, **size, **eight),
        "z-image-guided": draw(
            z_image, **size, num_inference_steps=3, guidance_scale=2.0, negative_prompt="Blurred"
        ),
        "z-image-from-image": draw(from_image, image=even, strength=0.6, **eight),
        "z-image-mask": draw(masked, image=even, mask_image=mask, strength=1.0, **eight),
    }.items():
        picture.save(pictures / f"{name}.png")


def latents_of(args: argparse.Namespace, model: Path, *flags: object) -> torch.Tensor:
    """quantmill's, after two steps."""
    output, size = args.folder / "found.safetensors", f"{args.side}x{args.side}"
    words = ["draw", model, "-p", PROMPT, "-s", SEED, "--steps", 2, "--size", size, "-o", output]
    command = [args.binary, *map(str, [*words, *flags]), "--device", args.device]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return load_file(output)["latents"]


def velocity_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Latents are the noise less the mean velocity of the steps."""
    noise = torch.randn(found.shape, generator=torch.Generator().manual_seed(SEED))
    return float((found - expected).norm() / (expected - noise).norm())


def expected_latents(pipeline: Any, side: int) -> torch.Tensor:
    """After two steps, in the transformer's own space."""
    kept = {}

    def keep(_: Any, __: int, ___: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        kept.update(tensors)
        return {}

    def divide_on_cpu(_: Any, inputs: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """On CUDA, PyTorch multiplies by a reciprocal, which changes the timestep's last bit."""
        timestep = pipeline.current_timestep.cpu().reshape(1) / 1000
        return inputs, named | {"timestep": timestep.to(named["timestep"].device)}

    is_klein = isinstance(pipeline, diffusers.Flux2KleinPipeline)
    if is_klein:
        pipeline.transformer.register_forward_pre_hook(divide_on_cpu, with_kwargs=True)
    settings = {"width": side, "height": side, "guidance_scale": float(is_klein)}
    draw(
        pipeline, **settings, num_inference_steps=2, output_type="latent", callback_on_step_end=keep
    )
    latents: torch.Tensor = kept["latents"].cpu()
    return latents.mT.unflatten(2, (side // 16, -1)) if is_klein else latents


def models_in(folder: Path) -> list[str]:
    """The models that synth_diffusion.py has written there, of which there must be one."""
    names = [name for name in ("klein", "z-image") if (folder / name).exists()]
    if not names:
        raise SystemExit(f"{folder} has neither klein nor z-image; synth_diffusion.py writes them")
    return names


def compare(args: argparse.Namespace) -> bool:
    passed, device = True, "cuda" if torch.cuda.is_available() else "cpu"
    for name, make, model_class, vae in [
        (
            "klein",
            klein_pipeline,
            diffusers.Flux2Transformer2DModel,
            diffusers.AutoencoderKLFlux2(),
        ),
        (
            "z-image",
            z_image_pipeline,
            diffusers.ZImageTransformer2DModel,
            diffusers.AutoencoderKL(**VAE),
        ),
    ]:
        if name not in models_in(args.folder):
            continue
        folder = args.folder / name
        transformer = model_class.from_pretrained(
            folder / "transformer", torch_dtype=torch.bfloat16
        )
        encoder = transformers.AutoModelForCausalLM.from_pretrained(folder / "text_encoder")
        parts = {"transformer": transformer, "text_encoder": encoder, "vae": vae}
        parts = {part: model.to(device).float() for part, model in parts.items()}
        expected = expected_latents(make(**parts, tokenizer=byte_tokenizer()), args.side)
        del parts, transformer, encoder
        torch.cuda.empty_cache()
        for precision in args.precisions:
            error = velocity_error(latents_of(args, folder, "--precision", precision), expected)
            fine = error <= (1e-4 if precision == "exact" else 5e-3)
            print(
                f"{name} {precision}: velocity {error:.1e}{'' if fine else '  FAILED'}", flush=True
            )
            passed &= fine
    return passed


def time_both(args: argparse.Namespace) -> bool:
    """On the CPU, with the prompts' lengths of `quantmill bench`."""
    grid, zero = torch.arange(args.side // 16), torch.arange(1)
    for name in models_in(args.folder):
        is_klein, folder = name == "klein", args.folder / name
        kind = diffusers.Flux2Transformer2DModel if is_klein else diffusers.ZImageTransformer2DModel
        command = [args.binary, "bench", folder, f"step{args.side}", "--json", "--device", "cpu"]
        ours = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["ms"]
        model = kind.from_pretrained(folder / "transformer", torch_dtype=torch.float32)
        sigma, side = torch.tensor([0.9]), args.side // 8
        inputs: list[Any] = [[torch.randn(16, 1, side, side)], sigma, [torch.randn(120, 2560)]]
        if is_klein:
            inputs = [torch.randn(1, len(grid) ** 2, 128), torch.randn(1, 512, 7680), sigma]
            inputs.append(torch.cartesian_prod(zero, grid, grid, zero))
            inputs.append(torch.cartesian_prod(zero, zero, zero, torch.arange(512)))
        theirs = 1e3 * statistics.median(timeit.repeat(partial(model, *inputs), number=1, repeat=3))
        print(
            f"{name} step{args.side}: {ours:.0f} ms; diffusers in f32 {theirs:.0f} ms", flush=True
        )
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["fixtures", "compare", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precisions", nargs="+", default=["fast", "exact"])
    parser.add_argument("--side", type=int, default=1024)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    if args.action == "fixtures":
        return write_fixtures(args.folder)
    raise SystemExit(0 if (compare if args.action == "compare" else time_both)(args) else 1)


if __name__ == "__main__":
    main()
