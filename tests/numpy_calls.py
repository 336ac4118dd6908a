"""Calls of every NumPy function that takes float arrays.

Each line is `names: arguments`. `a` and `b` are (4, 6), `s` is (4, 4) and positive definite, `c` is (2, 3, 4), and
`v` and `w` are (6,); they are QArrays in one run and their values in the other.
"""

import warnings
from functools import reduce

import numpy as np
import truth

import qarray as qa

TABLE = """
all any amax amin max min nanmax nanmin ptp sum nansum mean nanmean std nanstd var nanvar count_nonzero
argmax argmin nanargmax nanargmin
linalg.norm linalg.vector_norm: a | a, axis=0 | c, axis=-1, keepdims=True | c, keepdims=True
sum max var linalg.vector_norm: c, axis=(0, 2)
var: a, 1, ddof=1
minmax: a | a, 0
top_k: a, 2
linalg.norm: a, 1, 1 | a, np.inf, 0 | a, "fro"
prod nanprod cumsum cumprod nancumsum nancumprod cumulative_sum cumulative_prod median nanmedian average diff
gradient unwrap trapezoid trapz sort flip stack unstack: a, axis=1
argsort: a, stable=True | a, 0, stable=True | a, None, stable=True
sort: a | a, 0, "stable" | a, None
partition: v, range(6)
argpartition: v, range(6)
angle argwhere around round fix array2string array_str array_repr atleast_1d atleast_2d atleast_3d copy corrcoef cov
diag diagflat diagonal ediff1d flatnonzero flip fliplr flipud histogram histogram_bin_edges i0 imag real iscomplex
iscomplexobj isneginf isposinf isreal isrealobj lexsort matrix_transpose min_scalar_type nan_to_num ndim nonzero
ones_like zeros_like ravel real_if_close result_type common_type rot90 shape sinc size sort_complex trace transpose
tril triu tril_indices_from triu_indices_from unique unique_all unique_counts unique_inverse where
linalg.diagonal linalg.matrix_norm linalg.matrix_rank linalg.matrix_transpose linalg.pinv linalg.qr linalg.svd
linalg.svdvals linalg.trace fft.fft fft.fft2 fft.fftn fft.fftshift fft.hfft fft.ifft fft.ifft2 fft.ifftn fft.ifftshift
fft.ihfft fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2 fft.rfftn: a
unique_values poly polyder polyint roots trim_zeros vander atleast_2d diag tril: v
diag diagonal tril triu rot90: a, 1
diag: v, -2
diag_indices_from linalg.cholesky linalg.cond linalg.det linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh
linalg.inv linalg.slogdet: s
linalg.matrix_power: s, 2
linalg.tensorinv: s, 1
linalg.solve linalg.tensorsolve: s, s[0]
linalg.lstsq: s, a
linalg.multi_dot: [s, a, v]
allclose isclose array_equal array_equiv append intersect1d setdiff1d setxor1d union1d isin in1d kron inner vdot
tensordot linalg.tensordot linalg.vecdot vecdot broadcast_arrays: a, b
append: a, b, 0
convolve correlate polyadd polymul polysub polyval histogram2d meshgrid outer linalg.outer dot: v, w
dot linalg.matmul matmul: s, a | a, v | c, s
dot: a, 2
matvec: a, v
vecmat: v, a.T
tensordot: c, c, ([0, 2], [0, 2]) | c, a, 1 | v, w, 0
einsum: "ij,kj->ki", a, b | "ij,ij->i", a, b | "...k,kj", c, s | "abk,abl->alk", c, c | "ij,j", a, np.arange(6.0)
einsum_path: "ij,kj", a, b
cross linalg.cross: a[:, :3], b[:, :3]
concatenate stack vstack hstack dstack column_stack block: [a, b] | [a, a] | [v, w]
concatenate: [a, b, a[:0]], None | [a, a[:, :2]], -1
block: [[a, b], [b, a]]
split array_split vsplit hsplit: a, 2
array_split: a, [1, 5, 2], 1
dsplit: c, 2
squeeze: a[None, :1]
expand_dims: a, (0, 2)
reshape broadcast_to resize: a, (1, 4, 6)
resize tile: a, (3, 5)
swapaxes moveaxis rollaxis: c, 2, 0
transpose: c, (1, 2, 0)
lib.stride_tricks.sliding_window_view: a, (2, 3)
take repeat roll delete: a, 2 | a, [0, 3, 1, 1], 0
take: a, [[9, -7]], 1, mode="wrap"
take_along_axis: a, np.array([[0, 5, 5]] * 4), 1
compress: [True, False, True], a, 1
extract: a > 0, b
insert: a, 1, b[0], 0
pad: a, 1 | a, ((0, 2), (1, 0)), constant_values=(7.5, -2) | a, 2, "reflect" | a, (0, 7), "wrap" | a, 1, "edge"
clip: a, -0.5, 1 | a, 0, None | a, b, 2
where: a > 0, a, b | a, a, 0 | np.eye(4, 6), 1.5, a | a, 1, 2
select: [a > 0], [b]
choose: np.eye(4, 6, dtype=int), [a, b]
piecewise: a, [a > 0], [1, 2]
apply_along_axis: np.sum, 0, a
apply_over_axes: np.sum, a, [0]
astype: a, np.float64
can_cast: a, np.float64
full_like: a, 99.5
bincount: [0, 1, 1, 0, 2, 2], v
digitize searchsorted: np.sort(v), np.sort(w)
interp: v, np.arange(6), w
polydiv: v, s[0]
polyfit: np.arange(6), v, 1
linspace logspace: v, w, 3
geomspace: s[:1, 0], s[1:2, 1], 3
histogramdd: a[:, :2]
percentile nanpercentile quantile nanquantile: a, 0.3
may_share_memory shares_memory: a, a[1:] | a, b | a[0], a[1]
copyto: a, b | a, b[0], where=np.eye(4, 6, dtype=bool)
fill_diagonal: a, 0.25
place putmask: a, a > 0, 0.25
put: a, [1, 7], 0.25 | ind=[1], a=a, v=0.25
copyto: a, b[None], where=np.eye(4, 6, dtype=bool)
ravel: a.T, "K" | np.broadcast_to(v, (2, 6)), "K" | a, "f"
repeat take: a[0, 0, ...], 0, axis=0
put_along_axis: a, np.zeros((4, 1), int), 0.25, 1
array asanyarray asarray ascontiguousarray asfortranarray require: a, like=a
ones zeros eye identity tri arange: 3, like=a
full: 3, 2.5, like=a
fromfunction: np.add, (2, 2), like=a
fromiter: v, float, like=a
frombuffer: bytes(8), like=a
fromstring: "1 2", sep=" ", like=a
loadtxt genfromtxt: ["1 2"], like=a
ldexp: a, 2
"""

# These write files or return unset memory, and have tests of their own.
ELSEWHERE = "empty empty_like fromfile save savetxt savez savez_compressed"
LAYOUTS = {
    "tensor": {"qtype": "uint8"},
    "rows": {"qtype": "int8", "axis": 0},
    "last axis": {"qtype": "uint16", "axis": -1},
    "blocks": {"qtype": "uint4", "axis": -1, "block_size": 4},
}


def calls():
    """(name, arguments) pairs. A line without a colon is more names for the next."""
    names = []
    for line in TABLE.strip().splitlines():
        more, colon, rest = line.partition(":")
        names += more.split()
        if colon:
            yield from ((name, arguments.strip()) for name in names for arguments in rest.split("|"))
            names = []


def find(name):
    return reduce(
        lambda module, part: vars(module).get(part), name.split(".")[1:], getattr(np, name.split(".")[0], None)
    )


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CALLS = [(name, arguments) for name, arguments in calls() if find(name)]


def operands(layout):
    rng = np.random.default_rng(0)
    shapes = {"a": (4, 6), "b": (4, 6), "c": (2, 3, 4), "v": (6,), "w": (6,)}
    arrays = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    arrays["s"] = arrays["a"] @ arrays["a"].T + 9 * np.eye(4)
    arrays["a"][1, 2] = 0
    return truth.untraced(lambda: {name: qa.quantize(x, **LAYOUTS[layout]) for name, x in arrays.items()})
