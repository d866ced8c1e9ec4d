"""Quantised language and image models, on CPUs and every GPU.

Each model is a path or a hub id. No call holds the GIL while it works, and Ctrl-C stops any.
"""

from ._language import Answer, Chat, Model, Options, ToolCall
from ._loading import LoadOptions
from ._native import Error, __version__
from ._pictures import Painter, Picture
from ._retrieval import Encoder

__all__ = [
    "Answer",
    "Chat",
    "Encoder",
    "Error",
    "LoadOptions",
    "Model",
    "Options",
    "Painter",
    "Picture",
    "ToolCall",
    "__version__",
]
