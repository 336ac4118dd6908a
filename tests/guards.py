"""Finds writes past the end of a device's buffers."""

import numpy as np

from qarray import _devices
from qarray._engine import planning

GUARD, MARK = 4096, 0xA5


class Guards:
    """Fills every new buffer with a mark, and checks that the mark still follows its end."""

    def __init__(self, device, monkeypatch):
        import pyopencl as cl

        self.backend, self.leases = _devices.named(device), []
        take = self.backend._pool.take

        def guarded(nbytes):
            lease = take(nbytes + GUARD)
            cl.enqueue_fill_buffer(self.backend._queue, lease.memory, np.uint8(MARK), 0, nbytes + GUARD).wait()
            self.leases.append((lease, nbytes))
            lease._nbytes = nbytes
            return lease

        monkeypatch.setattr(self.backend._pool, "take", guarded)
        planning.forget()

    def are_whole(self):
        import pyopencl as cl

        planning.forget()
        assert self.leases
        found = np.zeros((len(self.leases), GUARD), np.uint8)
        for row, (lease, nbytes) in zip(found, self.leases):
            cl.enqueue_copy(self.backend._queue, row, lease.memory, src_offset=nbytes)
        return (found == MARK).all()
