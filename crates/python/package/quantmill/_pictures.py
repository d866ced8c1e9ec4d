"""Pictures, and the models that draw them.

numpy is imported late, since the command would wait for it too.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from . import _native
from ._loading import Loaded, LoadOptions, Name, loading

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack


class Pixels(Protocol):
    @property
    def __array_interface__(self) -> dict[str, Any]: ...


Picture: TypeAlias = Name | bytes | Pixels
"""A PNG, JPEG or WebP file's path or bytes, or uint8 pixels as [height, width, 3]."""


def native_picture(picture: Picture) -> Name | bytes | tuple[int, int, bytes]:
    if isinstance(picture, str | bytes | os.PathLike):
        return picture
    import numpy as np

    pixels = np.asarray(picture)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        found = f"{pixels.dtype} as {list(pixels.shape)}"
        raise ValueError(f"a picture's pixels are uint8 as [height, width, 3], not {found}")
    return pixels.shape[1], pixels.shape[0], pixels.tobytes()


class Painter(Loaded[_native.Painter]):
    """FLUX.2-klein or Z-Image. Threads may share it."""

    def __init__(
        self,
        name: Name,
        *,
        text_encoder: Name | None = None,
        tokenizer: Name | None = None,
        vae: Name | None = None,
        loras: Mapping[Name, float] | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        """The parts take the place of the model's own. Each of the `loras` has its strength."""
        parts, strengths = [text_encoder, tokenizer, vae], list((loras or {}).items())
        super().__init__(_native.Painter(name, loading(options), parts, strengths))

    def draw(
        self,
        prompt: str,
        *,
        size: tuple[int, int] | None = None,
        steps: int | None = None,
        seed: int | None = None,
        guidance: float | None = None,
        negative_prompt: str | None = None,
        references: Sequence[Picture] = (),
        image: Picture | None = None,
        strength: float | None = None,
        mask: Picture | None = None,
    ) -> NDArray[np.uint8]:
        """A picture as [height, width, 3]. `size` is the width and the height.

        klein edits `references`, or draws from them. Any model can start from an `image`, and then
        changes it by `strength`, where `mask` is white.
        """
        import numpy as np

        drawing = {
            "size": size,
            "steps": steps,
            "seed": seed,
            "guidance": guidance,
            "negative_prompt": negative_prompt,
            "references": [native_picture(picture) for picture in references],
            "image": None if image is None else native_picture(image),
            "strength": strength,
            "mask": None if mask is None else native_picture(mask),
        }
        width, height, pixels = self._native.draw(prompt, drawing)
        return np.frombuffer(pixels, np.uint8).reshape(height, width, 3)
