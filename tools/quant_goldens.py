#!/usr/bin/env python3
"""Write the fixtures that hold quantmill's decoders and quantisers to ggml's.

decode/FORMAT.bin is a 2x512 weight of seeded random blocks, then its values as little-endian f32
according to PyPI's `gguf.quants`. quantise/FORMAT.bin is the 16x512 weight in quantise/F32.bin as
`gguf.quants` quantises it or, where that cannot, as the library behind llama-quantize does.

    tools/quant_goldens.py path/to/libggml-base.so crates/quant/tests/goldens
"""

import argparse
import ctypes
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

FORMATS = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
READ_ONLY = "NVFP4 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 F8_E4M3"
# PyPI's gguf cannot decode these, so ggml does. Weights and bytes in a block:
BEYOND_GGUF = {"Q1_0": (128, 18), "Q2_0": (64, 18)}
COLUMNS = 512


def decode(blocks: NDArray[np.uint8], name: str, ggml: ctypes.CDLL) -> NDArray[np.float32]:
    if name in BEYOND_GGUF:
        out = np.zeros((len(blocks), BEYOND_GGUF[name][0]), dtype=np.float32)
        source, target = (ctypes.c_void_p(array.ctypes.data) for array in (blocks, out))
        getattr(ggml, f"dequantize_row_{name.lower()}")(source, target, ctypes.c_int64(out.size))
        return out
    with np.errstate(all="ignore"):
        values = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name])
    return np.asarray(values, dtype=np.float32)


def random_blocks(name: str, ggml: ctypes.CDLL) -> NDArray[np.uint8]:
    """Any bytes that decode to finite values, one block a row."""
    weights, size = BEYOND_GGUF.get(name) or gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    count = 2 * COLUMNS // weights
    blocks = np.random.default_rng(0).integers(0, 256, (4 * count, size), dtype=np.uint8)
    if name == "MXFP4":
        blocks[:4, 0] = [0, 1, 2, 252]  # subnormal scales, and both ends of the normal ones
    if name == "NVFP4":
        blocks[:2, :4] = [[0, 1, 7, 8], [0x7E, 0x7F, 0x80, 0xFF]]  # subnormals, NaN, the unused bit
    finite = np.isfinite(decode(blocks, name, ggml)).all(axis=1)
    return np.ascontiguousarray(blocks[finite][:count])


def sample_weight() -> NDArray[np.float32]:
    """Bell-shaped and heavy-tailed rows, with zeros, ties, one sign and uneven columns."""
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.normal(size=(8, COLUMNS)), rng.standard_t(5, (8, COLUMNS))])
    rows[0, :288] = 0
    rows[1] = np.round(rows[1] * 4) / 4
    rows[2] = np.abs(rows[2])
    rows[3:6] *= rng.lognormal(0, 0.5, COLUMNS)
    return (rows / 32).astype("<f4")


def quantise(weight: NDArray[np.float32], name: str, ggml: ctypes.CDLL) -> bytes:
    kind = gguf.GGMLQuantizationType[name]
    try:
        return bytes(gguf.quants.quantize(weight, kind).tobytes())
    except NotImplementedError:
        out = ctypes.create_string_buffer(weight.nbytes)
        start, rows, columns = (ctypes.c_int64(size) for size in (0, *weight.shape))
        source = ctypes.c_void_p(weight.ctypes.data)
        length = ggml.ggml_quantize_chunk(int(kind), source, out, start, rows, columns, None)
        return out.raw[:length]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ggml", help="libggml-base, as llama-cpp-python 0.3.38 builds it")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    ggml = ctypes.CDLL(args.ggml)
    for name in [*FORMATS.split(), *READ_ONLY.split(), *BEYOND_GGUF]:
        blocks = random_blocks(name, ggml)
        decoded = blocks.tobytes() + decode(blocks, name, ggml).astype("<f4").tobytes()
        (args.folder / "decode" / f"{name}.bin").write_bytes(decoded)
    for name in FORMATS.split():
        quantised = quantise(sample_weight(), name, ggml)
        (args.folder / "quantise" / f"{name}.bin").write_bytes(quantised)


if __name__ == "__main__":
    main()
