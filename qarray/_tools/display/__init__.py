"""Looking at a tensor from the host, and its HTML. Nothing here launches a kernel or moves an array."""

from ..._formats.qtype import QType


def _qtype_html(qtype: QType) -> str:
    from .parameters import qtype_table

    return qtype_table(qtype)


# QType lies in a lower layer, which knows nothing of HTML.
QType._repr_html_ = _qtype_html  # type: ignore[attr-defined]
