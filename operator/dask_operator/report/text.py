"""A report for a terminal, in plain ASCII so that it can be piped anywhere."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean
from textwrap import wrap

from dask_autoscaler.model.text import plain
from dask_operator.report.outline import Block, Chart, Heading, Table, outline
from dask_operator.report.views import UsageReport

CHART_WIDTH, CHART_HEIGHT = 72, 10


def as_text(report: UsageReport) -> str:
    return "\n\n".join("\n".join(plain(line).rstrip() for line in _lines(block)) for block in outline(report))


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Heading(level, text):
            yield from (text, "==-"[level - 1] * len(text))
        case Table(header, rows, figures):
            widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
            for row in (header, *rows):
                cells = enumerate(zip(row, widths, strict=True))
                yield "  ".join(
                    cell.rjust(width) if at in figures else cell.ljust(width) for at, (cell, width) in cells
                )
        case Chart():
            yield from _chart(block)
        case _:
            yield from wrap(block, 110, break_on_hyphens=False)


def _chart(chart: Chart) -> Iterator[str]:
    points, rows = chart.points, min(chart.top, CHART_HEIGHT)
    starts = [column * len(points) // CHART_WIDTH for column in range(CHART_WIDTH + 1)]
    columns = [points[start : max(end, start + 1)] for start, end in pairwise(starts)]
    heights = [
        (fmean(p.busy for p in each), fmean(p.size for p in each), fmean(p.load for p in each)) for each in columns
    ]
    for row in range(rows, 0, -1):
        level = chart.top * (row - 0.5) / rows
        marks = (
            next((mark for mark, height in zip("#o.", each, strict=True) if height >= level), " ") for each in heights
        )
        yield f"{chart.top * row / rows:5.0f} |{''.join(marks)}"
    yield "    0 +" + "-" * CHART_WIDTH
    yield f"       {points[0].time:%m-%d %H:%M:%S}" + f"{points[-1].time:%m-%d %H:%M:%S}".rjust(CHART_WIDTH - 14)
    yield "       # busy pods   o other pods   . load with no pod"
