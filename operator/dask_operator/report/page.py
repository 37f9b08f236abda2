"""A report as one HTML file, which has no script and fetches nothing."""

from importlib.resources import files

import jinja2
import pygal
from pygal.style import Style

from dask_operator.report.outline import Chart, outline
from dask_operator.report.views import UsageReport

_STYLE = Style(
    background="white",
    plot_background="white",
    colors=("#9db4cc", "#1f5c99", "#e07b00"),
    opacity=0.9,
    opacity_hover=0.9,
    font_family="system-ui, sans-serif",
    label_font_size=12,
    major_label_font_size=12,
    legend_font_size=13,
)


def as_html(report: UsageReport) -> str:
    template = files(__package__).joinpath("page.html").read_text()
    blocks = [(type(block).__name__, block) for block in outline(report)]
    return jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template).render(blocks=blocks, draw=_draw)


def _draw(chart: Chart) -> str:
    """It has no text but our own, so the template may take it as markup."""
    points, top = chart.points, chart.top
    short = (points[-1].time - points[0].time).total_seconds() < 3600
    drawing = pygal.DateTimeLine(
        style=_STYLE,
        js=[],
        width=960,
        height=300,
        range=(0, top),
        y_labels=list(range(0, top + 1, max(top // 5, 1))),
        show_dots=False,
        legend_at_bottom=True,
        legend_at_bottom_columns=3,
        truncate_legend=-1,
        truncate_label=-1,
        x_value_formatter=lambda time: f"{time:%H:%M:%S}" if short else f"{time:%b %d %H:%M}",
        max_scale=8,
    )
    drawing.add("pods", [(each.time, each.size) for each in points], fill=True)
    drawing.add("busy pods", [(each.time, each.busy) for each in points], fill=True)
    load = [(each.time, min(each.load, top)) for each in points]
    drawing.add("load, in pods (cut off at the top)", load, stroke_style={"width": 2})
    tree = drawing.render_tree()
    for definitions in tree.findall("defs"):
        for script in definitions.findall("script"):
            definitions.remove(script)
    return str(pygal.etree.etree.tostring(tree, encoding="unicode"))
