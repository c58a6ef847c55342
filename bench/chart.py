"""Draws docs/speed.svg, the README's chart, from the first table of speeds in docs/replay.md."""

import itertools
import math
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
PEERS = [("tuned PyTorch DDP", "#0072b2"), ("PyTorch in one process", "#e69f00")]
LEFT, WIDTH, TOP, ROW = 100, 540, 56, 38


def ratios() -> dict[str, list[float]]:
    lines = (DOCS / "replay.md").read_text().partition("## Speed")[2].splitlines()
    rest = itertools.dropwhile(lambda line: not line.startswith("|"), lines)
    heading, _, *rows = (line.split("|")[1:] for line in itertools.takewhile(bool, rest))
    columns = [index for index, cell in enumerate(heading) if cell.strip() == "Ratio"]
    return {row[0].strip(" `"): [float(row[index]) for index in columns] for row in rows}


def chart(rows: dict[str, list[float]]) -> str:
    scale = WIDTH / math.ceil(max(map(max, rows.values())))
    height = TOP + ROW * len(rows) + 20
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" font-family="sans-serif"'
        ' font-size="13" fill="#222">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<text x="{LEFT}" y="20" font-weight="bold">A training step on 2 cores: times as fast as</text>',
    ]
    for index, (peer, colour) in enumerate(PEERS):
        parts.append(f'<rect x="{LEFT + 170 * index}" y="31" width="11" height="11" fill="{colour}"/>')
        parts.append(f'<text x="{LEFT + 170 * index + 16}" y="41">{peer}</text>')
    for row, (name, values) in enumerate(rows.items()):
        parts.append(f'<text x="{LEFT - 8}" y="{TOP + ROW * row + 19}" text-anchor="end">{name}</text>')
        for index, (value, (_, colour)) in enumerate(zip(values, PEERS, strict=True)):
            y, length = TOP + ROW * row + 15 * index, round(value * scale)
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="14" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + length + 5}" y="{y + 12}">{value:.1f}</text>')
    level = round(LEFT + scale)
    parts.append(f'<path d="M{level} {TOP - 5}V{height - 22}" stroke="#222" stroke-dasharray="3 3"/>')
    parts.append(f'<text x="{level}" y="{height - 8}" text-anchor="middle">as fast</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(ratios()))
