"""NumPy's dispatch. Importing this connects it to QArray.

Every function and ufunc is in exactly one table: it runs on the device, rearranges codes, computes on dequantized
values, or is refused. A handler in the first two returns NotImplemented for arguments that it has no quantized form
for; NumPy then does the work on the values, or raises its own error.
"""

from .._array import QArray
from . import dask, functions, ufuncs

QArray._ufunc = staticmethod(ufuncs.dispatch)
QArray._function = staticmethod(functions.dispatch)
QArray._token = staticmethod(dask.token)
dask.register()
