#!/usr/bin/env python3
"""Draw docs/speed.svg from the tables in docs/performance.md, so that each figure stands once."""

from dataclasses import dataclass
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
VULKAN = "Vulkan beside llama.cpp"
# The heading above a table, the first two cells of a row in it, and what the chart calls that.
CHOSEN = [
    ("CUDA", "llama-8b Q4_K_M", "tg128", "CUDA · 8B · generating"),
    ("CUDA", "llama-8b Q4_K_M", "tg32x32", "CUDA · 8B · 32 sequences"),
    ("CUDA", "llama-8b Q4_K_M", "pp2048", "CUDA · 8B · reading a prompt"),
    ("CUDA", "qwen3.5-35b-a3b Q4_K_M", "tg128", "CUDA · Qwen3.5 35B · generating"),
    ("CUDA", "gemma4-31b Q4_K_M", "tg128", "CUDA · Gemma 4 31B · generating"),
    ("CUDA", "gpt-oss-20b MXFP4", "tg128", "CUDA · gpt-oss 20B · generating"),
    (VULKAN, "llama-8b Q4_K_M", "tg128", "Vulkan · 8B · generating"),
    (VULKAN, "llama-8b Q4_K_M", "pp512", "Vulkan · 8B · reading a prompt"),
    ("CPU", "llama-1b Q4_K_M", "tg32", "2 cores · 1B · generating"),
    ("CPU", "llama-1b Q4_K_M", "pp256", "2 cores · 1B · reading a prompt"),
]
WIDTH, LABEL_WIDTH, LONGEST_BAR, ROW_HEIGHT, TOP = 760, 230, 400, 40, 44
OURS, PEER = "#1f6feb", "#afb8c1"


@dataclass(frozen=True)
class Row:
    label: str
    ours: str
    peer: str

    def ratio(self) -> float:
        return float(self.ours.replace(",", "")) / float(self.peer.replace(",", ""))


def read_rows(page: str) -> list[Row]:
    heading, figures = "", {}
    for line in page.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if line.startswith("#"):
            heading = line.lstrip("# ")
        elif line.startswith("|") and len(cells) >= 4:
            figures[heading, cells[0], cells[1]] = cells[2], cells[3]
    return [Row(label, *figures[heading, model, test]) for heading, model, test, label in CHOSEN]


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(content)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.0f}" height="14" fill="{colour}"/>'


def draw(rows: list[Row]) -> str:
    unit, height = LONGEST_BAR / max(row.ratio() for row in rows), TOP + ROW_HEIGHT * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
        ' font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        text(LABEL_WIDTH - 10, 24, "Tokens per second", ' text-anchor="end" font-weight="bold"'),
    ]
    for x, name, colour in [(0, "quantmill", OURS), (110, "llama.cpp", PEER)]:
        parts += [bar(LABEL_WIDTH + x, 12, 14, colour), text(LABEL_WIDTH + x + 20, 24, name)]
    for index, row in enumerate(rows):
        y, length = TOP + ROW_HEIGHT * index, unit * row.ratio()
        parts += [
            text(LABEL_WIDTH - 10, y + 19, row.label, ' text-anchor="end"'),
            bar(LABEL_WIDTH, y, length, OURS),
            text(LABEL_WIDTH + length + 6, y + 12, f"{row.ours} ({row.ratio():.2f}x)"),
            bar(LABEL_WIDTH, y + 15, unit, PEER),
            text(LABEL_WIDTH + unit + 6, y + 27, row.peer, ' fill="#59636e"'),
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    rows = read_rows((DOCS / "performance.md").read_text(encoding="utf-8"))
    (DOCS / "speed.svg").write_text(draw(rows), encoding="utf-8")
