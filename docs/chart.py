"""Prints docs/speed.svg from the latency table of docs/performance.md. `make docs` runs this."""

import re
from html import escape
from pathlib import Path

_WIDTH, _LABELS, _VALUES, _TOP, _ROW = 640, 200, 50, 34, 20

# The colours read on a light page and on a dark one, since an image cannot tell which it is on.
_TEXT, _FASTER, _SLOWER = "#768190", "#3b76d6", "#dd5a62"


def ratios() -> dict[str, float]:
    """By case, from the first table that has both columns."""
    text = Path(__file__).with_name("performance.md").read_text(encoding="utf-8")
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        head, _, *rows = ([c.strip(" *") for c in row.split("|")] for row in table.splitlines())
        if {"Case", "Ratio"} <= set(head):
            return {row[head.index("Case")]: float(row[head.index("Ratio")]) for row in rows}
    raise SystemExit("performance.md has no table with the columns Case and Ratio")


def chart() -> str:
    cases = ratios()
    unit = (_WIDTH - _LABELS - _VALUES) / max(1, *cases.values())
    bottom, level = _TOP + _ROW * len(cases), round(_LABELS + unit)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 22}" '
        f'font-family="sans-serif" font-size="13" fill="{_TEXT}">',
        f'<text x="{_LABELS}" y="18">f32 speed over the faster of ONNX Runtime and OpenVINO</text>',
    ]
    for index, (case, ratio) in enumerate(cases.items()):
        y, length = _TOP + _ROW * index, round(unit * ratio)
        lines += [
            f'<text x="{_LABELS - 8}" y="{y + 12}" text-anchor="end">{escape(case)}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{length}" height="15" rx="2" '
            f'fill="{_FASTER if ratio >= 1 else _SLOWER}"/>',
            f'<text x="{max(_LABELS + length, level) + 6}" y="{y + 12}">{ratio:.2f}</text>',
        ]
    lines += [
        f'<path d="M{level} {_TOP - 5}V{bottom}" stroke="#aab2bd" stroke-width="1.5"/>',
        f'<text x="{level}" y="{bottom + 15}" text-anchor="middle">1: as fast as the peer</text>',
        "</svg>",
    ]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    print(chart(), end="")
