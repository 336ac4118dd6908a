"""The lines of NumPy that the survey times, and the operands that they take.

A row of `CALLS` is `functions: arguments | other arguments`. Of the operands, these are quantized:

    a, b   matrices            c      three axes           v, w   vectors of as many elements
    p      a positive matrix   u      a matrix in (-1, 1)  t      a matrix to write to
    x, y   vectors as long as a row of `a`, and as a column
    s      a positive definite matrix of at most 400 rows      k      5 numbers
    up     `v`, sorted

These are ndarrays: `mask` has the shape of `a`, `rows` picks a quarter of its rows, `picks` a quarter of `v`, `keep`
marks half its rows, `columns` has four indices for each row, and `f` is a float vector as long as a row.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

CALLS = """
add subtract multiply maximum minimum less greater: a, b | a, 0.25 | a, x
fmax fmin less_equal greater_equal equal not_equal copysign heaviside hypot arctan2 logaddexp logaddexp2
logical_and logical_or logical_xor nextafter: a, b
divide floor_divide remainder fmod divmod: a, p
divide: a, 3.0
power: p, b | a, 2 | a, 3 | p, 1.5
float_power: p, 2
negative positive conjugate absolute fabs square sign floor ceil trunc rint deg2rad radians rad2deg degrees isnan isinf
isfinite signbit logical_not exp exp2 expm1 cbrt sin cos sinh cosh tanh arctan arcsinh frexp modf spacing: a
sqrt reciprocal log log2 log10 log1p: p
tan arcsin arccos arctanh: u
arccosh: p + 1
ldexp: a, 2
clip: a, -0.5, 1
where: mask, a, b | a > 0, a, 0
round around: a, 1
sum mean std max argmax: a | a, 0 | a, 1
all any amax amin min ptp var count_nonzero argmin nansum nanmean nanstd nanvar nanmax nanmin nanargmax nanargmin
linalg.norm linalg.vector_norm trace linalg.trace linalg.matrix_norm: a
linalg.norm prod nanprod cumprod nancumprod cumulative_prod: u, axis=1
matmul: a, x | y, a | a, f | v, w | a[:16], b.T | s, s
dot inner vdot vecdot linalg.vecdot: v, w
linalg.matmul matvec: a, x
vecmat: y, a
outer linalg.outer: y, x
tensordot linalg.tensordot: a, b
einsum: "ij,ij->i", a, b | "ij,j->i", a, x | "ij->ji", a
concatenate stack vstack hstack dstack column_stack block: [a, b]
append: v, w
pad: a, 1 | a, 1, "edge"
take delete: a, rows, 0
take: v, picks
take_along_axis: a, columns, 1
compress: keep, a, 0
extract: mask, a
repeat roll: a, 2, 0
tile: a, 2
resize: v, 2 * len(v)
tril triu diag diagonal linalg.diagonal copy ravel transpose matrix_transpose linalg.matrix_transpose flip fliplr flipud
rot90 real imag real_if_close atleast_1d atleast_2d atleast_3d empty_like zeros_like ones_like shape ndim size
iscomplexobj isrealobj result_type common_type: a
ravel: a.T
reshape: a, -1
squeeze: a[None]
expand_dims: a, 0
swapaxes moveaxis rollaxis: c, 2, 0
broadcast_to: x, a.shape
broadcast_arrays: a, x
meshgrid: x, y
split array_split vsplit hsplit: a, [1, 3]
dsplit: c, [1]
unstack: a[:4]
lib.stride_tricks.sliding_window_view: v, 3
full_like: a, 0.5
can_cast: a, np.float64
may_share_memory shares_memory: a, b
einsum_path: "ij,j", a, x
diag_indices_from tril_indices_from triu_indices_from: s
sort argsort: v | a
partition argpartition: v, len(v) // 2
median: a | a, 0 | a, 1
nanmedian histogram histogram_bin_edges unique unique_values unique_counts unique_inverse unique_all: a
percentile nanpercentile: a, 90
quantile nanquantile: a, [0.25, 0.75]
cumsum: v | a, 0 | a, 1
nancumsum cumulative_sum ediff1d trapezoid unwrap trim_zeros sort_complex: v
diff: v | a, axis=0
gradient: v | a
average: a | a, 1, p
cov corrcoef: a[:16]
allclose isclose array_equal array_equiv: a, b
convolve correlate: v, k | v, k, "same"
nonzero flatnonzero argwhere nan_to_num fix sinc i0 angle isneginf isposinf iscomplex isreal min_scalar_type
array asarray asanyarray ascontiguousarray asfortranarray require array2string array_repr array_str: a
astype: a, np.float64
searchsorted: up, x
digitize: v, np.sort(k)
interp: x, up, v
isin intersect1d setdiff1d setxor1d union1d: v, x
lexsort: (v, w)
histogram2d: v, w
histogramdd: v.reshape(-1, 2)
bincount: picks % 16, v[: len(picks)]
select: [mask], [a]
choose: mask, [a, b]
piecewise: a, [mask], [1, 2]
insert: a, 1, x, 0
diagflat: x
kron: a[::2], k[:2]
cross linalg.cross: v[: len(v) // 3 * 3].reshape(-1, 3), k[:3]
apply_along_axis: np.sum, 1, a
apply_over_axes: np.sum, a, [0]
polyval polymul polyadd polysub: k, v
polyder polyint: v
poly roots: k
polydiv: k, k[:2]
polyfit: v, w, 1
vander: v[::4], 4
linspace logspace: x, x, len(y)
geomspace: p[0], p[1], len(y)
fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftn fft.ifftn
fft.rfftn fft.irfftn fft.fftshift fft.ifftshift: a
linalg.cholesky linalg.cond linalg.det linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.inv linalg.pinv
linalg.qr linalg.slogdet linalg.svd linalg.svdvals linalg.matrix_rank: s
linalg.solve linalg.tensorsolve linalg.lstsq: s, s[0]
linalg.tensorinv: s, 1
linalg.matrix_power: s, 2
linalg.multi_dot: [y, a, x]
"""

METHODS = """
a + b; a - b; a * b; a / p; a * 2.5; a + 1; -a; abs(a); a**2; a > 0; a == b; a @ x; a * 2 + b * b; a - a.mean(0)
a.all(); a.any(); a.argmax(); a.argmin(1); a.max(); a.min(0); a.mean(); a.sum(); a.sum(1); a.std(); a.var(0); u.prod(1)
a.cumsum(1); u.cumprod(1); v.argsort(); v.argpartition(5); a.clip(0, 1); a.round(1); a.conj(); a.conjugate(); a.trace()
a.T; a.mT; a.real; a.imag; a.transpose(); a.swapaxes(0, 1); a.reshape(-1); a.ravel(); a.flatten(); a[None].squeeze()
a.diagonal(); a.copy(); a.astype(np.float64); a.dot(x); a.nonzero(); a.repeat(2, 0); a.take(rows, 0)
a.compress(keep, 0); up.searchsorted(0.5); a.item(3); a.tobytes(); x.tolist(); len(a)
v[3]; a[2, 3]; v[1:]; a[1]; a[:, 1]; a[1:-1, 1:-1]; a[::2]; a[rows]; v[picks]; a[mask]; a[a > 0]; a[keep]
"""

# Each changes `t`, and keeps its values in range however often it runs.
WRITES = """
t[2, 3] = 0.5; t[1] = x; t[:, 1] = y; t[...] = b; t[1:] = b[:-1]; t[:] = 0.5 * (a + b); t[rows] = 0.5; t[rows] = b[rows]
t[mask] = 0; t[a > 0] = 0; t[mask] = b[mask]; t *= -1; t.fill(0.5); t.sort(); t.partition(2)
np.add(a, b, out=t); np.copyto(t, b); np.fill_diagonal(t, 0.5); np.put(t, picks, 0.5); t.put(picks, 0.5)
np.putmask(t, mask, 0.5); np.place(t, mask, 0.5); np.put_along_axis(t, columns, 0.5, 1); np.maximum.at(t, rows, 0.5)
"""


def _calls() -> list[str]:
    found, names = [], []
    for line in CALLS.strip().splitlines():
        more, colon, rest = line.partition(": ")
        names += more.split()
        if colon:
            found += [f"np.{name}({arguments})" for name in names if _exists(name) for arguments in rest.split(" | ")]
            names = []
    return found


def _exists(name: str) -> bool:
    return functools.reduce(lambda module, part: getattr(module, part, None), name.split("."), np) is not None


def _listed(text: str) -> list[str]:
    return [item for line in text.strip().splitlines() for item in line.split("; ")]


EXPRESSIONS = _calls() + _listed(METHODS)
STATEMENTS = [*_listed(WRITES), "t += b; t -= b", "t[1:] += b[1:]; t[1:] -= b[1:]"]


def operands(rng: np.random.Generator, size: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of about that many elements, in drawn shapes: the floats that are to be quantized, and the ndarrays."""
    m = max(round(math.sqrt(size) * 2 ** rng.uniform(-1, 1)), 5)
    n = max(round(size * rng.uniform(0.85, 1.15) / m / 2), 3) * 2
    side = min(m, n, 400)
    shapes = {
        "a": (m, n),
        "b": (m, n),
        "t": (m, n),
        "c": (m, n // 2, 2),
        "v": m * n,
        "w": m * n,
        "x": n,
        "y": m,
        "k": 5,
    }
    floats = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    floats |= {"p": rng.uniform(0.5, 3, (m, n)), "u": rng.uniform(-0.9, 0.9, (m, n)), "up": np.sort(floats["v"])}
    square = rng.uniform(-1, 1, (side, side))
    floats["s"] = (square + square.T) / side + np.eye(side)
    floats["k"][0] = 1
    plain = {"mask": rng.random((m, n)) < 0.5, "keep": rng.random(m) < 0.5, "f": rng.standard_normal(n, np.float32)}
    plain |= {"rows": rng.permutation(m)[: m // 4], "picks": rng.permutation(m * n)[: m * n // 4]}
    return floats, plain | {"columns": rng.integers(n, size=(m, 4))}
