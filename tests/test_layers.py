"""A module imports only from the layers below its own, and no imports run in a circle."""

import ast
import graphlib
from importlib.util import resolve_name

from children import ROOT

LAYERS = {
    "qarray": [
        "_base",
        "_ir",
        "_formats",
        "_reference cl _interop.runtimes",
        "_devices",
        "_engine _options",
        "_tools.display",
        "_array",
        "_ops _tools.compare",
        "lowp nn _interop.files plot _tools.advice",
        "_compile testing",
        "_interop.models",
        "_tools.selftest _tools.tune",
        "_interop.__init__ _tools.__init__",
        "__init__",
        "__main__",
    ],
    "qarray.cl": [
        "__init__ tuning tuned",
        "codegen",
        "drivers",
        "runtime",
        "registry map weights",
        "reduce scan",
        "gemm float_gemm attention",
        "sort",
        "streamed float8",
        "families discovery",
        "backend",
    ],
}
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "qarray").rglob("*.py")}


def imports(module):
    """Also those inside functions, and those only for type checkers."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            for name in (f"{home}.{alias.name}" for alias in node.names):
                yield next(filter(MODULES.get, [name, f"{name}.__init__", home, f"{home}.__init__"]), home)


def part_of(module, package):
    """`_interop` and `_tools` only gather parts, which are layers of their own."""
    names = module.removeprefix(f"{package}.").split(".")
    return ".".join(names[: 2 if names[0] in ("_interop", "_tools") else 1])


def test_imports_go_down():
    for package, layers in LAYERS.items():
        height = {part: number for number, layer in enumerate(layers) for part in layer.split()}
        inside = {name: part_of(name, package) for name in MODULES if name.startswith(package)}
        assert set(inside.values()) == set(height)
        for module, own in inside.items():
            for name in imports(module):
                assert inside.get(name, own) == own or height[inside[name]] < height[own], f"{module} imports {name}"


def test_no_imports_run_in_a_circle():
    graphlib.TopologicalSorter({module: MODULES.keys() & set(imports(module)) for module in MODULES}).prepare()


def test_only_cl_imports_pyopencl():
    assert {module.split(".")[1] for module in MODULES if "pyopencl" in imports(module)} == {"cl"}
