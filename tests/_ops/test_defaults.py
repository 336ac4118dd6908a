"""What the user who sets no option gets from results, writes and `quantize`."""

import dataclasses
import os
import pickle
import signal
import sys
import threading

import numpy as np
import pytest
from truth import F32, assert_equal, assert_within_half_a_step, random_qarray, saturates, steps, values

import qarray as qa
from qarray._engine import regridding

X = [1.0, 2, 3]
either_way = pytest.mark.parametrize("run", [lambda f: f, qa.compile(strict=True)], ids=["eager", "compiled"])


def test_sums_of_bytes_are_int16_in_one_launch(device):
    rng = np.random.default_rng(0)
    a, b = random_qarray(rng, "uint8", (37, 41)), random_qarray(rng, "int8", (37, 41))
    with qa.trace() as ran:
        total = a + b
    assert [event.op for event in ran.events] == ["add"] and total.qtype.storage == "int16"
    assert_within_half_a_step(total, values(a).astype(float) + values(b))
    c = qa.QArray(b.codes, a.scale, b.offset)
    difference = a - c
    assert_equal(difference.codes * np.float64(difference.scale / a.scale), steps(a) - steps(c))
    assert_equal((a * b).codes, steps(a) * steps(b))
    assert (a * b).scale == a.scale * b.scale


def test_a_sum_that_int16_would_spoil_is_a_float(host):
    large, small = qa.quantize([0.0, 1e3]), qa.quantize([1e-3, 0])
    assert_equal(values(large + small), values(large) + values(small))


def test_wide_operands_are_not_cut_to_float32(device):
    for start in (1.7e9, 17 * 10**14):
        q = qa.zeros(3, "int16")
        np.subtract(start + np.arange(3), start, out=q)
        assert_equal(q.dequantize(), [0, 1, 2])


def test_half_floats_report_overflow_as_numpy_does(device):
    q = qa.quantize([300.0], "float16")
    with pytest.warns(RuntimeWarning, match="overflow"):
        assert np.isinf((q**2).dequantize()).all()
        qa.synchronize()
    with np.errstate(over="ignore"):
        assert (q**2).qtype.storage == "float16"


@either_way
@pytest.mark.parametrize(
    "kind", [{}, {"qtype": "uint4"}, {"axis": 0}, {"qtype": "nf4"}, {"include_zero": False}], ids=str
)
def test_scaling_and_shifting_in_place_lose_nothing(device, run, kind):
    @run
    def scale(q, factor):
        q *= factor

    q = qa.quantize(np.random.default_rng(0).normal(size=(4, 64)), **kind)
    x, view = q.dequantize(), q[1]
    for factor in [2.0, -1e-6, *[0.997] * 30]:
        scale(q, factor)
        x *= F32(factor)
    np.testing.assert_allclose(q, x, rtol=1e-5, atol=1e-11)
    assert_equal(view.dequantize(), q.dequantize()[1])


@either_way
def test_times_zero_is_zero(host, run):
    q = qa.quantize([-1, 0.3, 2], "uint8", include_zero=False)
    assert_equal(run(lambda q: q.__imul__(0))(q).dequantize(), [0, 0, 0])


def test_a_shift_in_place_keeps_the_codes_and_the_callers_memory(host):
    codes = np.int16([-300, 0, 1200])
    q = qa.QArray(codes, 0.01, intercept=280, copy=False, elastic=True)
    q -= 273.15
    np.testing.assert_allclose(q, [3.85, 6.85, 18.85], atol=1e-4)
    q[0] = 1e3
    assert_equal(codes, [-300, 0, 1200])


def test_a_write_to_a_copy_is_refused(host):
    q = qa.quantize(np.arange(6.0).reshape(2, 3), axis=0)
    for copy in (np.asarray(q), q.reshape(-1), q.astype(F32, copy=False)):
        with pytest.raises(ValueError, match="read-only"):
            copy[:] = 0
    for copy in (np.array(q), q.dequantize(), q.flatten()):
        copy[:] = 0
    assert q.max() == 5


@pytest.mark.parametrize("storage", ["int8", "float8_e4m3fn", "bfloat16"])
def test_a_stuck_counter_warns(host, storage):
    q = qa.zeros(2, storage) if storage != "float8_e4m3fn" else qa.zeros(2, storage, scale=1)
    with pytest.warns(qa.RangeWarning, match="updates in a row"):
        for _ in range(600):
            q[0] += 1


@pytest.mark.parametrize("storage", ["nf4", "float8_e4m3fn", "mxfp4", "q4_0", "int4"])
def test_tiny_values_in_any_format(host, storage):
    x, tiny = np.linspace(-3, 3, 64), 1e-4 if storage == "q4_0" else 1e-7  # its scale is a float16
    q = qa.quantize(x, storage)
    q[:] = tiny
    np.testing.assert_allclose(q, tiny, rtol=0.15)
    with pytest.warns(qa.RangeWarning, match="lost most of the precision"):
        qa.quantize(x, storage, elastic=False)[:] = 1e-7


@pytest.mark.parametrize("include_zero", [True, False])
def test_an_outlier_warns(device, include_zero):
    q = qa.quantize([*X, 4], include_zero=include_zero)
    with pytest.warns(qa.RangeWarning, match="half their bits"):
        q[0] = 1000
    assert q[0] == pytest.approx(1000, rel=0.01)


def test_a_bound_out_of_range(device):
    q, fixed = qa.quantize(X), qa.quantize(X, elastic=False)
    np.testing.assert_allclose(np.maximum(q, 100, out=q), 100, rtol=0.005)
    with pytest.warns(qa.RangeWarning, match="saturated 3 of 3"):
        np.maximum(fixed, 100, out=fixed)
        qa.synchronize()


def test_int32_is_never_meant_to_saturate(device):
    with pytest.warns(qa.RangeWarning, match="saturated"):
        qa.quantize([3.0], qa.QType("int32", 1e-11))
        qa.synchronize()


def test_an_array_is_elastic_unless_its_scale_was_given(host):
    q = qa.quantize(X)
    elastic = [q, q[1:], q + q, q.copy(), qa.zeros(3, "int8"), qa.quantize(X, scale=1, elastic=True)]
    fixed = [qa.quantize(X, q.qtype), qa.zeros(3, q.qtype), qa.QArray([1], 1), qa.quantize(X, elastic=False)]
    for x in elastic + fixed:
        assert x.elastic == pickle.loads(pickle.dumps(x)).elastic == any(x is y for y in elastic)


@pytest.mark.filterwarnings("ignore::qarray.RangeWarning")
@pytest.mark.parametrize(
    "read", [lambda q: q[5], lambda q: pickle.loads(pickle.dumps(q))[5], lambda q: (q * q)[5], lambda q: q[4:].max()]
)
def test_reads_are_never_torn(read):
    q, stop, interval = qa.quantize(np.ones(64), "int16", scale=2.0**-14, elastic=True), [], sys.getswitchinterval()

    def write():
        while not stop:
            q[0], q[0] = 1000, 1.0001

    thread = threading.Thread(target=write)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        found = {float(read(q)) for _ in range(400)}
    finally:
        stop.append(True), thread.join(), sys.setswitchinterval(interval)
    assert found == {1}


@either_way
@saturates
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_waits_for_a_refit(host, monkeypatch, run):
    def interrupted(*args, set_grid=regridding.set_grid):
        signal.raise_signal(signal.SIGINT)
        set_grid(*args)

    @run
    def write(q):
        q[0] = 1000

    q = qa.quantize(np.ones(77), "int16", scale=2.0**-14, elastic=True)
    monkeypatch.setattr(regridding, "set_grid", interrupted)
    qa._engine.planning.forget()
    with pytest.raises(KeyboardInterrupt):
        write(q)
    assert_equal(q.dequantize(), [1000, *[1] * 76])


@pytest.mark.parametrize(
    ("x", "storage"),
    [
        (np.uint8([0, 1, 254, 255]), "int8"),
        ([-128, 127, 5], "uint8"),
        ([True, False], "int2"),
        (np.arange(1990, 2030), "int8"),
        (np.uint32([0, 65535]), "int16"),
        (np.int64([[-(2**24), 3], [7, 2**24]]), "int32"),
        (np.array([-7, 3, 1000], ">i2"), "int16"),
        (np.array([7, 3, 100], ">u4"), "int8"),
    ],
)
def test_integers_stay_exact(device, x, storage):
    q = qa.quantize(x, storage)
    assert q.qtype.storage == storage
    assert_equal(values(q), np.asarray(x, F32))


def test_integers_too_far_apart_are_fitted(host):
    assert qa.quantize([0, 1, 1000]).qtype == qa.quantize([0.0, 1, 1000]).qtype


@pytest.mark.parametrize("bits", [2, 3])
def test_few_bits_use_every_code(device, bits):
    q = qa.quantize(np.random.default_rng(0).normal(size=5000), f"int{bits}")
    assert len(np.unique(q.codes)) == 2**bits


def test_a_tree_has_its_matrices_quantized(host):
    @dataclasses.dataclass(frozen=True)
    class Layer:
        w: object
        b: object

    w, b, ids = np.random.default_rng(0).normal(size=(4, 6)), np.ones(6), np.eye(3, dtype=int)
    tree = {"layers": [Layer(w, b)], "tied": w, "more": (w.T.astype(F32), ids, "name", None)}
    found = qa.quantize(tree, "int4", axis=0)
    (layer,) = found["layers"]
    assert type(layer) is Layer and layer.b is b and layer.w is found["tied"] and tree["tied"] is w
    assert_equal(layer.w.codes, qa.quantize(w, "int4", axis=0).codes)
    assert type(found["more"][0]) is qa.QArray and found["more"][1] is ids and found["more"][2:] == ("name", None)
    assert type(qa.quantize([(w, b)])[0][0]) is qa.QArray and qa.quantize([w, w]).shape == (2, 4, 6)
    assert qa.quantize(([1.0, 2], [3, 4])).shape == (2, 2)
    assert_equal(qa.quantize({"w": w.astype(">f8")})["w"].codes, qa.quantize(w).codes)


@pytest.mark.parametrize("tolerance", [0.2, 0.01, 1e-3, 1e-9])
@pytest.mark.parametrize("kind", ["normal", "columns", "shifted"])
def test_a_tolerance_holds_for_every_row_and_column(host, tolerance, kind):
    x = np.random.default_rng(0).normal(size=(200, 70)).astype(F32)
    x = {"normal": x, "columns": x * np.logspace(-3, 3, 70, dtype=F32), "shifted": x + 280}[kind]

    def is_near(q):
        errors = q.dequantize() - x.astype(float)
        return all((np.sqrt((errors**2).mean(axis)) <= tolerance * x.std(axis, float)).all() for axis in (0, 1))

    q = qa.quantize(x, tolerance=tolerance)
    assert is_near(q)
    others = [qa.quantize(x, f"int{n}", **more) for n in (4, 8, 16) for more in ({}, {"axis": 0}, {"axis": 1})]
    assert not any(is_near(other) for other in others if other.nbytes < q.nbytes)


def test_a_tolerance_that_float32_cannot_meet(host):
    with pytest.raises(ValueError, match="subtract its mean"):
        qa.quantize(np.random.default_rng(0).normal(size=(9, 9)) + 1e9, tolerance=0.02)
    assert qa.quantize(np.zeros((0, 3)), tolerance=0.02).shape == (0, 3)


@pytest.mark.parametrize("more", [{"tolerance": 0}, {"tolerance": "1"}, {"tolerance": 0.1, "axis": 0}], ids=str)
def test_a_bad_tolerance(more):
    with pytest.raises(ValueError, match="tolerance"):
        qa.quantize(X, **more)
