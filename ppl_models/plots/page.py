"""One self-contained HTML page of text, tables and figures."""

import base64
import html
import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
img { max-width: 100% }
div { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .6rem; text-align: right; border-bottom: 1px solid #ddd; max-width: 26rem }
tbody th { text-align: left; white-space: nowrap; overflow: hidden; text-overflow: ellipsis }
p, h1, th, td { overflow-wrap: break-word }
"""


class Section(NamedTuple):
    heading: str
    text: str
    content: Figure | pd.DataFrame | None = None


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "" if value != value else f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    return "" if value is None or value is pd.NA else str(value)[:200]


def _render(section: Section) -> str:
    heading = html.escape(section.heading)
    if isinstance(section.content, Figure):
        picture = io.BytesIO()
        section.content.savefig(picture, format="png", dpi=100)
        plt.close(section.content)
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        body = f'<img alt="{heading or html.escape(section.text)}" src="{source}">'
    elif section.content is None:
        body = ""
    else:
        body = section.content.astype(object).map(_cell).to_html(border=0)
    return f"<h2>{heading}</h2>" * bool(heading) + f"\n<p>{html.escape(section.text)}</p>\n<div>{body}</div>"


def render_page(title: str, sections: Sequence[Section]) -> str:
    """The page's source. It closes the figures."""
    title = html.escape(title)
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>'
    head += f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    body = "\n".join(map(_render, sections))
    return f'<!doctype html>\n<html lang="en">{head}<style>{_STYLE}</style>\n<h1>{title}</h1>\n{body}\n</html>\n'
