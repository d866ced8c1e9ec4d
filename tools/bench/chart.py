#!/usr/bin/env python3
"""Draw docs/speed.svg from the tables in docs/performance.md, so that each figure stands once."""

from dataclasses import dataclass
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
# The first two cells of a row in the table under HEADING, and what the chart calls that.
HEADING = "CUDA"
CHOSEN = [
    ("llama-8b Q4_K_M", "tg128", "Llama 8B · generating"),
    ("llama-8b Q4_K_M", "tg32x32", "Llama 8B · 32 sequences"),
    ("llama-8b Q4_K_M", "pp2048", "Llama 8B · reading a prompt"),
    ("llama-8b FP8", "pp2048", "The same in FP8"),
    ("qwen3.5-27b Q4_K_M", "tg128", "Qwen3.5 27B · generating"),
    ("qwen3.5-27b Q4_K_M", "pp2048", "Qwen3.5 27B · reading a prompt"),
    ("qwen3.5-35b-a3b Q4_K_M", "tg128", "Qwen3.5 35B · generating"),
    ("gemma4-31b Q4_K_M", "tg128", "Gemma 4 31B · generating"),
    ("gpt-oss-20b MXFP4", "tg128", "gpt-oss 20B · generating"),
    ("gpt-oss-20b MXFP4", "tg32x32", "gpt-oss 20B · 32 sequences"),
]
# The table's further columns, with their colours.
ENGINES = {"quantmill": "#1f6feb", "llama.cpp": "#afb8c1", "vLLM": "#d4a72c"}
WIDTH, LABEL_WIDTH, LONGEST_BAR, BAR_HEIGHT, GAP, TOP = 760, 230, 440, 15, 10, 44


@dataclass(frozen=True)
class Row:
    label: str
    figures: dict[str, int]  # Of the engines that have one.


def read_rows(page: str) -> list[Row]:
    heading, figures = "", {}
    for line in page.splitlines():
        cells = [cell.strip() for cell in line.removeprefix("|").split("|")]
        if line.startswith("#"):
            heading = line.lstrip("# ")
        elif line.startswith("|") and heading == HEADING:
            figures[cells[0], cells[1]] = zip(ENGINES, cells[2:], strict=False)
    return [
        Row(label, {name: int(it.replace(",", "")) for name, it in figures[model, test] if it})
        for model, test, label in CHOSEN
    ]


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(content)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.0f}" height="14" fill="{colour}"/>'


def draw(rows: list[Row]) -> str:
    """Each row is scaled to its fastest engine."""
    height = TOP + sum(BAR_HEIGHT * len(row.figures) + GAP for row in rows)
    title = "Tokens per second, H200"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
        ' font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        text(LABEL_WIDTH - 10, 24, title, ' text-anchor="end" font-weight="bold"'),
    ]
    for index, (name, colour) in enumerate(ENGINES.items()):
        x = LABEL_WIDTH + 110 * index
        parts += [bar(x, 12, 14, colour), text(x + 20, 24, name)]
    y = TOP
    for row in rows:
        parts.append(text(LABEL_WIDTH - 10, y + 12, row.label, ' text-anchor="end"'))
        for name, figure in row.figures.items():
            length = LONGEST_BAR * figure / max(row.figures.values())
            parts.append(bar(LABEL_WIDTH, y, length, ENGINES[name]))
            parts.append(text(LABEL_WIDTH + length + 6, y + 12, f"{figure:,}"))
            y += BAR_HEIGHT
        y += GAP
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    rows = read_rows((DOCS / "performance.md").read_text(encoding="utf-8"))
    (DOCS / "speed.svg").write_text(draw(rows), encoding="utf-8")
