"""The limits of devices and kernels are asked, and a result that cannot fit is refused before any work."""

import numpy as np
import pytest
import truth
from children import script
from conftest import OPENCL
from truth import F32, assert_equal, random_qarray, steps, values

import qarray as qa
from qarray import _devices, nn
from qarray._engine import planning
from qarray.cl import tuning

N = 4_000_000
VAST = {
    "subtract": lambda q, square: q[:, None] - q,
    "fuse": lambda q, square: qa.fuse(lambda x, y: np.exp(x * y))(q[:, None], q),
    "with an ndarray": lambda q, square: q[:, None] + np.ones(N, F32),
    "compare": lambda q, square: q[:, None] < q,
    "where": lambda q, square: np.where(np.ones(N, bool), q[:, None], 3),
    "quantize": lambda q, square: qa.quantize(np.broadcast_to(F32(1), (N, N))),
    "quantize by blocks": lambda q, square: qa.quantize(square, axis=1, block_size=32),
    "quantize by mse": lambda q, square: qa.quantize(np.broadcast_to(F32(1), (N, N)), method="mse"),
    "requantize": lambda q, square: square.requantize("int16"),
    "matmul": lambda q, square: q[:, None] @ q[None],
    "matmul of floats": lambda q, square: np.ones((N, 1), F32) @ q[None],
    "concatenate": lambda q, square: np.concatenate([square, qa.QArray(np.ones((1, N), np.int8), 3)]),
    "softmax": lambda q, square: nn.softmax(square),
    "layer_norm": lambda q, square: nn.layer_norm(square, N),
    "dequantize": lambda q, square: square.dequantize(),
}


@pytest.mark.launches_nothing
@pytest.mark.parametrize("call", VAST.values(), ids=VAST)
def test_a_result_that_cannot_fit(device, call):
    q = qa.QArray(np.ones(N, np.int8), 1)
    with qa.trace() as ran, pytest.raises(MemoryError):
        call(q, np.broadcast_to(q, (N, N)))
    assert not ran.events


def grouped_work():
    rng = np.random.default_rng(0)
    a, b = random_qarray(rng, "uint8", (37, 4099)), random_qarray(rng, "int8", (4099, 277), offset=False)
    with qa.options(variant="portable"):
        assert_equal((a @ b).codes, steps(a) @ steps(b))
    assert_equal(a.sum(), steps(a).sum().astype(F32) * a.scale)
    expected = values(a).astype(float) @ values(b)
    with qa.options(variant="portable"):
        np.testing.assert_allclose(values(a) @ b, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("limit", [128, 24])
def test_a_kernel_with_a_lower_limit_than_its_device(without, monkeypatch, limit):
    backend = without()
    backend.tuning, groups, enqueue = tuning.GPU, set(), backend._enqueue
    monkeypatch.setattr(backend.programs, "_group_limit", lambda *_: limit)
    monkeypatch.setattr(backend, "_enqueue", lambda *args: groups.update(args[2]) or enqueue(*args))
    grouped_work()
    assert limit // 2 < max(groups) <= limit


@pytest.mark.skipif("cpu" not in OPENCL or "Portable" not in _devices.named("cpu").device.driver, reason="needs PoCL")
def test_a_driver_that_refuses_large_groups():
    work = """
        import sys; sys.path[:0] = "tests", "tests/cl/runtime"
        import qarray as qa
        from qarray import _devices
        from qarray.cl import tuning
        from test_limits import grouped_work
        _devices.named("cpu").tuning = tuning.GPU
        with qa.options(device="cpu"):
            grouped_work()
        print(_devices.named("cpu").tuning.group)
    """
    assert script(work, POCL_MAX_WORK_GROUP_SIZE=128, QARRAY_TEST_DEVICES="cpu").strip() == "128"


@pytest.mark.parametrize("kind", ["arrays", "numbers"])
def test_arguments_keep_to_the_least_room_that_opencl_guarantees(without, monkeypatch, kind):
    backend, sizes = without("direct"), []
    backend.argument_bytes, enqueue = 1024, backend._enqueue

    def measured(*args):
        sizes.append(sum(len(value) if isinstance(value, bytes) else 8 for value in args[3]))
        enqueue(*args)

    def all_measured(chain, *args, enqueue_all=backend._enqueue_all):
        for link in chain.links:
            tails = [x if isinstance(x, bytes) else getattr(x, "rest", b"") for x in link.args]
            sizes.append(sum(8 * len(chain.entries(link, x)) + len(tail) for x, tail in zip(link.args, tails)))
        enqueue_all(chain, *args)

    monkeypatch.setattr(backend, "_enqueue", measured)
    monkeypatch.setattr(backend, "_enqueue_all", all_measured)
    rng, grid = np.random.default_rng(0), qa.QType("int16", 0.01, 3)
    if kind == "arrays":
        terms = [random_qarray(rng, "uint8", (3, 4, 5, 19), i % 4) for i in range(16)]
    else:
        terms = [random_qarray(rng, "uint8", 99), *rng.normal(size=150).tolist()]
    total = lambda first, *rest: sum(rest, first)  # noqa: E731
    expected = total(*(values(x) if isinstance(x, qa.QArray) else F32(x) for x in terms))
    for _ in range(2):
        assert_equal(qa.fuse(total, qtype=grid)(*terms).codes, truth.quantized(expected, grid, "acl"))
    assert sizes and max(sizes) <= 1024


def test_work_in_slices(product, monkeypatch):
    if product == "numpy":
        pytest.skip("the reference launches nothing")
    backend, cuts = _devices.named(product), []
    monkeypatch.setattr(backend, "tuning", backend.tuning._replace(slice_work=1, units=3))
    cut = backend._groups_in_slice
    monkeypatch.setattr(backend, "_groups_in_slice", lambda work: cuts.append(cut(work) < work.groups) or cut(work))
    planning.forget()
    rng = np.random.default_rng(0)
    a, b = random_qarray(rng, "uint8", (701, 320)), random_qarray(rng, "int8", (320, 1120), offset=False)
    try:
        assert_equal((a @ b).codes, steps(a).astype(float) @ steps(b))
        assert_equal(b.dequantize(), values(b))
        for axis in (0, 1):
            assert_equal(b.sum(axis), steps(b).sum(axis).astype(F32) * b.scale)
        for x in (values(a), values(a)[:9]):
            expected = x.astype(float) @ values(b)
            np.testing.assert_allclose(x @ b, expected, atol=1e-5 * abs(expected).max())
        x, w = random_qarray(rng, "uint8", (2, 35, 19, 23)), random_qarray(rng, "int8", (35, 1, 3, 3))
        with qa.options(variant=None):
            assert_equal(nn.conv2d(x, w, groups=35).codes, truth.convolution(steps(x), steps(w), 35))
    finally:
        planning.forget()
    assert any(cuts)
