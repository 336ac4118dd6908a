"""Every public name has a docstring that lists its parameters, and an example that runs."""

import doctest
import importlib
import inspect
import re

import numpy as np
import pytest
from test_signatures import MODULES

import qarray as qa

NAMES = {
    f"{module}.{name}": thing
    for module in MODULES
    for name in importlib.import_module(module).__all__
    if callable(thing := getattr(importlib.import_module(module), name))
} | {f"QArray.{name}": getattr(qa.QArray, name) for name in ("copy", "dequantize", "requantize", "to_device")}


@pytest.mark.parametrize("name", NAMES)
def test_its_parameters_are_described(name):
    thing = NAMES[name]
    is_warning = isinstance(thing, type) and issubclass(thing, Warning)
    parameters = [] if is_warning else inspect.signature(thing).parameters.values()
    section = re.search(r"^Parameters\n-+\n(.*?)(^\w+\n---|\Z)", inspect.getdoc(thing), re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^\S[^:\n]*", section[1] if section else "", re.MULTILINE)
    described = set(re.findall(r"\w+", " ".join(headings)))
    named = {p.name for p in parameters if p.kind is not p.VAR_KEYWORD} - {"self"}
    assert named <= described
    assert described <= named or any(p.kind is p.VAR_KEYWORD for p in parameters)


@pytest.mark.parametrize("name", NAMES)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(inspect.getdoc(NAMES[name]), {"np": np, "qa": qa}, name, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(examples)
    assert result.attempted and not result.failed


def test_tab_completion_offers_only_what_works():
    q = qa.quantize([[1, 2]])
    for thing in (qa, qa.nn, qa.lowp, q, q.qtype):
        assert [name for name in dir(thing) if name[0] != "_" and not hasattr(thing, name)] == []
