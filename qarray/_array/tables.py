"""The two tables of functions that qarray does not do itself."""

from __future__ import annotations

from typing import Any

from .handlers import named

DEQUANTIZED = frozenset(
    named("""
    allclose angle apply_along_axis apply_over_axes argpartition argwhere around array2string array_equal
    array_equiv array_repr array_str astype average bincount choose convolve corrcoef correlate cov cross cumprod
    cumsum cumulative_prod cumulative_sum diagflat diff digitize ediff1d fill_diagonal fix flatnonzero geomspace
    gradient histogram histogram2d histogram_bin_edges histogramdd i0 in1d insert interp intersect1d isclose
    iscomplex isin isneginf isposinf isreal kron lexsort linspace logspace median min_scalar_type minmax
    nan_to_num top_k
    nancumprod nancumsum nanmedian nanpercentile nanprod nanquantile nonzero percentile piecewise place poly polyadd
    polyder polydiv polyfit polyint polymul polysub polyval prod put put_along_axis putmask quantile roots round save
    savetxt savez savez_compressed searchsorted select setdiff1d setxor1d sinc sort_complex trace trapezoid trapz
    trim_zeros union1d unique unique_all unique_counts unique_inverse unique_values unwrap vander

    arange array asanyarray asarray ascontiguousarray asfortranarray empty eye frombuffer fromfile fromfunction
    fromiter fromstring full genfromtxt identity loadtxt ones require tri zeros

    divmod float_power frexp ldexp modf nextafter spacing

    linalg.cholesky linalg.cond linalg.cross linalg.det linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh
    linalg.inv linalg.lstsq linalg.matrix_norm linalg.matrix_power linalg.matrix_rank linalg.multi_dot linalg.pinv
    linalg.qr linalg.slogdet linalg.solve linalg.svd linalg.svdvals linalg.tensorinv linalg.tensorsolve linalg.trace
    """)
)

# np.fft is loaded on first use, so its functions are known by name.
DEQUANTIZED_FFT = "fft fft2 fftn fftshift hfft ifft ifft2 ifftn ifftshift ihfft irfft irfft2 irfftn rfft rfft2 rfftn"

_REASONS = {
    "it needs integers, and a QArray's values are floats; use q.codes for the codes": """
        bitwise_and bitwise_count bitwise_or bitwise_xor gcd invert lcm left_shift right_shift packbits unpackbits
        ix_ ravel_multi_index unravel_index
    """,
    "it needs dates or times": "busday_count busday_offset datetime_as_string is_busday isnat",
}
REFUSED = {function: reason for reason, names in _REASONS.items() for function in named(names)}


def check_allowed(function: Any, name: str) -> None:
    if function in REFUSED:
        raise TypeError(f"{name} does not take a QArray: {REFUSED[function]}")
