"""Sphinx's settings, for `python3 run.py docs`."""

project = html_title = "qarray"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright = "furo", False
default_role = "py:obj"
myst_heading_anchors = 3
autodoc_default_options = {"members": True}
autodoc_typehints, autodoc_preserve_defaults = "none", True
