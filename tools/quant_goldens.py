#!/usr/bin/env python3
"""Write the fixtures that hold quantmill's decoders to PyPI's `gguf.quants`.

Each file is a 2x512 weight of seeded random blocks, then its values as little-endian f32.

    tools/quant_goldens.py crates/quant/tests/goldens
"""

import argparse
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

FORMATS = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
WEIGHTS = 2 * 512


def decode(blocks: NDArray[np.uint8], name: str) -> NDArray[np.float32]:
    with np.errstate(all="ignore"):
        values = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name])
    return np.asarray(values, dtype=np.float32)


def random_blocks(name: str) -> NDArray[np.uint8]:
    """Any bytes that decode to finite values, one block a row."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    count = WEIGHTS // weights
    blocks = np.random.default_rng(0).integers(0, 256, (4 * count, size), dtype=np.uint8)
    if name == "MXFP4":
        blocks[:4, 0] = [0, 1, 2, 252]  # subnormal scales, and both ends of the normal ones
    finite = np.isfinite(decode(blocks, name)).all(axis=1)
    return np.ascontiguousarray(blocks[finite][:count])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder: Path = parser.parse_args().folder
    for name in FORMATS.split():
        blocks = random_blocks(name)
        values = decode(blocks, name).astype("<f4")
        (folder / f"{name}.bin").write_bytes(blocks.tobytes() + values.tobytes())


if __name__ == "__main__":
    main()
