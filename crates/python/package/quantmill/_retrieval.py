"""Embedders and rerankers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import _native
from ._loading import Loaded, LoadOptions, Name, loading, warn

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack


class Encoder(Loaded[_native.Encoder]):
    """An embedder or a reranker. Threads may share it."""

    def __init__(
        self, name: Name, *, context: int | None = None, **options: Unpack[LoadOptions]
    ) -> None:
        """`context` is the most tokens of one text. By default the model's files state it."""
        super().__init__(_native.Encoder(name, loading(options), context))
        warn(self._native.warnings)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """A row for each text, or a vector for one. Without `truncate`, a long text is an error."""
        floats = _floats(self._native.run(None, _list(texts), prompt_name, dimensions, truncate))
        width = dimensions or self._native.dimensions or 1
        return floats if isinstance(texts, str) else floats.reshape(-1, width)

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> NDArray[np.float32]:
        """The score of each document for the query, in the documents' order."""
        return _floats(self._native.run(query, _list(documents), None, None, truncate))


def _list(texts: str | Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def _floats(data: bytearray) -> NDArray[np.float32]:
    # numpy is imported late, since the command would wait for it too.
    import numpy as np

    return np.frombuffer(data, np.float32)
