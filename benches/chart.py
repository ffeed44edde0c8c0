"""The ratios as an SVG bar chart."""

import math
from html import escape
from itertools import groupby

from results import Ratio

WIDTH, LEFT, RIGHT, TOP = 880, 310, 810, 92
BAR, ROW = 14, 46
INK, FAINT, GRID = "#1f2328", "#656d76", "#e3e6ea"
UNSYNCED, SYNCED = "#8dbbe8", "#1f62a8"


def text(
    x: float, y: float, words: str, anchor: str = "start", size: int = 12, fill: str = INK
) -> str:
    style = f'text-anchor="{anchor}" font-size="{size}" fill="{fill}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{fill}"/>'
    )


def legend() -> list[str]:
    return [
        text(
            20, 30, "onggi's time as a multiple of the other command's (shorter is faster)", size=16
        ),
        box(20, 46, 18, 12, SYNCED),
        text(44, 56, "durable, as by default"),
        box(205, 46, 18, 12, UNSYNCED),
        text(229, 56, "neither side syncs"),
        box(370, 51.5, 18, 1, INK),
        text(394, 56, "lowest to highest round"),
    ]


def draw(ratios: list[Ratio]) -> str:
    rows = [list(group) for _, group in groupby(ratios, lambda ratio: ratio.work)]
    reach = max(1.0, *(ratio.value for ratio in ratios))
    step = 0.25 * 2 ** max(0, math.ceil(math.log2(reach / 2)))
    ticks = math.ceil(reach / step)
    bottom = TOP + ROW * len(rows)

    def x(value: float) -> float:
        return LEFT + (RIGHT - LEFT) * min(value / (ticks * step), 1)

    shapes = [box(0, 0, WIDTH, bottom + 16, "#fff"), *legend()]
    for value in (tick * step for tick in range(ticks + 1)):
        shapes.append(box(x(value) - 0.5, TOP - 2, 1, bottom - TOP, FAINT if value == 1 else GRID))
        shapes.append(text(x(value), TOP - 8, f"{value:g}x", "middle", 11, FAINT))
    for number, row in enumerate(rows):
        middle = TOP + ROW * (number + 0.5)
        rivals = " or ".join(dict.fromkeys(ratio.against.split()[0] for ratio in row))
        shapes.append(text(LEFT - 12, middle - 2, row[0].work.replace("`", ""), "end", 13))
        shapes.append(text(LEFT - 12, middle + 13, f"against {rivals}", "end", 11, FAINT))
        for place, ratio in enumerate(row):
            y = middle + (BAR + 1) * (place - len(row) / 2)
            low, high = x(min(ratio.by_round)), x(max(ratio.by_round))
            fill = UNSYNCED if ratio.durability == "no sync" else SYNCED
            shapes.append(box(LEFT, y, x(ratio.value) - LEFT, BAR, fill))
            shapes.append(box(low, y + BAR / 2 - 0.5, high - low, 1, INK))
            shapes.append(text(WIDTH - 20, y + BAR - 3, f"{ratio.value:.2f}x", "end"))
    size = f'width="{WIDTH}" height="{bottom + 16}" viewBox="0 0 {WIDTH} {bottom + 16}"'
    font = 'font-family="Helvetica, Arial, DejaVu Sans, sans-serif"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *shapes, "</svg>\n"]
    )
