"""Cards as HTML.

Styles are inline, and colours are translucent or mid-toned over the page's own text colour, so a
card reads on any theme, in Colab's frames, and in a saved notebook whose `<style>` is stripped.
"""

import functools
import re
from itertools import groupby
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from nbmem.model.findings import Role, Severity
from nbmem.model.sizes import MIB, format_size
from nbmem.render import layout
from nbmem.render.blocks import Card, Chart

COLOURS: dict[Role | Severity, str] = {
    "own": "#3b82f6",
    "workers": "#14b8a6",
    "hidden": "#f59e0b",
    "cache": "rgba(59,130,246,0.35)",
    "overhead": "#a371f7",
    "others": "#8b949e",
    "unknown": "rgba(139,148,158,0.5)",
    "free": "rgba(139,148,158,0.18)",
    "info": "#3b82f6",
    "warning": "#e8960c",
    "error": "#ef4444",
}
_STEPS = 100
_CODE = (
    "font-family:var(--jp-code-font-family,ui-monospace,monospace);font-size:12px;color:inherit;"
    "background:rgba(139,148,158,0.16);border-radius:3px"
)


def draw(card: Card) -> str:
    return layout.printable(environment().get_template("card.html").render(card=card))


@functools.cache
def environment() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters.update(prose=_prose, size=format_size, kind=lambda item: type(item).__name__)
    templates.globals.update(colours=COLOURS, code=_CODE, layout=layout, plot=_plot)
    return templates


def _prose(text: str) -> Markup:
    marked = rf'<code style="{_CODE};padding:1px 4px;white-space:pre-wrap">\1</code>'
    return Markup(re.sub(r"`([^`]+)`", marked, str(escape(text))))


def _plot(chart: Chart) -> tuple[list[tuple[float, int]], int]:
    """Returns each step's width and height in percent, and the size at the top.

    The steps are drawn as boxes, since an untrusted notebook is stripped of SVG.
    """
    top = max(MIB, chart.limit or 0, *(value for _, value in chart.points))
    heights = (round(value / top * 100) for value in layout.resample(chart.points, _STEPS))
    return [(len(list(run)) * 100 / _STEPS, height) for height, run in groupby(heights)], top
