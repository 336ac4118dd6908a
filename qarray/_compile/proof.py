"""Proves that a function's Python may be skipped: that it has no effect but on arrays, and reads nothing unseen.

Everything that its code can name must be one of these, or else the function is `Unproved`:

- a function of NumPy, qarray, `math` or the like that is known to have no effect;
- a function, class or module of Python code, for which the same is proved;
- data, which is taken apart at each call as an argument is. The trace runs on copies of the functions and of their
  data, so nothing of the user's is changed. Methods and modules cannot be copied, and so may name only fixed values.
"""

from __future__ import annotations

import abc
import builtins
import collections
import dataclasses
import dis
import enum
import functools
import itertools
import re
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from . import reach
from .reach import Unproved
from .signature import Call, is_array

_MISSING = object()
_IMMUTABLE_TYPE = 1 << 8
_LIBRARIES = {"numpy", "qarray", "ml_dtypes", "math", "cmath", "operator", "_operator", "itertools", "_functools"}
_BUILTINS = """abs all any bool complex dict divmod enumerate filter float frozenset int isinstance iter len list map
    max min next pow range reversed round set slice sorted str sum super tuple zip"""
_KNOWN = {id(x) for x in (*map(vars(builtins).get, _BUILTINS.split()), functools.partial, NotImplemented, typing.Any)}
_KNOWN |= {id(x) for x in (np.mgrid, np.ogrid, np.r_, np.c_, np.s_, np.index_exp)}
# The parts of those libraries that have state, or that reach outside the process. A name counts by its start.
_IMPURE_MODULES = re.compile(
    r"numpy\.(random|testing|ctypeslib|lib\._?format|lib\._?npyio)"
    r"|qarray\.(_interop(?!\.models\.program$)|_tools|_devices|plot|testing)"
)
_IMPURE = re.compile(
    "save|load|from(file|buffer|regex)|genfromtxt|memmap|datetime|errstate|[gs]et(err|_|buf)|printoptions|show_|info"
    "|attrgetter|methodcaller"
)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, type(np.sum))
_OPERATORS = {*dir(np.ndarray)} - {*dir(object)}
_IMPURE_METHODS = {"tofile", "dump", "gi_frame"}
_STORES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"}
_PLAIN = (object, dict, list, tuple, collections.deque, collections.OrderedDict, types.SimpleNamespace, abc.ABC)
_NEVER_CALLED = {"__repr__", "__str__", "__getstate__", "__setstate__", "__init_subclass__", "__annotate_func__"}
_MAKERS = {"__new__", "__init__", "__post_init__"}


class Variable(NamedTuple):
    """Of a function: a global, the cell of that number, or an attribute such as `__defaults__`."""

    function: Any
    name: str
    cell: int | None = None

    @property
    def getter(self) -> Callable[[], Any]:
        if self.cell is not None:
            return functools.partial(_contents, self.function.__closure__[self.cell])
        if self.name in ("__defaults__", "__kwdefaults__"):
            return functools.partial(getattr, self.function, self.name)
        return functools.partial(self.function.__globals__.get, self.name, _MISSING)

    def set_in(self, copy: Any, value: Any) -> None:
        if self.cell is not None:
            copy.__closure__[self.cell].cell_contents = value
        elif self.name in ("__defaults__", "__kwdefaults__"):
            setattr(copy, self.name, value)
        else:
            copy.__globals__[self.name] = value


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Proof:
    """It `holds` while the functions, classes and modules that it found stay where they are.

    `names` and `stored` are as in `reach.Names`. Its caller sets `kinds`, as `Call` has them.
    """

    def __init__(self, data: Any, names: reach.Names) -> None:
        self.names, self.stored, self._updated = set(names.every), set(names.stored), set[str]()
        self.kinds, count = list[Any](), -1
        while count < (
            count := len(self.names) + len(self.stored) + len(self._updated)
        ):  # new names may lead to more code
            self._seen: dict[Any, Any] = {}
            self._guards: list[tuple[Callable[[], Any], Any]] = []
            self._variables: list[Variable] = []
            self._functions: list[Any] = []
            self._data(data)
        self._getters = [variable.getter for variable in self._variables]
        self._shared = {id(x) for x in self._functions if (id(x), "fixed") in self._seen}  # so that `is` holds
        del self._seen

    def holds(self) -> bool:
        return all([get() is value for get, value in self._guards])

    def captured(self) -> list[Any]:
        return [get() for get in self._getters]

    def copied(self, call: Call, change: Any, for_global: Callable[[Any], Any]) -> tuple[Any, list[Any], list[Any]]:
        """The call's arguments, data and objects; see `reach.Copier`. `for_global` changes other globals."""
        copies = {function: _copy_of(function, for_global) for function in self._functions}

        def leaf(x: Any, numbers: frozenset[type]) -> Any:
            if type(x) is not types.FunctionType:
                return change(x, numbers)
            return x if id(x) in self._shared else copies.get(x, x)

        copier = reach.Copier(call.names, leaf)
        arguments, data = copier(call.arguments, reach.IN_ARGUMENTS), copier(call.data, reach.CAPTURED)
        for variable, value in zip(self._variables, data[1:], strict=True):
            variable.set_in(copies[variable.function], value)
        return arguments, data, [copier.made[id(x)] for x in call.objects]

    def _is_new(self, x: Any, role: str) -> bool:
        is_new, self._seen[id(x), role] = (id(x), role) not in self._seen, x
        return is_new

    def _named(self, attributes: Iterable[str]) -> list[str]:
        """Those that the code names, of a function, class or module. Only a copied object's may be updated."""
        found = sorted(self.names.intersection(attributes))
        for name in self._updated.intersection(found):
            raise Unproved(f"an assignment to {name!r}")
        return found

    def _guarded(self, get: Callable[[], Any]) -> Any:
        self._guards.append((get, value := get()))
        return value

    def _data(self, x: Any) -> None:
        if is_array(x) or reach.is_fixed(x) or not self._is_new(x, "data"):
            return
        if (found := reach.parts(x, self.names)) is not None:
            if not isinstance(x, (reach.Wrapper, types.MethodType, functools.partial)):
                self._class(type(x), is_called=False)
            for part in found.values():
                self._data(part)
        elif type(x) is types.FunctionType and not _is_known(x):
            self._functions.append(x)
            for variable in self._variables_of(x):
                value = variable.getter()
                if value is _MISSING or isinstance(value, (type, types.ModuleType)) or _is_known(value):
                    self._fixed(self._guarded(variable.getter))
                else:
                    self._variables.append(variable)
                    self._data(value)
        else:
            self._fixed(x)

    def _fixed(self, x: Any) -> None:
        if x is _MISSING or reach.is_fixed(x) or not self._is_new(x, "fixed"):
            return
        if isinstance(x, reach.Wrapper) or (type(x) is types.FunctionType and _is_known(x)):
            self._fixed(vars(x).get("__wrapped__", _MISSING))  # as of `fuse`
        elif type(x) is types.FunctionType:
            for variable in self._variables_of(x):
                value = self._guarded(variable.getter)
                if variable.name == "__class__":  # for `super()`
                    self._class(value, is_called=False)
                for name in value if variable.name == "__kwdefaults__" and value else ():
                    self._fixed(self._guarded(functools.partial(value.get, name)))
                self._fixed(None if variable.name in ("__class__", "__kwdefaults__") else value)
        elif isinstance(x, types.ModuleType):
            self._module(x)
        elif isinstance(x, type) and not _is_known(x):
            self._class(x, is_called=True)
        elif isinstance(x, enum.Enum):
            self._class(type(x), is_called=False)
            self._fixed(x.value)
            self._attributes(x)
        elif type(x) in (tuple, property, staticmethod, classmethod):
            for part in x if type(x) is tuple else [x.fget, x.fset] if type(x) is property else [x.__func__]:
                self._fixed(part)
        elif not _is_known(x):
            name = getattr(x, "__name__", None)
            raise Unproved(name if isinstance(name, str) else f"an object of type {type(x).__name__}")

    def _attributes(self, x: Any) -> None:
        for name in self._named(vars(x)):
            self._fixed(self._guarded(functools.partial(vars(x).get, name)))

    def _variables_of(self, function: Any) -> Iterator[Variable]:
        code = self._guarded(functools.partial(getattr, function, "__code__"))
        names, stored, updated, globals_, fault = _scanned(code)
        if fault:
            raise Unproved(fault)
        self.names |= names | stored
        self.stored |= stored
        self._updated |= updated
        self._attributes(function)
        for name in globals_:
            if name not in function.__globals__:
                self._fixed(self._guarded(functools.partial(function.__builtins__.get, name, _MISSING)))
            yield Variable(function, name)
        yield from (Variable(function, name, i) for i, name in enumerate(code.co_freevars))
        yield from (Variable(function, name) for name in ("__defaults__", "__kwdefaults__") if getattr(function, name))

    def _module(self, module: types.ModuleType) -> None:
        if "__getattr__" in vars(module) and module.__name__.partition(".")[0] not in _LIBRARIES:
            raise Unproved(f"the module {module.__name__}")
        for name in self._named(dir(module)):
            self._fixed(getattr(module, name))
            self._guarded(functools.partial(vars(module).get, name))

    def _class(self, kind: type, is_called: bool) -> None:
        if not self._is_new(kind, "called" if is_called else "class") or issubclass(kind, BaseException):
            return
        bases = [x for x in kind.__mro__ if x not in _PLAIN and x.__module__ not in ("enum", "typing")]
        if any(_is_builtin(x) and x.__name__ in vars(builtins) for x in bases) and not issubclass(kind, enum.Enum):
            raise Unproved(kind.__name__)
        members = {name: x for base in bases[::-1] for name, x in vars(base).items()}
        special = {name for name, x in members.items() if name[:2] == "__" and (callable(x) or type(x) is staticmethod)}
        if "__del__" in special or type(kind) not in (type, abc.ABCMeta, enum.EnumMeta):
            raise Unproved(f"a {kind.__name__}, which has a finalizer or a metaclass")
        used = {*self._named(members)} | special - _NEVER_CALLED - (set() if is_called else _MAKERS)
        for base, name in ((base, name) for base in bases if not _is_builtin(base) for name in sorted(used)):
            member = self._guarded(functools.partial(vars(base).get, name, _MISSING))
            if type(member) is types.FunctionType and issubclass(kind, enum.Enum) and _scanned(member.__code__).stored:
                raise Unproved(f"an assignment to a member of {kind.__name__}")  # which is not copied
            if not _is_generated(base, name, member):
                self._fixed(member)
            if type(member) is classmethod:
                self._class(kind, is_called=True)
        for field in dataclasses.fields(kind) if is_called and dataclasses.is_dataclass(kind) else ():
            self._fixed(None if field.default_factory is dataclasses.MISSING else field.default_factory)


def _is_builtin(kind: type) -> bool:
    """A class from `exec` may have that module too, but can be changed."""
    return kind.__module__ == "builtins" and bool(kind.__flags__ & _IMMUTABLE_TYPE)


def _is_generated(kind: type, name: str, member: Any) -> bool:
    """Whether Python wrote it, for slots, an enum, a dataclass or a named tuple."""
    function = getattr(member, "__func__", member)
    if type(function) is not types.FunctionType:
        return type(member).__name__ in ("member_descriptor", "_tuplegetter")
    is_special = name[:2] == "__" and dataclasses.is_dataclass(kind) and function.__code__.co_filename == "<string>"
    home = str(function.__globals__.get("__name__"))
    return is_special or home in ("collections", "dataclasses", "enum") or home.startswith("namedtuple_")


def _is_known(x: Any) -> bool:
    """Whether it is a library's function or type that has no effect but on its arguments."""
    if id(x) in _KNOWN or (isinstance(x, type) and issubclass(x, Exception) and _is_builtin(x)):
        return True
    name = getattr(x, "__name__", None) if callable(x) else None
    if not isinstance(name, str) or not isinstance(getattr(x, "__self__", None), (types.ModuleType, type(None))):
        return False
    if type(x) is np.ufunc:
        return vars(np).get(name) is x
    home = str(x.__globals__.get("__name__") if type(x) is types.FunctionType else getattr(x, "__module__", None))
    is_library = home.partition(".")[0] in _LIBRARIES and isinstance(x, _CODE)  # a wrapper may borrow their names
    return is_library and not _IMPURE_MODULES.match(home) and not _IMPURE.match(name)


class _Code(NamedTuple):
    """The attributes that it reads, assigns to, and updates as in `x.a += 1`; and the globals that it reads."""

    attributes: frozenset[str]
    stored: frozenset[str]
    updated: frozenset[str]
    globals: tuple[str, ...]
    fault: str


@functools.lru_cache(maxsize=1024)
def _scanned(code: types.CodeType) -> _Code:
    names, stored, updated, globals_, faults = set[str](), set[str](), set[str](), dict[str, None](), []
    for inner in _within(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for before, step in itertools.pairwise([steps[0], *steps]):
            loaded = before.argval[-1] if type(before.argval) is tuple and before.argval else before.argval
            is_own = (
                before.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
                and loaded == "self"
                and "self" in code.co_varnames[:1]
            )
            is_outer = step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
            if step.opname == "STORE_ATTR" and before.opname in ("SWAP", "ROT_TWO"):
                updated.add(step.argval)
            elif step.opname == "STORE_ATTR" and is_own:
                stored.add(step.argval)
            elif is_outer or step.opname in _STORES:
                faults.append(f"an assignment to {step.argval!r}")
            elif step.opname in ("IMPORT_NAME", "LOAD_BUILD_CLASS", "LOAD_NAME"):
                faults.append("an import or a class statement")
            elif step.opname == "LOAD_GLOBAL":
                globals_[step.argval] = None
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                names.add(step.argval)
        fields = re.findall(r"\{[^{}]*\.[^{}]*\}", " ".join(x for x in inner.co_consts if type(x) is str))
        names.update(re.findall(r"\.([^\W\d]\w*)", " ".join(fields)))  # which `str.format` reads
        counts = collections.Counter(step.opname for step in steps)
        if counts["SETUP_FINALLY"] or counts["PUSH_EXC_INFO"] > counts["WITH_EXCEPT_START"] or counts["MATCH_CLASS"]:
            faults.append("a try or match statement")
    special = {name for name in names if name[:2] == name[-2:] == "__"} - _OPERATORS
    faults += [
        f".{name}"
        for name in sorted(
            special | names & _IMPURE_METHODS | updated - names | {x for x in stored if x[:2] == x[-2:] == "__"}
        )
    ]
    return _Code(
        frozenset(names),
        frozenset(stored | updated),
        frozenset(updated),
        tuple(globals_),
        f"{faults[0]} in {code.co_name}" if faults else "",
    )


def _within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _within(inner)


def _copy_of(function: Any, change: Callable[[Any], Any]) -> Any:
    """With globals and cells of its own."""
    contents = map(_contents, function.__closure__ or ())
    cells = tuple(types.CellType() if x is _MISSING else types.CellType(x) for x in contents)
    scope = {name: change(x) for name, x in function.__globals__.copy().items()}
    made = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
    vars(made).update(vars(function))
    return made
