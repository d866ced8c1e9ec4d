"""What every kind of model is loaded with."""

import os
import sys
import warnings
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

Name: TypeAlias = str | os.PathLike[str]


class LoadOptions(TypedDict, total=False):
    device: str
    """auto, cpu, cuda[:N] or wgpu[:N]. A list such as "cuda,cpu" spreads a language model."""
    threads: int | None
    """Threads on the CPU. The default is one for each core."""
    quant: str | None
    """What to quantise the weights to while loading, such as Q8_0 or Q4_K_M."""
    exact: bool
    """Whether to compute in f32 throughout."""
    memory: int | None
    """The most memory to use on the device, in bytes."""


def loading(given: LoadOptions) -> dict[str, Any]:
    defaults = {"device": "auto", "threads": None, "quant": None, "exact": False, "memory": None}
    if unknown := sorted(given.keys() - defaults.keys()):
        raise TypeError(f"there is no option `{unknown[0]}`")
    return {**defaults, **given, "nvrtc_roots": nvrtc_roots()}


def nvrtc_roots() -> list[Path]:
    """The folders that hold NVRTC, among the packages that this Python can import."""
    patterns = ["nvidia/*/lib/libnvrtc.so.*", "nvidia/*/bin/**/nvrtc64_*.dll"]
    packages = [Path(folder) for folder in sys.path if os.path.isabs(folder)]
    return [file.parent for folder in packages for each in patterns for file in folder.glob(each)]


def warn(messages: list[str]) -> None:
    """Shows warnings as coming from the line that loads the model."""
    for message in messages:
        warnings.warn(message, stacklevel=3)
