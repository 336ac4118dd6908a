"""HTML for notebooks. Every string is escaped unless `tag` made it.

Styles are inline and text takes the page's colours, so the output suits any theme, and survives the sanitizer that
Jupyter applies to a notebook that is not yet trusted.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

ACCENT = "#3d8fd6"  # stands out from white and from black
RULE = "1px solid rgba(128,128,128,0.45)"
_WIDTH, _HEIGHT = 256, 56


class Html(str):
    """Markup, as opposed to text."""


def tag(name: str, *children: object, **attributes: str) -> Html:
    """An element. An attribute's name may end in an underscore, as `class_` must."""
    written = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, Html) else escape(str(child)) for child in children)
    return Html(f"<{name}{written}>{inner}</{name}>")


def output(*children: object) -> Html:
    """The outermost element. Its classes keep MathJax from reading text between dollar signs as a formula."""
    return tag("div", *children, class_="qarray tex2jax_ignore mathjax_ignore", style="font-size:13px;line-height:1.5")


def note(text: str) -> Html:
    return tag("div", text, style="font-size:12px;opacity:0.75")


def bar(width: float, height: float, **attributes: str) -> Html:
    style = f"display:inline-block;width:{width:.0f}px;height:{height:.0f}px;background-color:{ACCENT}"
    return tag("span", style=style, **attributes)


def chart(heights: Sequence[float], titles: Iterable[str], ends: tuple[str, str], caption: str) -> Html:
    """Bars side by side, each with a title that shows under the pointer. The `ends` label the axis."""
    width, top = _WIDTH // len(heights), max(heights)
    bars = (bar(width, max(_HEIGHT * h / top, 1) if h else 0, title=title) for h, title in zip(heights, titles))
    labels = tag("span", ends[0]), tag("span", ends[1] * (ends[1] != ends[0]), style="float:right")
    return tag(
        "div",
        tag("div", *bars, style=f"font-size:0;line-height:0;white-space:nowrap;border-bottom:{RULE}"),
        tag("div", *labels, style="font-size:11px;opacity:0.75"),
        note(caption),
        style=f"display:inline-block;vertical-align:top;margin:4px 20px 4px 0;width:{width * len(heights)}px",
    )


def section(summary: str, *children: object, is_open: bool = False) -> Html:
    """It unfolds when its summary is clicked, with no script."""
    heading = tag("summary", summary, style="display:list-item;cursor:pointer;padding:2px 0")
    body = tag("div", *children, style="padding:0 0 4px 16px;overflow:auto")
    return tag("details", heading, body, style=f"border-top:{RULE}", **({"open": ""} if is_open else {}))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> Html:
    """`align` has "<" or ">" for each column."""

    def style(kind: str, cell: object, side: str) -> str:
        if side == ">":
            return "text-align:right" + ";white-space:nowrap" * (kind == "td")
        # A long name breaks, or it would push the figures out of sight.
        is_long = not isinstance(cell, Html) and len(str(cell)) > 24
        return "text-align:left" + ";overflow-wrap:anywhere;min-width:160px" * is_long

    def row(kind: str, cells: Sequence[object]) -> Html:
        return tag("tr", *(tag(kind, x, style=style(kind, x, side)) for x, side in zip(cells, align, strict=True)))

    body = tag("tbody", *(row("td", cells) for cells in rows))
    return tag("table", tag("thead", row("th", header)), body, style="margin:4px 0;width:auto")
