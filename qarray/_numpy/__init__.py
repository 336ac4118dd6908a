"""NumPy's dispatch tables. Importing this connects them to QArray."""

from .._array import QArray
from . import functions, ufuncs

QArray._ufunc = staticmethod(ufuncs.dispatch)
QArray._function = staticmethod(functions.dispatch)
