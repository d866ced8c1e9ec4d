#!/usr/bin/env python3
"""Writes small images and arrays as Pillow and NumPy save them, for the tests of `quantmill vae`.

Each image NAME has a NAME.srgb.png: what Little CMS makes of it and its colour profile.
"""

import io
import itertools
import struct
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms

OUT = Path(__file__).parent.parent / "crates/cli/tests/fixtures/saved"
D50 = (0.9642, 1.0, 0.8249)
P3 = [(0.5151, 0.2412, -0.00105), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]


def fixed(*numbers: float) -> bytes:
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def xyz(colour: tuple[float, float, float]) -> bytes:
    return b"XYZ \0\0\0\0" + fixed(*colour)


def gamma(exponent: float) -> bytes:
    return b"curv\0\0\0\0" + struct.pack(">IHxx", 1, round(exponent * 256))


def profile(kind: bytes, tags: dict[bytes, bytes]) -> bytes:
    """ICC version 2. `kind` is the device class, the colour space and the connection space."""
    tags = {b"wtpt": xyz(D50)} | tags
    table, data, start = b"", b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, start + len(data), len(content))
        data += content
    date = struct.pack(">6H", 2020, 1, 1, 0, 0, 0)
    header = struct.pack(">I4xI", start + len(data), 0x02100000) + kind + date + b"acsp"
    header = (header.ljust(68, b"\0") + fixed(*D50)).ljust(128, b"\0")
    return header + struct.pack(">I", len(tags)) + table + data


def press() -> bytes:
    """A made-up printing press, as a table from inks to Lab."""
    inks = np.array(list(itertools.product([0, 0.5, 1], repeat=4)))
    effects = np.array([[-20, -15, -20], [-20, 30, -5], [-5, -3, 30], [-35, 0, 0]])
    lab = [100, 0, 0] + inks @ effects
    grid = np.round((lab + [0, 128, 128]) * [652.8, 256, 256]).astype(">u2").tobytes()
    ramp = struct.pack(">2H", 0, 65535)
    head = b"mft2\0\0\0\0\4\3\3\0" + fixed(1, 0, 0, 0, 1, 0, 0, 0, 1) + struct.pack(">2H", 2, 2)
    return profile(b"prtrCMYKLab ", {b"A2B0": head + ramp * 4 + grid + ramp * 3})


def images() -> None:
    y, x = np.mgrid[:24, :32]
    planes = np.stack([40 + 6 * x, 200 - 6 * y, 60 + 3 * (x + y), 5 * y], -1).astype(np.uint8)
    rgb, grey = Image.fromarray(planes[..., :3]), Image.fromarray(planes[..., 0])
    cmyk = Image.frombytes("CMYK", rgb.size, planes.tobytes())
    primaries = {name: xyz(P3[at]) for at, name in enumerate([b"rXYZ", b"gXYZ", b"bXYZ"])}
    curves = dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], gamma(2.2))
    wide = profile(b"mntrRGB XYZ ", primaries | curves)
    light = profile(b"mntrGRAYXYZ ", {b"kTRC": gamma(1.5)})
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    for name, image, icc in [
        ("srgb.png", rgb, srgb.tobytes()),
        ("wide.png", rgb, wide),
        ("wide.jpg", rgb, wide),
        ("wide.webp", rgb, wide),
        ("grey.png", grey, light),
        ("grey.jpg", grey, light),
        ("grey.webp", grey, light),
        ("cmyk.jpg", cmyk, press()),
        ("plain-cmyk.jpg", cmyk, None),
        ("progressive.jpg", rgb, None),
    ]:
        progressive = name.startswith("progressive")
        image.save(OUT / name, icc_profile=icc, quality=95, subsampling=0, progressive=progressive)
        read = Image.open(OUT / name).convert(image.mode if icc else "RGB")
        if icc:
            source = ImageCms.ImageCmsProfile(io.BytesIO(icc))
            read = ImageCms.buildTransform(source, srgb, read.mode, "RGB").apply(read)
        read.save(OUT / f"{name}.srgb.png", icc_profile=None)


def arrays() -> None:
    """One array, whose values count up in C order, in each of NumPy's layouts."""
    values = np.arange(24).reshape(1, 4, 3, 2) / 8
    for name, array, version in [
        ("f32", values.astype("<f4"), 1),
        ("f16-version-2", values.astype("<f2"), 2),
        ("f64-version-3", values.astype("<f8"), 3),
        ("f16-big-endian", values.astype(">f2"), 1),
        ("f32-fortran", np.asfortranarray(values.astype("<f4")), 1),
        ("f64-big-endian-fortran-3d", np.asfortranarray(values[0].astype(">f8")), 1),
    ]:
        with (OUT / f"{name}.npy").open("wb") as file:
            np.lib.format.write_array(file, array, (version, 0))


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    images()
    arrays()
