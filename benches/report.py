"""Results as Markdown tables, and their place in the documentation."""

from collections.abc import Iterable
from pathlib import Path
from statistics import median

import chart
from measure import Failure
from results import MB, MIB, Figure, Ratio, Result, Series

BEGIN, END = "<!-- results: begin -->", "<!-- results: end -->"


def table(title: str, header: str, rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    rule = "|---" * (header.count("|") + 1) + "|"
    return "\n".join([f"### {title}", "", f"| {header} |", rule, *lines, "", ""]) if lines else ""


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def targets(measured: Ratio | Figure, unit: str) -> list[str]:
    """The required figure, the aim, and the better of them that was met."""
    required, aim = measured.required, measured.aim
    if required is None:
        return ["", "", ""]
    met = "required" if measured.value <= required else "**neither**" if aim else "**no**"
    if aim and measured.value <= aim:
        met = "aim"
    return [f"{required:g}{unit}", f"{aim:g}{unit}" if aim else "", met]


def ratio_row(ratio: Ratio) -> list[str]:
    near_limit = round(ratio.value, 2) in (ratio.required, ratio.aim)
    digits = 3 if near_limit or ratio.value < 0.1 else 2
    spread = f"{min(ratio.by_round):.2f}–{max(ratio.by_round):.2f}"
    return [
        f"{ratio.work}, {ratio.durability}" if ratio.durability else ratio.work,
        f"{number(ratio.our_seconds)} s",
        f"{number(ratio.their_seconds)} s, {ratio.against}",
        f"**{ratio.value:.{digits}f}x**",
        spread if len(ratio.by_round) > 1 else "one run",
        *targets(ratio, "x"),
    ]


def figure_row(figure: Figure) -> list[str]:
    unit = f" {figure.unit}"
    return [figure.what, number(figure.value) + unit, *targets(figure, unit), figure.note]


def series_row(case: str, series: Series) -> list[str]:
    runs = series.samples
    return [
        case,
        f"{series.label} `{series.settings}`" if series.settings else series.label,
        str(len(runs)),
        number(series.seconds),
        number(median(run.cpu_seconds for run in runs)),
        number(median(run.wire_bytes for run in runs) / MB),
        f"{series.peak_rss / MIB:,.0f}",
    ]


def setting_rows(cases: dict[str, Result]) -> list[list[str]]:
    """Cases can be run apart, so a line may have several values."""
    values: dict[str, dict[str, None]] = {}
    for result in cases.values():
        for name, value in result.setting.items():
            values.setdefault(name, {})[value] = None
    return [[name, "; ".join(seen)] for name, seen in values.items()]


def tables(cases: dict[str, Result]) -> str:
    ratios = (ratio_row(ratio) for result in cases.values() for ratio in result.ratios)
    figures = (figure_row(figure) for result in cases.values() for figure in result.figures)
    runs = (series_row(name, series) for name, result in cases.items() for series in result.series)
    goals = "Required | Aim | Met"
    return (
        table(
            "Time against the peers", f"Work | onggi | Against | Ratio | Spread | {goals}", ratios
        )
        + table("Size, memory and scale", f"What | Measured | {goals} | Notes", figures)
        + table("Hardware and programs", "Item | Value", setting_rows(cases))
        + table(
            "Every command", "Case | Command | Runs | Seconds | CPU s | Wire MB | Peak MiB", runs
        )
    )


def write(page: Path, cases: dict[str, Result]) -> None:
    """Replace what stands between the page's markers, and draw its chart beside it."""
    before, begin, rest = (page.read_text() if page.is_file() else "").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise Failure(f"{page} lacks the lines {BEGIN} and {END}")
    picture, body = page.with_suffix(".svg"), tables(cases)
    charted = [r for result in cases.values() for r in result.ratios if r.required is not None]
    if charted:
        picture.write_text(chart.draw(charted))
        body = f"![onggi's time as a multiple of the other command's]({picture.name})\n\n{body}"
    page.write_text(f"{before}{BEGIN}\n\n{body}{END}{after}")
