"""Which backend does a piece of work."""

from __future__ import annotations

import functools
import gc
import os
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ._base import notices, settings
from ._base.checks import Array
from ._ir.buffer import Buffer, moving
from ._ir.primitives import Backend, Device
from ._ir.view import View
from ._reference import HOST, NUMPY
from .cl import discovery
from .cl.drivers import cures

if TYPE_CHECKING:
    from .cl.backend import OpenCL

# Under "auto", work on this many elements is done on the host: a launch would cost more, and a first one far more.
TINY = 1 << 14

_FORKED = (
    "OpenCL cannot be used in a process forked after its parent used it. "
    'Start workers with multiprocessing.get_context("spawn").'
)

_backends: dict[str, OpenCL] = {}
_starting = threading.Lock()
_for_child: list[tuple[Buffer, Array]] = []
_inherited: list[Any] = []  # handles that a forked child must not release
_forked = False
_warned = False


def devices() -> list[Device]:
    """Lists every usable device, best first.

    Returns
    -------
    list of str
        Names such as ``"gpu"`` and ``"cpu"``, which also have ``kind``, ``name`` and ``driver``. The last is always
        ``"numpy"``.

    Examples
    --------
    >>> print(qa.devices()[-1])
    numpy
    """
    found = () if _forked else discovery.survey().usable
    return [*(hardware.device for hardware in found), NUMPY.device]


def synchronize() -> None:
    """Waits until every device has done the work given to it. Reading values waits too, so only timing needs this.

    Examples
    --------
    >>> q = qa.quantize(np.ones(100))
    >>> total = q + q
    >>> qa.synchronize()
    """
    for backend in list(_backends.values()):
        backend.synchronize()


def named(name: str) -> Backend:
    if name == "numpy":
        return NUMPY
    if name == "auto":
        return _best()
    if _forked:
        raise RuntimeError(f"device {name!r} is not available. {_FORKED}")
    return _backends.get(name) or _start(checked_name(name))


def checked_name(name: Any) -> str:
    kind, colon, number = name.partition(":") if isinstance(name, str) else ("", "", "")
    if name not in ("auto", "numpy") and not (kind in ("cpu", "gpu") and (number.isdecimal() or not colon)):
        raise ValueError(f"device must be 'auto', 'gpu', 'cpu', 'numpy' or an entry of devices(); got {name!r}")
    return str(name).removesuffix(":0")


def choose(size: int, operands: Iterable[View] = (), float64: str = "") -> Backend:
    """The backend for work on `size` elements of `operands`. If it needs `float64`, that tells the user why."""
    name = settings.get("device")
    if name != "auto":
        backend = named(name)
        if float64 and not backend.has_float64:
            raise TypeError(f"{backend.device.name} has no float64; {float64}")
        return backend
    home = None
    for view in operands:
        home = home_of(home, view.buffer.home)
    if home is NUMPY:
        return NUMPY
    if _forked:
        home = None
    if size <= TINY and (home is None or home.shares_host) and settings.get("variant") is None:
        return HOST
    backend = home or _best()
    return HOST if float64 and not backend.has_float64 else backend


def is_tiny(size: int, operands: Iterable[View]) -> bool:
    return size <= TINY and choose(size, operands) is HOST


def leaves_to_numpy(view: View) -> bool:
    """Whether the host may work on those elements where they lie, if it does that as fast as a kernel would."""
    if (name := settings.get("device")) != "auto":
        return name == "numpy"
    if (home := view.buffer.home) is not None:
        return home is NUMPY or home.shares_host
    return view.size <= TINY or _best().device.kind != "gpu"


def for_program(homes: Iterable[Any]) -> Backend:
    """The one backend for a compiled function on arrays of those homes, however small they are."""
    if (name := settings.get("device")) != "auto":
        return named(name)
    home = functools.reduce(home_of, sorted(filter(None, homes), key=lambda home: home.device, reverse=True), None)
    return home if home is NUMPY or (home and not _forked) else _best()


def is_forked() -> bool:
    return _forked


def best_cpu() -> Backend | None:
    return next((named(device) for device in devices() if device.kind == "cpu"), None)


def home_of(first: Any, second: Any) -> Any:
    """Where work on arrays of those two homes belongs."""
    return second if first is None or (first is NUMPY and second is not None) else first


def device_of(view: View) -> Device:
    return (view.buffer.home or HOST).device


def _best() -> Backend:
    global _warned
    first = devices()[0]
    if not _warned:
        _warned = True
        if first == "numpy":
            notices.warn(f"qarray is computing with NumPy, which is slower. {_FORKED if _forked else _why_none()}")
        elif first.kind == "cpu" and (lost := discovery.survey().lost_gpus):
            notices.warn(f"qarray is computing on the CPU. {_listed(lost)}`python -m qarray info` tries again.")
    return HOST if first == "numpy" else named(first)


def get_a_driver() -> str:
    return f"Install your GPU's OpenCL driver, or for the CPU {cures.another_driver()}."


def _listed(reasons: Iterable[str]) -> str:
    return "".join(f"Passed over: {reason}. " for reason in reasons)


def _why_none() -> str:
    reasons = _listed(discovery.survey().passed_over)
    advice = "" if cures.another_driver() in reasons else f"{get_a_driver()} "
    return f"{reasons}{advice}`python -m qarray info` shows what was found."


def _start(name: str) -> Backend:
    with _starting:
        if name not in _backends:
            hardware = next((found for found in discovery.survey().usable if found.device == name), None)
            if hardware is None:
                raise RuntimeError(f"device {name!r} is not available; there is {', '.join(devices())}. {_why_none()}")
            from .cl.backend import OpenCL

            _backends[name] = OpenCL(hardware, HOST)
        return _backends[name]


def _before_fork() -> None:
    """The child cannot use a driver. So all work is finished, and it gets copies of the arrays on a GPU."""
    _starting.acquire()
    moving.acquire()
    for backend in _backends.values():
        backend.lock.acquire()
    for backend in _backends.values():
        backend.before_fork()
    if not _forked and not all(backend.shares_host for backend in _backends.values()):
        # Looking for them now spares every allocation the cost of a register.
        for found in gc.get_objects():
            if type(found) is Buffer and found.memory:
                host = found.memory.download(found.handle, 0, found.nbytes) if found.host is None else found.host
                _for_child.append((found, host))


def _release() -> None:
    _for_child.clear()
    for backend in _backends.values():
        backend.after_fork()
    moving.release()
    _starting.release()


def _in_child() -> None:
    global _forked, _warned
    _warned = _warned and (_forked or not _backends)  # the parent had a device, so the child's loss is news
    _forked = _forked or discovery.has_surveyed()
    for backend in _backends.values():
        backend.abandon()
    for buffer, host in _for_child:
        buffer.host = host
        _inherited.append(buffer.handle)
    _release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_release, after_in_child=_in_child)
