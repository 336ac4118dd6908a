"""The elementary functions over all of float32, beside NumPy's in float64."""

import numpy as np
import pytest
from truth import F32

import qarray as qa

NAMES = "exp exp2 expm1 log log2 log10 log1p power cbrt sin cos tan sinh cosh tanh arctan arctan2 arctanh".split()  # noqa: SIM905
SPECIAL = F32(
    [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 0.5, -0.5, 2, -2, 3, -3, 1e-45, -1e-40, 3.4e38, 88.7, -103, 2**24 + 2]
)
# In units of the last place. A GPU has its driver's functions, which OpenCL allows this much.
MOST = {"cpu": 4, "gpu": 16}


@pytest.mark.parametrize("name", NAMES)
@np.errstate(all="ignore")
def test_function(opencl, name):
    rng, function = np.random.default_rng(0), getattr(np, name)
    anything = rng.integers(0, 2**32, 20_000, np.uint32).view(F32)
    drawn = [
        anything,
        rng.normal(size=20_000),
        rng.uniform(-110, 110, 20_000),
        np.arange(5000) * np.pi / 2,
        np.arange(-9, 9),
    ]
    x = np.concatenate(drawn).astype(F32)
    given = [np.r_[SPECIAL.repeat(len(SPECIAL)), x], np.r_[np.tile(SPECIAL, len(SPECIAL)), rng.permutation(x)]]
    found = np.array(function(*[qa.quantize(x, "float32") for x in given[: function.nin]]))
    exact = function(*[x.astype(float) for x in given[: function.nin]])
    is_same = (found == exact.astype(F32)) | (np.isnan(found) & np.isnan(exact))
    assert (abs(found - exact) / np.spacing(abs(exact.astype(F32))) <= MOST[opencl[:3]])[~is_same].all()
    assert (np.signbit(found) == np.signbit(exact))[exact == exact].all()
