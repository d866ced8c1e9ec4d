#!/usr/bin/env python3
"""Time a GPU's ceilings, and cuDNN's 3x3 convolutions beside quantmill's.

quantmill's figures come from the profile of a FLUX.2 decode, where each convolution also applies a
group norm and SiLU and gathers the next norm's statistics. cuDNN does the convolution alone.

    tools/bench/torch_peer.py FLUX2_FOLDER [--binary target/release/quantmill]
"""

import argparse
import json
import subprocess
from collections.abc import Callable
from functools import partial

import torch
from triton.testing import do_bench

# Channels and side.
CONVOLUTIONS = [(512, 128), (512, 256), (256, 512), (128, 1024)]


def seconds(work: Callable[[], object]) -> float:
    return float(do_bench(work, warmup=15, rep=60, return_mode="median")) / 1e3


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.float16)


def ceilings() -> None:
    data, square = noise(1 << 30).float(), noise(8192, 8192)
    print(f"memory reads: {data.nbytes / seconds(data.sum) / 1e9:.0f} GB/s")
    product = seconds(partial(torch.nn.functional.linear, square, square))
    print(f"f16 matrix product: {2 * 8192**3 / product / 1e12:.0f} TFLOP/s")


def convolutions(binary: str, model: str) -> None:
    command = [binary, "bench", model, "decode1024", "--profile", "--json", "--device", "cuda"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    kernels = [row for row in map(json.loads, lines) if "kernel" in row]
    for channels, side in CONVOLUTIONS:
        label = f"3x3 {channels}>{channels} {side}x{side}"
        ours = next(row["tflop_per_s"] for row in kernels if row["kernel"].endswith(label))
        image, weights = (
            noise(*shape).contiguous(memory_format=torch.channels_last)
            for shape in [(1, channels, side, side), (channels, channels, 3, 3)]
        )
        time = seconds(partial(torch.nn.functional.conv2d, image, weights, padding=1))
        theirs = 2 * 9 * channels**2 * side**2 / time / 1e12
        print(f"{label}: {ours:.0f} TFLOP/s, cuDNN {theirs:.0f} ({ours / theirs:.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "model", help="a FLUX.2 autoencoder, as tools/image_models/autoencoders.py writes it"
    )
    parser.add_argument("--binary", default="target/release/quantmill")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    ceilings()
    convolutions(args.binary, args.model)


if __name__ == "__main__":
    main()
