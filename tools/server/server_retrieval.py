#!/usr/bin/env python3
"""Run the example of docs/embeddings.md as it is printed, but on a port that is free."""

import argparse
import re
import subprocess
import sys

from serving import ROOT, parse_with_flags, serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/quantmill")
    args = parse_with_flags(parser)
    page = (ROOT / "docs/embeddings.md").read_text()
    models = re.findall(r"quantmill serve (.*?)\n\n", page, re.DOTALL)[0].replace("\\", "").split()
    program, printed = re.findall(r"```(?:python|text)\n(.*?)```", page, re.DOTALL)[:2]
    with serving(args.binary, *models, "--device", "cpu", *args.flags) as server:
        program = program.replace("http://127.0.0.1:8080", server.url)
        output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == printed, output
    print("the example runs as printed")


if __name__ == "__main__":
    main()
