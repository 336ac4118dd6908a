"""HTML for notebooks. Every string is escaped unless `tag` made it.

Styles are inline and text takes the page's colours, so the output suits any theme, and survives the sanitizer that
Jupyter applies to a notebook that is not yet trusted.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

ACCENT = "#3d8fd6"  # stands out from white and from black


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


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> Html:
    """`align` has "<" or ">" for each column."""

    def row(kind: str, cells: Sequence[object]) -> Html:
        styles = ("text-align:left" if side == "<" else "text-align:right;white-space:nowrap" for side in align)
        return tag("tr", *(tag(kind, cell, style=style) for cell, style in zip(cells, styles, strict=True)))

    body = tag("tbody", *(row("td", cells) for cells in rows))
    return tag("table", tag("thead", row("th", header)), body, style="margin:4px 0;width:auto")
