#!/usr/bin/env python3
"""Write the codebooks of the IQ formats, which are constants of ggml's (MIT), from PyPI's `gguf`.

A file has one byte for each weight of each entry: the rank of its value among the codebook's.

    tools/project/codebooks.py crates/quant/src/formats/codebooks
"""

import argparse
from pathlib import Path

import gguf
import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder: Path = parser.parse_args().folder
    for name in ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]:
        quant = getattr(gguf.quants, name)
        quant.init_grid()
        ranks = np.searchsorted(quant.grid_map, quant.grid).astype(np.uint8)
        (folder / f"{name.lower()}.bin").write_bytes(ranks.tobytes())


if __name__ == "__main__":
    main()
