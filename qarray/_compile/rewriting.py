"""Makes a function's code again from its source, with a way to take the place of each expression that computes.

`a * b + f(c)` becomes this, in which each `E` is a constant that is one expression's `Switch`:

    (E.is_due() and E.fused(lambda: (a, b, c)) or (a * b + E.entered(f)(c),))[0] if E.is_awake() else a * b + f(c)

The expressions inside it are treated likewise. So whatever a switch declines is evaluated by the user's own code, in
its own frame and at its own line. The source counts only if it compiles to the very code that the function has.
"""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

_FEATURES = sum(getattr(__future__, name).compiler_flag for name in ("annotations", "barry_as_FLUFL"))
_STEPS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_BOUND_TO_THE_FRAME = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


class Source(NamedTuple):
    """An expression, as the `code` of a function of the local variables in it. It lies inside the `outer` one."""

    code: types.CodeType
    outer: int | None


class Rewritten(NamedTuple):
    code: types.CodeType
    sources: list[Source]

    def with_switches(self, switches: list[Any]) -> types.CodeType:
        """One for each of the sources."""
        marks = {_mark(i): x for i, x in enumerate(switches)}

        def filled(x: Any) -> Any:
            if type(x) is types.CodeType:
                return x.replace(co_consts=tuple(map(filled, x.co_consts)))
            return marks.get(x, x) if type(x) is str else x

        return filled(self.code)


def _mark(number: int) -> str:
    return f"\0qarray's expression {number}"


@functools.lru_cache(maxsize=256)
def rewritten(code: types.CodeType, file: str) -> Rewritten | None:
    """None if it has no such expression, or no source. The code's `file` is given since equal code may have another."""
    if {"locals", "vars"}.intersection(code.co_names):  # which would list the variables in another order
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the source has had its warnings
            return next((_changed(*found, code) for found in _definitions(code, file)), None)
    except (SyntaxError, RecursionError):
        return None


@functools.lru_cache(maxsize=4)
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)


def _definitions(code: types.CodeType, file: str) -> Iterator[tuple[ast.Module, Any]]:
    """A module that compiles to that code, and the function in it."""
    whole = _parsed("".join(linecache.getlines(file)))
    # Python compiles a call differently if it sees the import of its module, which it does not in a notebook.
    imports = [x for x in _in_scope(whole) if isinstance(x, (ast.Import, ast.ImportFrom))]
    imports = [x for x in imports if getattr(x, "module", None) != "__future__"]
    for statement in whole.body:
        if _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            for before in (imports, []):
                module = ast.Module([*before, copy.deepcopy(statement)], [])
                found = [x for x in ast.walk(module) if _is_defined_by(code, x)]
                if len(found) == 1 and _compiled(module, code) == [code]:
                    yield module, found[0]


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.stmt, ast.excepthandler)) and not isinstance(child, _DEFINITIONS):
            yield from (child, *_in_scope(child))


def _first_line(node: Any) -> int:
    return min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))


def _is_defined_by(code: types.CodeType, node: ast.AST) -> bool:
    name = node.name if type(node) is ast.FunctionDef else "<lambda>" if type(node) is ast.Lambda else None
    return name == code.co_name and _first_line(node) == code.co_firstlineno


def _compiled(module: ast.Module, like: types.CodeType) -> list[types.CodeType]:
    """The outermost code in it that has that name and first line."""
    found = [compile(module, like.co_filename, "exec", like.co_flags & _FEATURES, dont_inherit=True)]
    while found and not (same := [x for x in found if _place(x) == _place(like)]):
        found = [x for outer in found for x in outer.co_consts if type(x) is types.CodeType]
    return same


def _place(code: types.CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _changed(module: ast.Module, function: Any, code: types.CodeType) -> Rewritten | None:
    rewriter = _Rewriter(code, _shadowed(function, code))
    body = function.body
    function.body = list(map(rewriter.visit, body)) if type(body) is list else rewriter.visit(body)
    (made,) = _compiled(ast.fix_missing_locations(module), code)
    return Rewritten(made, rewriter.sources) if rewriter.sources and made.co_freevars == code.co_freevars else None


def _shadowed(function: ast.AST, code: types.CodeType) -> set[str]:
    """The variables whose names a comprehension binds too. Some Pythons confuse the two once a lambda reads either."""
    targets = {x for loop in ast.walk(function) if isinstance(loop, ast.comprehension) for x in _names(loop.target)}
    own = {x.id for x in _names(function) if type(x.ctx) is ast.Store and x not in targets}
    own |= {x.arg for x in ast.walk(function) if isinstance(x, ast.arg)}
    return {x.id for x in targets} & {*own, *code.co_freevars}


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: types.CodeType, shadowed: set[str]) -> None:
        self._shadowed = shadowed
        self._code, self._locals = code, {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._outer: int | None = None
        self.sources: list[Source] = []

    def visit(self, node: Any) -> Any:
        if isinstance(node, (*_DEFINITIONS, ast.Lambda)):
            return node
        if isinstance(node, _COMPREHENSIONS):
            around = self._locals
            self._locals = around | {x.id for loop in node.generators for x in _names(loop.target)}
            node, self._locals = self.generic_visit(node), around
            return node
        if not _may_repay(node) or any(x.id in self._shadowed for x in _names(node)):
            return self.generic_visit(node)
        names = sorted({x.id for x in _names(node)} & self._locals)
        outer, number, original = self._outer, len(self.sources), copy.deepcopy(node)
        function = ast.Expression(_filled(f"lambda {', '.join(names)}: _hole_0_", node, original))
        (code,) = (x for x in compile(function, self._code.co_filename, "eval").co_consts if type(x) is types.CodeType)
        self.sources.append(Source(code, outer))
        self._outer = number
        self.generic_visit(node)
        self._outer, mark = outer, repr(_mark(number))
        if type(node) is ast.Call:
            node.func = _filled(f"{mark}.entered(_hole_0_)", node.func, node.func)
        values = "".join(f"{name}, " for name in names)
        either = f"({mark}.is_due() and {mark}.fused(lambda: ({values})) or (_hole_0_,))[0]"
        return _filled(either + f" if {mark}.is_awake() else _hole_1_" * (outer is None), node, node, original)


def _names(node: ast.AST) -> list[ast.Name]:
    return [x for x in ast.walk(node) if isinstance(x, ast.Name)]


def _may_repay(node: ast.AST) -> bool:
    """Whether it has two steps, or calls a function that may, and means the same outside its function."""
    if not isinstance(node, _STEPS):
        return False
    parts = list(ast.walk(node))
    names = [x.id if isinstance(x, ast.Name) else x.attr for x in parts if isinstance(x, (ast.Name, ast.Attribute))]
    if any(isinstance(x, _BOUND_TO_THE_FRAME) for x in parts) or any(name.startswith("__") for name in names):
        return False
    return bool(names) and (type(node) is ast.Call or sum(isinstance(x, _STEPS) for x in parts) > 1)


def _filled(text: str, place: ast.AST, *parts: ast.AST) -> Any:
    """That expression at that place in the source, with the parts for `_hole_0_` and `_hole_1_`."""

    class Filler(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            if type(node) is ast.Name and node.id in holes:
                return holes[node.id]
            return ast.copy_location(self.generic_visit(node), place)

    holes = {f"_hole_{i}_": part for i, part in enumerate(parts)}
    return Filler().visit(ast.parse(text, mode="eval").body)
