"""The locally connected layer and its parts: im2col, then one product for each output position."""

from __future__ import annotations

import math

from .._ir.view import View
from . import product, results, rules, shaping
from .epilogue import Epilogue
from .job import Job, plain, values
from .tensor import Tensor
from .windows import Window, patches

_NHWC = (0, 2, 3, 1)


def im2col(job: Job, x: Tensor, window: Window, ones: bool = False) -> Tensor:
    """(N, C, H, W) to (N, P, K), or with `ones` to (N, P, K + 1). Quantized images are padded with their offset."""
    images = results.with_zero(job, x).transposed(_NHWC).unblocked([0])
    codes = images.codes
    fill = images.grid.offset or View.of(0, codes.dtype)
    windows = patches(job, codes, window, fill).transposed((0, 1, 2, 5, 3, 4))
    count, positions, depth = windows.shape[0], math.prod(windows.shape[1:3]), math.prod(windows.shape[3:])
    out = job.allocate((count, positions, depth + ones), codes.dtype)
    job.store(plain(windows), out.sliced(2, 0, depth).reshape(windows.shape))
    if ones:
        job.store(plain(View.of(1, codes.dtype)), out.sliced(2, depth, depth + 1))
    grid = images.grid
    return Tensor(out, grid.changed(lambda view: view.reshape((view.size, 1, 1)), (int(grid.scale.size != 1), 0, 0)))


def layer(job: Job, x: Tensor, w: Tensor, window: Window, how: Epilogue) -> Tensor:
    """`w` is (P, O, C, kh, kw), the bias (P, O), and the result (N, O, rows, columns)."""
    is_loose = any(x.varying) or x.format.is_shifted
    if is_loose or max(w.varying, default=0) > 1:
        # Scales along a summed axis cannot follow the codes into rows, and padding may have no code. So those sums
        # are taken in floating point.
        how = how.after(x, w)
        how = how._replace(target=how.target or rules.floating([]))
        x = Tensor.plain(job.dense(values(x))) if is_loose else x
        w = Tensor.plain(job.dense(values(w))) if max(w.varying, default=0) > 1 else w
    sides = window.positions(x.shape[2:])
    columns = shaping.reshape(im2col(job.part("im2col"), x, window), (x.shape[0], *sides, math.prod(w.shape[2:])), job)
    weights = shaping.reshape(w, (*sides, w.shape[1], columns.shape[-1]), job)
    # Positions are the batch and images the rows: (rows, columns, N, K) @ (rows, columns, K, O).
    a, b = columns.transposed((1, 2, 0, 3)), weights.transposed((0, 1, 3, 2))
    if how.bias is not None:
        how = how._replace(bias=shaping.reshape(how.bias, (*sides, 1, w.shape[1]), job))
    swap = (2, 3, 0, 1)
    if how.target is not None:
        how = how._replace(target=how.target.transposed(swap))
    return product.matmul(job, a, b, (*sides, x.shape[0], w.shape[1]), how).transposed(swap)
