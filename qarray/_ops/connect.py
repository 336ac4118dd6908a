"""Importing this registers the handlers of NumPy's functions, and connects QArray to them."""

from .._array import QArray, dask, functions, recurring, writes
from . import composites, filling, gathers, joins, products, reductions, statistics, ufuncs, views  # noqa: F401

QArray._assign = staticmethod(writes.assign)
QArray._ufunc = staticmethod(ufuncs.dispatch)
QArray._function = staticmethod(functions.dispatch)
QArray._learn = staticmethod(recurring.learn)
QArray._token = staticmethod(dask.token)
dask.register()
