"""Large arrays in a stand-in for a GPU's memory, which counts what is read from it."""

import math

import numpy as np

from qarray._array import wrap
from qarray._engine.grid import Grid, parameter_shape
from qarray._engine.tensor import Tensor
from qarray._formats.table import FORMATS
from qarray._ir.buffer import Buffer
from qarray._ir.elements import bytes_for
from qarray._ir.view import View, dense_strides


class Remote:
    """Every byte is 0x3F: the code 63, the nibbles 15 and 3, or the scale 0.74706."""

    shares_host = False

    def __init__(self):
        self.downloads, self.buffers = [], []

    def download(self, handle, start, stop):
        self.downloads.append(stop - start)
        assert stop - start <= 1 << 23, "a large download"
        return np.full(stop - start, 0x3F, np.uint8)

    def finish(self):
        pass

    def view(self, shape, dtype):
        self.buffers.append(Buffer(bytes_for(math.prod(shape), dtype), None, self, object()))
        return View(self.buffers[-1], dtype, shape, dense_strides(shape))

    def array(self, shape, storage, blocks=()):
        kind, layout = FORMATS[storage], parameter_shape(blocks, shape)
        grid = Grid(kind, self.view(layout, np.dtype(np.float32)), None, blocks)
        return wrap(Tensor(self.view(shape, kind.dtype), grid))

    def holds_everything(self):
        return all(b.memory is self and (b.host is None or b.nbytes < 1 << 20) for b in self.buffers)
