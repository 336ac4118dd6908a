"""Reads HTML as a browser would."""

from html.parser import HTMLParser

HOSTILE = '<img src=x onerror="alert(1)"></td><b>&amp; $\\frac{$'


class Page(HTMLParser):
    """`elements` holds each tag with its attributes, and `rows` the text of the tables' cells."""

    def __init__(self, shown):
        super().__init__()
        self.elements, self.rows, self.text, self.pre, self.open = [], [], "", "", []
        self.feed(shown._repr_html_())
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self.open.append(tag)
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag
        self.text += "\n" * (tag == "div")

    def handle_data(self, data):
        self.text += data
        self.pre += data * (self.open[-1] == "pre")
        if self.open[-1] in ("td", "th"):
            self.rows[-1][-1] += data

    @property
    def tags(self):
        return {tag for tag, _ in self.elements}
