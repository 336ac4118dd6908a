"""Any primitive's expressions and views, in one form that fusion can rewrite."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from .. import expr as e
from ..expr import Expr
from ..primitives import (
    Attention,
    Count,
    Elementwise,
    FloatProduct,
    Gemm,
    Primitive,
    Reduction,
    Scan,
    Select,
    Sort,
    host_note,
)
from ..view import View

_OPAQUE = (Scan, Sort, Count)  # nothing is fused into these, nor into a selection that has a product


def _has_product(primitive: Primitive) -> bool:
    return isinstance(primitive, Select) and primitive.product is not None


class Body(NamedTuple):
    """Expressions, and the views of their variables. A variable with no view is a result of the primitive's own."""

    exprs: tuple[Expr, ...]
    inputs: Mapping[str, View]

    def named(self, prefix: str = "v") -> Body:
        """With variables named by their order, one for each view. So equal work has equal source text."""
        tables, names, inputs = e.tables(self.exprs), [], dict[tuple[View, bool], str]()
        for name in e.names(self.exprs):
            if name in self.inputs:
                name = inputs.setdefault((self.inputs[name], name in tables), f"{prefix}{len(inputs)}")
            names.append(name)
        return Body(e.renamed(self.exprs, tuple(names)), {name: view for (view, _), name in inputs.items()})

    def with_value(self, name: str, value: Body) -> Body:
        """With the only expression of `value`, whose names are others, in the place of that variable."""
        inputs = {**self.inputs, **value.inputs}
        del inputs[name]
        return Body(_spliced(self.exprs, e.variable(name, self.inputs[name].dtype), value.exprs[0]), inputs)


@functools.lru_cache(maxsize=4096)
def _spliced(exprs: tuple[Expr, ...], variable: Expr, value: Expr) -> tuple[Expr, ...]:
    return e.substituted(exprs, {variable: value})


def body_of(primitive: Primitive) -> Body:
    """What is evaluated element by element: an elementwise kernel, or a primitive's terms and epilogue."""
    if isinstance(primitive, _OPAQUE) or _has_product(primitive):
        return Body((), {})
    if isinstance(primitive, Select):
        return _used((primitive.keys,), primitive.inputs, "")
    if isinstance(primitive, Reduction):
        folds = (*primitive.earlier, *primitive.folds)
        results = {fold.name: f"r{i}" for i, fold in enumerate(folds)}
        terms = _used(
            tuple(fold.expr for fold in folds),
            primitive.inputs,
            "t",
            results if primitive.earlier else {},
            len(primitive.earlier),
        )
        epilogue = _used(primitive.epilogue.exprs, primitive.epilogue.inputs, "u", results)
        return Body(terms.exprs + epilogue.exprs, {**terms.inputs, **epilogue.inputs})
    kernel = primitive if isinstance(primitive, Elementwise) else primitive.epilogue
    return _used(kernel.exprs, kernel.inputs, "u", {} if kernel is primitive else {"acc": "acc"})


def _used(
    exprs: tuple[Expr, ...],
    inputs: Mapping[str, View],
    prefix: str,
    own: Mapping[str, str] = {},
    most: int | None = None,
) -> Body:
    """The first `most` of the `own` variables get those names, and the others a prefix."""
    own, names = dict(list(own.items())[:most]), e.names(exprs)
    renamed = e.renamed(exprs, tuple(own.get(name, prefix + name) for name in names))
    return Body(renamed, {prefix + name: inputs[name] for name in names if name not in own})


def with_body(primitive: Primitive, body: Body, outputs: tuple[View, ...]) -> Primitive:
    if isinstance(primitive, _OPAQUE) or _has_product(primitive):
        return primitive
    if isinstance(primitive, Select):
        return primitive._replace(keys=body.exprs[0], inputs=dict(body.inputs))
    if isinstance(primitive, Elementwise):
        return Elementwise(body.exprs, outputs, dict(body.inputs), primitive.note)
    if isinstance(primitive, Reduction):
        every = (*primitive.earlier, *primitive.folds)
        folds = tuple(fold._replace(name=f"r{i}", expr=x) for i, (fold, x) in enumerate(zip(every, body.exprs)))
        epilogue, count = Elementwise(body.exprs[len(folds) :], outputs, dict(body.inputs)), len(primitive.earlier)
        return primitive._replace(earlier=folds[:count], folds=folds[count:], inputs=epilogue.inputs, epilogue=epilogue)
    inputs = {name: view.broadcast_to(outputs[0].shape) for name, view in body.inputs.items()}
    return primitive._replace(epilogue=Elementwise(body.exprs, outputs, inputs))


def factors_of(primitive: Primitive) -> list[View]:
    """What it reads beside its body, the left factor first."""
    if isinstance(primitive, Attention):
        terms = (primitive.queries, primitive.keys, primitive.values, primitive.bias)
        return [*(view for term in terms if term for view in term.views), primitive.scale, primitive.length]
    if note := host_note(primitive):
        return list(note.views)
    if isinstance(primitive, Scan):
        return [*primitive.terms.views, *primitive.epilogue.inputs.values()]
    if isinstance(primitive, Select) and primitive.product:
        return [*(view for view in primitive.product[:4] if view), *primitive.inputs.values()]
    if not isinstance(primitive, Gemm):
        return [primitive.codes] if isinstance(primitive, (Sort, Count)) else []
    product = primitive.product
    if isinstance(product, FloatProduct):
        return [product.a, *product.a_inputs.values(), *product.inputs.values()]
    views = [product.a, product.b, product.a_offset, product.b_offset, *(product.border or ())[:2]]
    return [view for view in views if isinstance(view, View)]
