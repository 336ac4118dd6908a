"""QArray as a chunk type of `dask.array`, without ever importing Dask for those who do not use it."""

from __future__ import annotations

import sys
from typing import Any

from . import QArray

_registered = False


def register() -> bool:
    """Registers the type once Dask is loaded, and says whether this call did."""
    global _registered
    register_chunk_type = getattr(sys.modules.get("dask.array"), "register_chunk_type", None)
    if _registered or register_chunk_type is None:
        return False
    register_chunk_type(QArray)
    percentile = sys.modules["dask.array.dispatch"].percentile_lookup
    percentile.register(QArray, lambda q, *args, **kwargs: percentile(q.dequantize(), *args, **kwargs))
    _registered = True
    return True


def token(q: QArray) -> tuple[Any, ...]:
    import hashlib

    register()
    qtype = q.qtype
    digests = [
        hashlib.sha256(array.tobytes()).hexdigest() for array in (q.codes, qtype.scale, qtype.offset, qtype.intercept)
    ]
    return (
        "qarray.QArray",
        q.shape,
        qtype.storage,
        qtype.axis,
        qtype.block_size,
        qtype.include_zero,
        qtype.missing,
        q.elastic,
        qtype._storage.table,
        qtype.scale_dtype,
        qtype.signed_scale,
        *digests,
    )
