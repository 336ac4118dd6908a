"""The public names and their signatures, as released. They may grow, and change only as CHANGELOG.md says.

`python tests/test_signatures.py` writes today's over the fixture, for a release.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest

FIXTURE = Path(__file__).parent / "fixtures/signatures.json"
MODULES = ("qarray", "qarray.nn", "qarray.lowp", "qarray.plot", "qarray.testing")
# Released parameters, and what has taken their place.
BREAKS = {
    "qarray.QType": {"elastic KEYWORD_ONLY False": "elastic KEYWORD_ONLY None"},
    "qarray.load": {"quantized KEYWORD_ONLY False": None},
}


def described(thing):
    """Each parameter's name, kind and default; None for what is not called."""
    if not callable(thing) or (isinstance(thing, type) and issubclass(thing, Warning)):
        return None
    parameters = inspect.signature(thing).parameters.values()
    return [f"{p.name} {p.kind.name} {'' if p.default is p.empty else repr(p.default)}".strip() for p in parameters]


def surface():
    import qarray as qa

    with qa.trace() as ran:
        q = qa.quantize([1, 2])
    things = {f"{m}.{name}": getattr(importlib.import_module(m), name) for m in MODULES for name in public(m)}
    # Objects that users get, though their classes have no public name.
    instances = [q, q.qtype, qa.Calibrator(), ran, ran.events[0], q.device, q.flags, qa.compare(q, q), qa.topk(q, 1)]
    for instance in instances:
        inherited = {*dir(str), *dir(tuple)} if isinstance(instance, (str, tuple)) else ()
        for name in (name for name in dir(instance) if name[0] != "_" and name not in inherited):
            things[f"{type(instance).__name__}.{name}"] = getattr(type(instance), name, None)
    return {name: described(thing) for name, thing in things.items()}


def public(module):
    return importlib.import_module(module).__all__


def still_takes(now, released):
    """Whether every call that fitted the released parameters fits these."""
    if now is None or released is None:
        return now == released
    by_position = [[p for p in parameters if "POSITIONAL" in p] for parameters in (released, now)]
    added = [p for p in now if p not in released]
    kept = set(released) <= set(now) and by_position[1][: len(by_position[0])] == by_position[0]
    return kept and all(len(p.split()) > 2 or "VAR_" in p for p in added)


def test_the_released_interface_is_whole():
    now = surface()
    for name, released in json.loads(FIXTURE.read_text()).items():
        for old, new in BREAKS.get(name, {}).items():
            assert old in released and old not in now[name]
            released = [new if p == old else p for p in released if p != old or new]
        assert name in now and still_takes(now[name], released), name


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: 0, True),
        (lambda a, c=2, b=1, *, d=3: 0, False),
        (lambda a, b=2, *, d=3: 0, False),
        (lambda a, b=1, *, d=3, e: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_a_break_is_noticed(now, fits):
    assert still_takes(described(now), described(lambda a, b=1, *, d=3: 0)) == fits


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in surface().items())
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
