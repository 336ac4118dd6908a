"""No second copy of a matrix of weights outlives a product."""

import numpy as np
import pytest
from conftest import PRODUCTS, only_on
from guards import Guards
from truth import assert_equal, random_qarray, steps

import qarray as qa
from qarray import _devices

PACKING = [(device, name) for device, name in PRODUCTS if name in ("amx", "vnni", "avx2", "neon")]


@pytest.fixture(params=PACKING, ids="-".join)
def packing(request):
    yield from only_on(*request.param, request)


@pytest.mark.parametrize("transposed", [False, True], ids=["across", "down"])
@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint4"), ("int8", "int4")])
def test_a_cpu_packs_as_it_goes(packing, monkeypatch, left, right, transposed):
    """Odd starts and pitches, ragged edges, several slabs and stretches, and batches of weights."""
    guards, rng = Guards(packing, monkeypatch), np.random.default_rng(0)
    for *batch, m, k, n in [(3, 1, 1), (3, 2101, 37), (11, 67, 4501), (211, 1063, 555), (2, 3, 25, 31, 15)]:
        w = random_qarray(rng, right, (*batch, n + 1, k) if transposed else (*batch, k, n + 1))
        x, w = random_qarray(rng, left, (*batch, m, k)), (w.mT if transposed else w)[..., 1:]
        with qa.trace() as ran:
            found = x @ w
        assert not {"pack_right", "unpack"} & {event.op for event in ran.events}
        assert_equal(found.codes, steps(x).astype(float) @ steps(w))
    assert guards.are_whole()


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize("transposed", [False, True], ids=["across", "down"])
def test_little_is_kept_beside_the_weights(opencl, rows, transposed):
    if not {"avx2", "neon", "mma"} & _devices.named(opencl).features:
        pytest.skip("the portable kernel keeps its packing")
    rng = np.random.default_rng(0)
    w = random_qarray(rng, "int8", (501, 501))
    random_qarray(rng, "uint8", (rows, 501)) @ (w.T if transposed else w)
    assert sum(size for _, size in w._tensor.codes.buffer.derived.values()) < w.nbytes / 50
