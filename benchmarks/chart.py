"""Turns the files saved by `run.py --json` into a bar chart, and prints their tables as Markdown."""

from __future__ import annotations

import argparse
import json
import math
import sys
from html import escape
from pathlib import Path
from typing import Any

from rows import Row

Report = dict[str, Any]

WIDTH, LINE, PEER_AT, LEFT, RIGHT = 900, 17, 295, 480, 830
# The axis is logarithmic and centred on 1x, so that half the speed is as long a bar as twice the speed.
TICKS, REACH = (0.125, 0.25, 0.5, 1, 2, 4, 8), 3
# The chart brings its own background, since the page's theme may not be the system's.
STYLE = (
    "svg{font:12px system-ui,sans-serif;fill:#1f2328}.page{fill:#fff}.dim{fill:#59636e}.head{font-weight:600}"
    ".mid{text-anchor:middle}.end{text-anchor:end}.met{fill:#2b7bd6}.missed{fill:#e06c00}.free{fill:#8c959f}"
    ".grid{stroke:#8c959f55}.one{stroke:#8c959f}.mark{stroke:#1f2328;stroke-width:2}"
    "@media(prefers-color-scheme:dark){svg{fill:#e6edf3}.page{fill:#0d1117}.dim{fill:#9198a1}.mark{stroke:#e6edf3}}"
)
KINDS = {True: ("met", "target met"), False: ("missed", "target missed"), None: ("free", "no target")}


def title(report: Report) -> str:
    parts = [report["hardware"], report["variant"] and f"variant {report['variant']}"]
    parts += [report.get("seed") is not None and f"the sweep of seed {report['seed']}"]
    parts += [report["quick"] and "a quick run, whose figures mean nothing"]
    parts += [report["failed"] and f"incomplete: {', '.join(report['failed'])} failed"]
    return "; ".join(filter(None, parts))


def groups(report: Report) -> list[list[Row]]:
    return [[Row(**fields) for fields in rows] for rows in report["groups"].values()]


def place(ratio: float) -> int:
    return round((LEFT + RIGHT) / 2 + max(-1, min(1, math.log2(ratio) / REACH)) * (RIGHT - LEFT) / 2)


def text(x: int, y: int, words: str, kind: str = "") -> str:
    return f'<text x="{x}" y="{y}"' + (f' class="{kind}"' if kind else "") + f">{escape(words)}</text>"


def upright(x: int, y: int, height: int, kind: str) -> str:
    return f'<path d="M{x} {y}v{height}" class="{kind}"/>'


def box(x: int, y: int, width: int, kind: str) -> str:
    return f'<rect x="{x}" y="{y - 10}" width="{width}" height="11" class="{kind}"/>'


def bar(row: Row, y: int, named: bool) -> str:
    start, end = sorted((place(1), place(row.value)))
    parts = [text(16, y, row.work) if named else "", text(PEER_AT, y, row.peer, "dim")]
    parts.append(box(start, y, max(end - start, 2), KINDS[row.met][0]))
    if row.target is not None:
        parts.append(upright(place(row.target), y - 12, 15, "mark"))
    return "".join([*parts, text(WIDTH - 16, y, row.cells()[0], "end head" if row.met is False else "end")])


def svg(reports: list[Report]) -> str:
    heading, y = "qarray's speed over each peer's: right of 1x, qarray is the faster", 26
    parts = [text(16, y, heading, "head"), upright(820, y - 12, 15, "mark"), text(828, y, "target")]
    for x, (kind, meaning) in zip((500, 600, 720), KINDS.values()):
        parts += [box(x, y, 11, kind), text(x + 16, y, meaning)]
    for report in reports:
        parts.append(text(16, y + 34, title(report), "head"))
        y = top = y + 56
        bars = []
        for group in groups(report):
            shown = [row for row in group if row.charted and row.unit == "x"]
            for i, row in enumerate(shown):
                y += LINE
                bars.append(bar(row, y, i == 0 or row.work != shown[i - 1].work))
            y += 7 * bool(shown)
        for tick in TICKS:
            parts.append(text(place(tick), top - 2, f"{tick:g}x" if tick >= 1 else f"1/{1 / tick:g}", "mid dim"))
            parts.append(upright(place(tick), top + 2, y - top - 2, "one" if tick == 1 else "grid"))
        parts += bars
    size = f'width="{WIDTH}" height="{y + 12}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y + 12}" role="img">'
    page = f'<title>{escape(heading)}</title><style>{STYLE}</style><rect {size} rx="6" class="page"/>'
    return "\n".join([opening, page, *parts, "</svg>\n"])


def markdown(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    lines = [f"{title(report)}. With {versions}.", "", "| Work | Peer | Result | Target | Notes |", "|---" * 5 + "|"]
    for group in groups(report):
        for i, row in enumerate(group):
            result, target, _ = row.cells()
            work = "" if i and row.work == group[i - 1].work else row.work
            verdict = {True: ": met", False: ": **missed**", None: ""}[row.met]
            target = target.replace(">=", "≥").replace("<=", "≤") + verdict
            lines.append(f"| {work} | {row.peer} | {result} | {target} | {row.note} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="where to write the chart")
    args = parser.parse_args()
    reports = []
    for path in args.reports:
        try:
            reports.append(json.loads(path.read_text(encoding="utf-8")))
            groups(reports[-1])
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot read {path} as a file of run.py --json: {error!r}")
    if args.svg:
        args.svg.write_text(svg(reports), encoding="utf-8")
    sys.stdout.reconfigure(encoding="utf-8")
    print("\n\n".join(map(markdown, reports)))


if __name__ == "__main__":
    main()
