#!/usr/bin/env python3
"""Draw and edit through the `openai` client, with the tiny pipelines of the tests.

Each picture must be the file that `quantmill draw` writes for the same settings.

    tools/server/server_images.py --binary target/debug/quantmill
"""

import argparse
import base64
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import openai
from serving import ROOT, serving

FIXTURES = ROOT / "crates/cli/tests/fixtures"
EVEN, UNEVEN, MASK = (FIXTURES / f"pictures/{name}.png" for name in ("even", "uneven", "mask"))
FLAGS = ["--device", "cpu", "--text-encoder", str(FIXTURES / "klein")]
PROMPT = "A fox in the snow"


def drawn(binary: str, model: str, *flags: object) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "out.png"
        words = [binary, "draw", FIXTURES / model, "-p", PROMPT, "-o", output, *FLAGS, *flags]
        subprocess.run(list(map(str, words)), check=True, capture_output=True)
        return output.read_bytes()


def files(response: Any) -> list[bytes]:
    return [base64.b64decode(image.b64_json) for image in response.data]


def check_pictures(images: Any, binary: str) -> None:
    two = images.generate(prompt=PROMPT, n=2, size="80x48", extra_body={"seed": 6, "steps": 2})
    flags = "--size", "80x48", "--steps", 2
    assert files(two) == [drawn(binary, "klein", *flags, "-s", seed) for seed in (6, 7)]
    edits: list[tuple[str, dict[str, Any], list[object]]] = [
        ("klein", {"image": [UNEVEN, EVEN]}, ["--reference", UNEVEN, "--reference", EVEN]),
        ("klein", {"image": EVEN, "mask": MASK}, ["--image", EVEN, "--mask", MASK]),
        ("z-image", {"image": EVEN}, ["--image", EVEN]),
    ]
    for model, settings, words in edits:
        edited = images.edit(model=model, prompt=PROMPT, extra_body={"seed": 7}, **settings)
        assert files(edited) == [drawn(binary, model, "-s", 7, *words)], settings
    jpeg = images.generate(prompt=PROMPT, size="32x32", output_format="jpeg", response_format="url")
    assert jpeg.data[0].url.startswith("data:image/jpeg;base64,/9j/")


def check_refusals(images: Any) -> None:
    refusals: list[tuple[dict[str, Any], str]] = [
        ({"n": 11}, "at most 10"),
        ({"size": "4096x4096"}, "at most 4194304 pixels"),
        ({"size": "100x100"}, "multiples of 16"),
        ({"stream": True}, "not streamed"),
        ({"extra_body": {"num_inference_steps": 201}}, "at most 200"),
        ({"image": ("cut.png", EVEN.read_bytes()[:60])}, "cut short"),
    ]
    for settings, cause in refusals:
        try:
            (images.edit if "image" in settings else images.generate)(prompt=PROMPT, **settings)
        except openai.BadRequestError as error:
            assert cause in error.message, error.message
        else:
            raise AssertionError(f"{settings} was accepted")


def check_cancellation(images: Any) -> None:
    """The request that is abandoned would take minutes, and the next has to wait for it."""
    try:
        images.generate(prompt=PROMPT, n=10, size="512x512", extra_body={"steps": 200}, timeout=0.5)
    except openai.APITimeoutError:
        start = time.monotonic()
        assert files(images.generate(prompt=PROMPT, size="32x32", timeout=20))
        print(f"the next picture came after {time.monotonic() - start:.1f} s")
    else:
        raise AssertionError("the long request ended")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", default="target/release/quantmill")
    binary = parser.parse_args().binary
    with serving(binary, str(FIXTURES / "klein"), str(FIXTURES / "z-image"), *FLAGS) as server:
        images = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0).images
        check_pictures(images, binary)
        check_refusals(images)
        check_cancellation(images)
        server.process.terminate()
        assert server.process.wait() == 0
    print("images passed")


if __name__ == "__main__":
    main()
