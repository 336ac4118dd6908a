"""A module imports only from its own layer and those below it."""

import ast
from importlib.util import resolve_name

from children import ROOT

LAYERS = [
    {"_base"},
    {"_reference", "cl"},
    {"_devices"},
    {"_engine", "_options", "_methods"},
    {"_display"},
    {"_array"},
    {"_ops", "_compare"},
    {"_numpy", "lowp", "nn", "_io", "_tune", "plot", "testing"},
    {"_selftest"},
    {"__init__", "__version__"},
    {"__main__"},
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}
MODULES = sorted((ROOT / "qarray").rglob("*.py"))


def imports(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    assert len(MODULES) > len(HEIGHT)
    for path in MODULES:
        own = path.relative_to(ROOT / "qarray").parts[0].removesuffix(".py")
        for name in imports(path):
            top, part = [*name.split("."), ""][:2]
            if top == "qarray" and part != own:
                assert HEIGHT[part] < HEIGHT[own], f"{path} imports {name}"
            assert top != "pyopencl" or own == "cl", f"{path} imports {name}"
