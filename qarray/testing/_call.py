"""A call of one of qarray's operations, kept so that it can be made again with changes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from .. import nn
from .._array import QArray
from .._engine.windows import Window
from .._ops.geometry import image_axes, window_on
from ._kernel import parameters_of


class Call:
    """``function(*args, **options)``, not yet made. Each argument is an attribute, by its parameter's name.

    Calling it gives the result, and any keywords take the place of those arguments. Given as ``expected`` to
    ``assert_codes_equal``, it lets a failure name the mistake that would give the actual codes.

    Parameters
    ----------
    function : callable
        One of qarray's functions, such as ``qa.nn.conv2d``.
    *args, **options
        Its arguments.

    Examples
    --------
    >>> from qarray.testing import Call
    >>> x = qa.QArray(np.int8([4, 8]), 0.5, 2)
    >>> call = Call(qa.multiply, x, x, qtype=qa.QType("int8", 1, -3), activation="relu", rounding="cmsis-nn")
    >>> call().codes.tolist(), call(qtype=qa.QType("int8", 0.25)).codes.tolist()
    ([-2, 6], [4, 36])
    >>> call.parameters.multiplier, call.parameters.shift, call.parameters.input1_offset, call.parameters.clamp
    (1073741824, -1, -2, (-3, 127))
    """

    __module__ = "qarray.testing"

    def __init__(self, function: Callable[..., Any], *args: Any, **options: Any) -> None:
        bound = inspect.signature(function).bind(*args, **options)
        self.function, self._given = function, dict(bound.arguments)
        bound.apply_defaults()
        self._arguments = dict(bound.arguments)

    def __call__(self, **changes: Any) -> Any:
        return self.function(**self._given | changes)

    @functools.cached_property
    def parameters(self) -> SimpleNamespace:
        """The numbers that the runtime named by ``rounding`` hands to its kernel: multipliers, shifts and clamp.

        They have the names and signs of TFLite and CMSIS-NN. So a positive ``shift`` goes left, and ``input_offset``
        is added to the input's codes, which makes it minus the zero point. ``clamp`` is the lowest and highest code
        of the result. A convolution or dense layer has an array with a multiplier and a shift for each output.

        Returns
        -------
        types.SimpleNamespace
            Python numbers, pairs of them, and contiguous arrays. Its repr lists them.
        """
        found = parameters_of(self, self._arguments)
        if (window := self._window()) is not None:
            before = tuple(pad[0] for pad in window.padding)
            found |= {
                "kernel_size": window.size,
                "stride": window.stride,
                "padding": before,
                "dilation": window.dilation,
            }
        return SimpleNamespace(**found)

    def _with(self, **changes: Any) -> Call:
        return Call(self.function, **self._given | changes)

    def _window(self) -> Window | None:
        if self.function not in (nn.conv2d, nn.max_pool2d, nn.avg_pool2d) or not isinstance(self.x, QArray):
            return None
        size = self.w.shape[2:] if self.function is nn.conv2d else self.kernel_size
        steps = size if self.stride is None else self.stride, self.padding, getattr(self, "dilation", 1)
        return window_on(self.x.shape, image_axes(self.x.shape, self.layout), size, *steps, ceil_mode=True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._arguments:
            hint = "; see its `parameters`" * (name.removesuffix("s") in ("multiplier", "shift", "clamp"))
            raise AttributeError(f"this call has no argument {name!r}{hint}")
        return self._arguments[name]

    def __dir__(self) -> list[str]:
        return ["function", "parameters", *self._arguments]

    def __repr__(self) -> str:
        home = "nn" if self.function.__module__.startswith("qarray.nn") else "qa"
        given = "".join(f", {name}={value!r}" for name, value in self._given.items())
        return f"Call({home}.{self.function.__name__}{given})"
