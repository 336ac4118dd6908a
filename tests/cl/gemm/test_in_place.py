"""Weights are read as they lie. A packed copy is kept only of those that come again, within a budget."""

import gc

import numpy as np
import pytest
from conftest import PRODUCTS, only_on
from guards import Guards
from truth import assert_equal, random_qarray, steps

import qarray as qa
from qarray import _devices
from qarray._ir import packings

PACKING = [(device, name) for device, name in PRODUCTS if name in ("amx", "vnni", "avx2", "neon")]


@pytest.fixture(params=PACKING, ids="-".join)
def packing(request):
    yield from only_on(*request.param, request)


@pytest.mark.parametrize("transposed", [False, True], ids=["across", "down"])
@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint4"), ("int8", "int4"), ("uint8", "int2")])
def test_a_cpu_packs_as_it_goes(packing, monkeypatch, left, right, transposed):
    """Odd starts and pitches, ragged edges, several slabs and stretches, and batches of weights."""
    guards, rng = Guards(packing, monkeypatch), np.random.default_rng(0)
    for *batch, m, k, n in [(3, 1, 1), (3, 2101, 37), (11, 67, 4501), (211, 1063, 555), (2, 3, 25, 31, 15)]:
        skip, grain = (4, 4) if right == "int2" else (1, 1)  # its lines must start on whole bytes
        shape = (n + skip, k + -k % grain) if transposed else (k, n + skip + -n % grain)
        w = random_qarray(rng, right, (*batch, *shape))
        x, w = random_qarray(rng, left, (*batch, m, k)), (w.mT if transposed else w)[..., :k, skip : skip + n]
        for is_packed in (False, True):
            monkeypatch.setattr(packings, "USES", 1 if is_packed else 99)
            with qa.trace() as ran:
                found = x @ w
            assert {"pack_right", "unpack"} & {event.op for event in ran.events} == (
                {"pack_right"} if is_packed else set()
            )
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


@pytest.fixture(params=sorted({device for device, _ in PACKING}))
def cpu(request):
    gc.collect()
    yield from only_on(request.param, None, request)


def test_packings_keep_to_their_budget(cpu, monkeypatch):
    """Five layers take turns where three fit. None is packed twice, and a deleted one's room goes to the next."""
    rng, before = np.random.default_rng(0), packings.kept_bytes()
    x, layers = random_qarray(rng, "uint8", (5, 512)), [random_qarray(rng, "int8", (512, 512)) for _ in range(5)]
    monkeypatch.setattr(packings, "BUDGET", before + 3.5 * 512**2)

    def packed_in(rounds):
        with qa.trace() as ran:
            found = [[x @ w for w in layers] for _ in range(rounds)][-1]
        for result, w in zip(found, layers):
            assert_equal(result.codes, steps(x) @ steps(w))
        assert packings.kept_bytes() <= packings.BUDGET
        return sum(event.op == "pack_right" for event in ran.events)

    assert (packed_in(3), packed_in(9)) == (0, 3)
    del layers[0]
    assert packed_in(9) == 1
    layers.clear()
    assert packings.kept_bytes() == before


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("qtype", [qa.QType("int8"), qa.QType("uint4", axis=1, block_size=32)], ids=str)
def test_a_packing_never_outlives_a_write(cpu, qtype, compiles):
    rng, product = np.random.default_rng(0), qa.compile(np.matmul) if compiles else np.matmul
    x, w = qa.quantize(rng.normal(size=(6, 256))), qa.quantize(rng.normal(size=(80, 256)), qtype)
    changes = [lambda: w.__setitem__((3, 5), 0.7), lambda: w.__imul__(3), lambda: w.__setitem__(9, 50), lambda: None]
    for change in changes:
        for _ in range(6):
            found = product(x, w.T)
            expected = np.asarray(x, float) @ np.asarray(w, float).T
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * abs(expected).max())
        change()
