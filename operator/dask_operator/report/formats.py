"""Renders a report as text, HTML or CSV."""

import csv
import io
import math
from collections.abc import Iterator
from importlib.resources import files
from itertools import pairwise
from statistics import fmean
from textwrap import wrap
from xml.etree import ElementTree

import jinja2
import leather
import msgspec
from markupsafe import Markup

from dask_autoscaler.kube.objects import instant
from dask_autoscaler.text import plain
from dask_operator.report.outline import Block, Chart, Heading, Table, outline
from dask_operator.report.views import Totals, UsageReport, totals_of

CHART_WIDTH, CHART_HEIGHT = 72, 10


def as_text(report: UsageReport) -> str:
    """Plain ASCII, so that it can be piped anywhere."""
    return "\n\n".join("\n".join(plain(line).rstrip() for line in _lines(block)) for block in outline(report))


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Heading(level, text):
            yield from (text, "==-"[level - 1] * len(text))
        case Table(title, header, rows, numeric_columns):
            yield f"{title}:"
            widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
            aligners = [str.rjust if index in numeric_columns else str.ljust for index in range(len(header))]
            for row in (header, *rows):
                yield "  ".join(align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True))
        case Chart():
            yield from _ascii_chart(block)
        case _:
            yield from wrap(block, 110, break_on_hyphens=False)


def _ascii_chart(chart: Chart) -> Iterator[str]:
    points, rows = chart.points, min(chart.top, CHART_HEIGHT)
    starts = [column * len(points) // CHART_WIDTH for column in range(CHART_WIDTH + 1)]
    columns = [points[start : max(end, start + 1)] for start, end in pairwise(starts)]
    heights = [
        {"#": fmean(p.busy for p in column), "o": fmean(p.size for p in column), ".": fmean(p.load for p in column)}
        for column in columns
    ]
    for row in range(rows, 0, -1):
        level = chart.top * (row - 0.5) / rows
        # Each cell shows the first of the three series that reaches its level.
        marks = (next((mark for mark, height in column.items() if height >= level), " ") for column in heights)
        yield f"{chart.top * row / rows:5.0f} |{''.join(marks)}"
    yield "    0 +" + "-" * CHART_WIDTH
    yield f"       {points[0].time:%m-%d %H:%M:%S}" + f"{points[-1].time:%m-%d %H:%M:%S}".rjust(CHART_WIDTH - 14)
    yield "       # busy pods   o other pods   . load above the pod count"


WIDTH, HEIGHT = 960, 320
_TICKS = 5
_TICK_STEPS = (5, 10, 30, *(60 * m for m in (1, 2, 5, 10, 30)), *(3600 * h for h in (1, 3, 6, 12, 24, 48, 168, 720)))


def as_html(report: UsageReport) -> str:
    """One file, which has no script and fetches nothing."""
    template = files(__package__).joinpath("page.html").read_text()
    blocks = [(type(block).__name__, block) for block in outline(report)]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, finalize=_printable)
    return environment.from_string(template).render(blocks=blocks, draw=_svg_chart)


def _printable(value: object) -> object:
    """Escaping HTML leaves control and bidi characters as they are."""
    return value if isinstance(value, Markup) else plain(str(value), 2000)


def _svg_chart(chart: Chart) -> Markup:
    """The chart as SVG. It contains no text from users or schedulers, so the template inserts it unescaped."""
    points, top = chart.points, chart.top
    times = [point.time.timestamp() for point in points]
    start, span = times[0], max(times[-1] - times[0], 1)
    step = next(seconds for seconds in _TICK_STEPS if span / seconds <= _TICKS + 1 or seconds == _TICK_STEPS[-1])
    time_format = _time_format(step)
    drawing = leather.Chart()
    drawing.add_x_scale(start, start + span)
    ticks = list(range(math.ceil(start / step) * step, int(start + span) + 1, step))
    drawing.add_x_axis(ticks, lambda time, *_: f"{instant(time):{time_format}}")
    drawing.add_y_scale(0, top)
    drawing.add_y_axis(list(range(0, top + 1, max(top // _TICKS, 1))))
    lines = (
        ("pods", [point.size for point in points], "#9db4cc", 6),
        ("busy pods", [point.busy for point in points], "#1f5c99", 2),
        ("load in pods, cut off at the top", [min(point.load, top) for point in points], "#e07b00", 2),
    )
    for name, values, color, width in lines:
        drawing.add_line(list(zip(times, values, strict=True)), name=name, stroke_color=color, width=width)
    svg = ElementTree.Element("svg", viewBox=f"0 0 {WIDTH} {HEIGHT}")
    svg.append(drawing.to_svg_group(WIDTH, HEIGHT))
    return Markup(ElementTree.tostring(svg, encoding="unicode"))


def _time_format(tick_seconds: int) -> str:
    if tick_seconds < 60:
        return "%H:%M:%S"
    if tick_seconds < 3 * 3600:
        return "%H:%M"
    return "%b %d %H:%M" if tick_seconds < 86400 else "%b %d"


# A spreadsheet takes a cell that begins with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")


def as_csv(report: UsageReport) -> str:
    """One row for each cluster or job, or with `--by` for each value of a label."""
    if report.labels:
        header, rows = ["key", "value"], [([label.key, label.value or ""], label.totals) for label in report.labels]
    else:
        header = ["namespace", "name", "kind"]
        rows = [([cluster.namespace, cluster.name, cluster.kind], cluster.totals) for cluster in report.clusters]
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow([*header, *_figures(totals_of([], {}))])
    writer.writerows([*map(_csv_cell, names), *_figures(totals).values()] for names, totals in rows)
    return output.getvalue().removesuffix("\n")


def _figures(totals: Totals) -> dict[str, float | None]:
    """The columns of a CSV row, named as the fields are in JSON."""
    figures: dict[str, float | None] = msgspec.to_builtins(totals)
    del figures["podSecondsByState"], figures["incidents"]
    by_state = {f"{state}Seconds": seconds for state, seconds in totals.pod_seconds_by_state.items()}
    return figures | by_state | dict(msgspec.to_builtins(totals.incidents))


def _csv_cell(name: str) -> str:
    """Replaces semicolons, which separate cells in many locales, and quotes what would be taken for a formula."""
    cell = plain(name).replace(";", ",").strip()
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell
