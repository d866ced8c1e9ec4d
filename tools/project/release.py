#!/usr/bin/env python3
"""Build quantmill for this machine, and pack it with its manual and licences into target/dist/.

The binary holds its kernels and its chat page, so it needs no other file of the archive. The
Python wheel goes beside it, and needs maturin.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = "quantmill-cli"
# On Windows this links in the shader compiler that DX12 needs. Elsewhere it does nothing.
FEATURES = "--features=quantmill-cli/static-dxc"
WHEEL_PACKAGE, WHEEL_FEATURES = "quantmill-python", "--features=extension,static-dxc"
DOCUMENTS = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE-APACHE", "LICENSE-MIT"]
FOLDERS = ["deploy", "docs"]
LICENCE_PREFIXES = ("LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE", "UNLICENSE")


def output_of(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, encoding="utf-8")


def build() -> Path:
    """The release binary, wherever cargo's settings put it."""
    # Selecting the wheel's package too gives dependencies its features, so maturin reuses them.
    packages = ["--package", PACKAGE, "--package", WHEEL_PACKAGE, FEATURES, WHEEL_FEATURES]
    flags = ["--locked", "--release", "--bin=quantmill", "--message-format=json-render-diagnostics"]
    lines = output_of("cargo", "build", *packages, *flags).splitlines()
    (binary,) = filter(None, (json.loads(line).get("executable") for line in lines))
    return Path(binary)


def build_wheel(licences: str, dist: Path) -> None:
    """maturin packs all that is in the package's folder."""
    notice = ROOT / "crates/python/package/quantmill/THIRD-PARTY-LICENSES"
    notice.write_text(licences, "utf-8")
    try:
        flags = ["--release", WHEEL_FEATURES, f"--out={dist}"]
        output_of(sys.executable, "-m", "maturin", "build", *flags)
    finally:
        notice.unlink()


def third_party_licences(packages: list[dict[str, Any]], root: str, features: str) -> str:
    """Every crate within `root` with its licence, then each distinct text with those it covers."""
    flags = ["--locked", features, "--edges=normal,no-proc-macro", "--prefix=none"]
    tree = output_of("cargo", "tree", "--package", root, *flags)
    linked = {" ".join(line.split()[:2]) for line in tree.splitlines()}
    listing, covered = [], defaultdict(list)
    covered[(ROOT / "crates/quant/LICENSE-ggml").read_text("utf-8")].append("quantmill-quant")
    for file in sorted((ROOT / "crates/server/src/page/vendor").glob("LICENSE-*")):
        covered[file.read_text("utf-8")].append(file.name.removeprefix("LICENSE-"))
    for package in packages:
        name = f"{package['name']} v{package['version']}"
        if name not in linked or package["source"] is None:
            continue
        listing.append(f"{name}: {package['license']}, {package['repository']}")
        for file in sorted(Path(package["manifest_path"]).parent.iterdir()):
            if file.is_file() and file.name.upper().startswith(LICENCE_PREFIXES):
                covered[file.read_text("utf-8", errors="replace")].append(name)
    texts = [f"{', '.join(names)}\n\n{text}" for text, names in covered.items()]
    return f"\n\n{'=' * 80}\n".join(["\n".join(listing), *texts])


def main() -> None:
    host = output_of("rustc", "--print", "host-tuple").strip()
    flags = ["--locked", "--all-features", "--format-version=1", f"--filter-platform={host}"]
    metadata = json.loads(output_of("cargo", "metadata", *flags))
    (version,) = (each["version"] for each in metadata["packages"] if each["name"] == PACKAGE)
    name, dist = f"quantmill-{version}-{host}", Path(metadata["target_directory"]) / "dist"
    with tempfile.TemporaryDirectory() as staging:
        folder = Path(staging) / name
        for each in FOLDERS:
            shutil.copytree(ROOT / each, folder / each)
        for file in [build(), *(ROOT / each for each in DOCUMENTS)]:
            shutil.copy(file, folder)
        licences = third_party_licences(metadata["packages"], PACKAGE, FEATURES)
        (folder / "THIRD-PARTY-LICENSES").write_text(licences, "utf-8")
        kind = "zip" if "windows" in host else "gztar"
        archive = Path(shutil.make_archive(str(dist / name), kind, staging, name))
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    Path(f"{archive}.sha256").write_bytes(f"{digest}  {archive.name}\n".encode())
    print(archive)
    build_wheel(third_party_licences(metadata["packages"], WHEEL_PACKAGE, WHEEL_FEATURES), dist)


if __name__ == "__main__":
    main()
