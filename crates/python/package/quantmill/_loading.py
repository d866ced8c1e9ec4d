"""What every kind of model is loaded with."""

import ctypes
import os
import sys
import warnings
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar
from weakref import WeakSet

from ._native import Error

Name: TypeAlias = str | os.PathLike[str]
Native = TypeVar("Native")


class Loaded(Generic[Native]):
    """A model, or an answer, whose threads live in the process that has made it."""

    def __init__(self, native: Native) -> None:
        self._loaded, self._process = native, os.getpid()
        _ALL_LOADED.add(self)

    @property
    def _native(self) -> Native:
        if self._process != os.getpid():
            raise Error("a model does not survive a fork; load it again in this process")
        return self._loaded


_ALL_LOADED: WeakSet[Loaded[Any]] = WeakSet()


def _keep_inherited() -> None:
    """Freeing a model waits for its threads, so a forked child must never free one."""
    for inherited in _ALL_LOADED:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited)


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
