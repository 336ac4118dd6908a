"""The two kinds of generated function that most kernels call: one that reads an operand, and the epilogue."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._base.checks import Shape
from ..._ir.expr import Expr, names
from ..._ir.primitives import Elementwise
from ..._ir.view import View
from ..tuning import Tuning
from . import geometry
from .geometry import Bound, Form, Slots
from .writer import Function


class Use(NamedTuple):
    """A generated function, and the arguments that a launch passes on to it."""

    function: Function
    arguments: list[Any]


def reader(
    name: str,
    exprs: tuple[Expr, ...],
    inputs: Mapping[str, View],
    shape: Shape,
    form: Form,
    swapped: bool = False,
    given: tuple[Expr, ...] = (),
) -> Use:
    """Its lanes run along the last axis of `shape`, or if `swapped` along the one before."""
    views = [inputs[variable] for variable in _read_by(exprs, given)]
    bound = _reader(name, exprs, geometry.slots(views), shape, form, swapped, given)
    return Use(bound.function, bound.arguments(views))


def epilogue(
    tuning: Tuning, epilogue: Elementwise, lanes: int, given: tuple[Expr, ...], order: Shape = (), wide: bool = False
) -> Use:
    """It goes over the result's axes in `order`. The kernel has the `given` variables at hand."""
    variables = _read_by(epilogue.exprs, given)
    views = [epilogue.inputs[name] for name in variables]
    bound = _epilogue(
        tuning, epilogue.exprs, variables, geometry.slots(views, epilogue.outputs), lanes, given, order, wide
    )
    return Use(bound.function, bound.arguments([*views, *epilogue.outputs]))


def _read_by(exprs: tuple[Expr, ...], given: tuple[Expr, ...]) -> tuple[str, ...]:
    return tuple(name for name in names(exprs) if all(name != x.name for x in given))


@functools.lru_cache(maxsize=1024)
def _reader(
    name: str,
    exprs: tuple[Expr, ...],
    operands: Slots,
    shape: Shape,
    form: Form,
    swapped: bool,
    given: tuple[Expr, ...],
) -> Bound:
    rows = geometry.axes_of(shape, operands)
    column = rows.pop(-2 if swapped else -1)
    return geometry.bind(
        name, exprs, _read_by(exprs, given), operands, geometry.merged(rows), column, form=form, given=given
    )


@functools.lru_cache(maxsize=4096)
def _epilogue(
    tuning: Tuning,
    exprs: tuple[Expr, ...],
    variables: tuple[str, ...],
    operands: Slots,
    lanes: int,
    given: tuple[Expr, ...],
    order: Shape,
    wide: bool,
) -> Bound:
    shape = operands[-1].shape
    axes, form = geometry.axes_of(shape, operands), geometry.form_for(tuning, lanes, shape, operands)
    *rows, column = [axes[i] for i in order] or axes
    form = form._replace(wide=wide or form.wide)
    return geometry.bind("epilogue", exprs, variables, operands, geometry.merged(rows), column, form=form, given=given)
