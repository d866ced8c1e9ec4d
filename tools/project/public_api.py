#!/usr/bin/env python3
"""Compare the public items of the quantmill crate, as rustdoc shows them, with a committed list.

A line that is gone breaks a promise. A new one becomes a promise: add it with --write, and use it
in crates/quantmill/tests/all/promises.rs.

    cargo doc --package quantmill --no-deps
    tools/project/public_api.py target/doc/quantmill crates/quantmill/api.txt [--write]
"""

import argparse
import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path


def plain(markup: str) -> str:
    """Code on one line, however rustdoc has wrapped it."""
    markup = re.sub(r"<summary.*?</summary>", "", markup)
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div"))).split())
    return text.replace("( ", "(").replace(", )", ")")


def items(page: Path) -> Iterator[str]:
    name, markup = page.stem.split(".")[1], page.read_text(encoding="utf-8")
    declaration = re.findall(r'<pre class="rust item-decl">(.*?)</pre>', markup, re.DOTALL)[0]
    head, _, members = plain(declaration).removesuffix("}").partition("{")
    yield head.strip().replace("]pub", "] pub").replace("(/* private fields */);", "")
    for member in re.split(r", (?=pub |[A-Z]\w*,|/\*)", members.strip()):
        if member and not member.startswith("/*"):
            yield f"{name}::{member.removeprefix('pub ').removesuffix(',')}"
    own = markup.partition('id="blanket-implementations"')[0]
    for header in map(plain, re.findall(r'class="code-header">(.*?)</h\d>', own, re.DOTALL)):
        if header.startswith("pub "):
            yield f"{name}::{header.removeprefix('pub ')}"
        elif " for " in header and not re.search("!|Freeze|Unpin|Unwind|Structural", header):
            yield header


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("docs", type=Path)
    parser.add_argument("list", type=Path)
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    index = (args.docs / "all.html").read_text(encoding="utf-8")
    pages = sorted(set(re.findall(r'href="([\w/]+\.\w+\.html)"', index)))
    found = [item for page in pages for item in items(args.docs / page)]
    if args.write:
        args.list.write_text("\n".join(found) + "\n", encoding="utf-8")
    listed = args.list.read_text(encoding="utf-8").splitlines()
    changes = [f"gone: {item}" for item in listed if item not in found]
    changes += [f"new:  {item}" for item in found if item not in listed]
    if changes:
        sys.exit("\n".join(changes))


if __name__ == "__main__":
    main()
