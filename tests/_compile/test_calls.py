"""What is part of a signature and what is a run-time value; results; writes; captured arrays."""

import collections
import dataclasses
import functools
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
from truth import F32, assert_equal, assert_within_half_a_step, random_qarray, values

import qarray as qa
from qarray._compile import Compiled, plans

BIAS = np.zeros(3, F32)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(F32)


def test_contents_scales_and_floats_are_run_time_values(device, runs):
    compiled = qa.compile(lambda q, x, t, *, u: np.maximum(q * (t / u**2), x), strict=True)
    for seed in range(4):
        q, x, t, u = qa.quantize(floats(5, 7, seed=seed) * 10**seed), floats(7, seed=seed), 0.3 - seed, F32(seed + 1)
        assert_equal(compiled(q, x, t, u=u), np.maximum(values(q) * F32(t / u**2), x))
    assert len(runs) == 1


def test_what_the_host_made_of_scales_follows_them(device):
    """Scales stay for some calls, come back, and change in place; the smallest have no float32 product."""
    compiled, q = qa.compile(lambda a, b: a @ b, strict=True), qa.quantize(floats(4, 9))
    weights = [qa.quantize(floats(9, 5) * size, axis=1) for size in (1, 3, 1e-35)]
    for step, i in enumerate([0, 0, 1, 1, 0, 2, 2, 0, 0, 0, 0]):
        if step == 9:
            q[0] *= 5
        found, expected = compiled(q, weights[i]), q @ weights[i]
        assert found.qtype.storage == expected.qtype.storage == ("float32" if i == 2 else "int32")
        assert_equal(values(found), values(expected))


def test_a_call_that_raised_leaves_the_next_one_its_type(device):
    compiled, x, w = qa.compile(lambda x, w: qa.quantize(x, "uint8") @ w), floats(4, 9), qa.quantize(floats(9, 5))
    for _ in range(2):
        assert_equal(compiled(x, w).codes, (qa.quantize(x, "uint8") @ w).codes)
        with pytest.raises(ValueError, match=r"nan|NaN"):
            compiled(x * np.nan, w)


@pytest.mark.launches_nothing
def test_shapes_layouts_formats_and_python_values_are_the_signature(host, runs):
    compiled = qa.compile(lambda x, n: x * n, strict=True)
    x = floats(4, 4)
    calls = [(x, 2), (x, 3), (x, True), (x.T, 2), (x[:3], 2), (x.astype(float), 2), (qa.quantize(x, "float32"), 2)]
    for _ in range(2):
        for array, n in calls:
            assert_equal(np.asarray(compiled(array, n)), np.asarray(array) * n)
    assert len(runs) == len(calls)


def test_only_signatures_that_recur_are_traced(host, runs):
    compiled, q = qa.compile(lambda q, n: q[:n] * q[:n]), qa.quantize(floats(300))
    for n in range(1, 200):
        assert_equal(compiled(q, n).codes, q.codes[:n].astype(int) ** 2)
    assert len(runs) == 12
    for _ in range(30):
        compiled(q, 250)
    assert len(runs) == 13


def test_old_signatures_are_forgotten(host, runs):
    compiled = qa.compile(lambda x, n: x + n, strict=True)
    for n in [*range(plans.MOST_SIGNATURES + 1), 1, 0]:
        assert compiled(BIAS, n)[0] == n
    assert len(runs) == plans.MOST_SIGNATURES + 2


def test_numpy_does_what_is_too_small_to_repay_a_launch():
    compiled = qa.compile(lambda x: x * 2 + 1)
    for size, launches in ((10, 0), (1 << 20, 1)):
        compiled(x := floats(size))
        with qa.trace() as ran:
            assert_equal(compiled(x), x * 2 + 1)
        assert len(ran.events) == launches


def test_numpy_does_a_large_product_of_ndarrays():
    x = floats(400, 400)
    with qa.trace() as ran:
        assert_equal(qa.compile(lambda x: x @ x + 1)(x), x @ x + 1)
    assert not ran.events


def test_an_attribute_that_grows_is_not_left_to_numpy():
    class Model:
        @qa.compile
        def step(self):
            return self.u * 2 + 1

    model = Model()
    for size, launches in ((10, 0), (1 << 20, 1)):
        model.u = floats(size)
        for _ in range(5):
            with qa.trace() as ran:
                assert_equal(model.step(), model.u * 2 + 1)
        assert len(ran.events) == launches


def test_a_constant_that_is_returned_twice_is_one_new_array(host):
    compiled = qa.compile(lambda x: (x + 1, *[np.arange(3)] * 2), strict=True)
    for _ in range(3):
        _, first, second = compiled(floats(3))
        assert first is second and first.tolist() == [0, 1, 2]
        first += 1


def test_containers_go_in_and_come_out(host, runs):
    Pair = collections.namedtuple("Pair", "x k")

    @dataclasses.dataclass(frozen=True)
    class Layer:
        w: object
        gain: float

    def function(tree):
        y = tree["layers"][0].w * tree["layers"][0].gain + tree["pair"].x
        return {"y": [y, None], "pair": Pair(y.sum(), tree["pair"].k), "gain": tree["layers"][0].gain / 2}

    compiled = qa.compile(function, strict=True)
    for gain in (1.5, 4.0):
        tree = collections.OrderedDict(layers=[Layer(np.arange(3.0), gain)], pair=Pair(np.ones(3), "name"))
        found = compiled(tree)
        assert repr(found) == repr(function(tree)) and type(found["gain"]) is float
    assert len(runs) == 1


RESULTS = [
    "q + q", "q + x", "q * 2", "q > 0", "q.sum()", "q.sum(0)", "q.max(0)", "q.max()", "q[1, 2]", "q[1]", "q @ q.T",
    "x @ q.T", "q + wide", "half + q", "half @ q.T", "q + x.astype(float)", "q * q.sum()", "q.argmax(1)",
    "np.concatenate([q, q])", "np.concatenate([q, wide])", "np.where(q > 0, q, -np.inf)", "qa.nn.softmax(q)",
    "qa.nn.gelu(x)", "q[[2, 0]]", "rows * rows", "qa.add(q, x, qtype='uint8')", "np.zeros_like(q)", "np.ones_like(q)",
    "q.dequantize()", "q.requantize('int16')", "q.std(1)", "np.sum(x > 0)", "x.astype(np.int16) // 2",
    "np.einsum('ij,kj->ik', q, x)", "np.dot(q[0], q[1])", "np.linalg.norm(q, axis=1)", "qa.topk(q, 2).values",
    "qa.topk(x, 2).indices", "np.sort(q)", "np.pad(q, 1)", "np.stack([x, x], 1)", "np.tril(x)", "np.outer(x[0], q[0])",
    "qa.matmul_topk(q, x.T, 2).indices", "qa.nn.layer_norm(q, 6, x[0], x[1])", "np.arange(3, like=x) + x[0, :3]",
    "np.full((2, 2), 7, like=q)", "qa.fuse(lambda a, b: a * b + 1, qtype='int16')(q, x)", "np.add.reduce(x)",
    "np.multiply.outer(x[0], x[1])", "x.ravel()[::5].var(ddof=1)", "np.split(q, 2, axis=1)[1]", "np.any(q > 0, 1)",
    "np.all(x)", "np.ptp(x, 0)", "np.tile(x, (2, 1))", "np.flip(q).reshape(-1)",
    "np.pad(rows, 1)", "np.pad(rows, 1, 'edge')", "np.concatenate([rows + rows, rows])", "np.roll(q, 1)",
    "x[True]", "x[range(2)]",
    "np.dot(x.astype(np.int8), 100)", "np.round(x, 2)", "np.dstack([x, x])", "np.take(x, 7)", "np.outer(x, x)",
    "x.astype(np.uint8) > 300", "np.clip(abs(x).astype(np.uint8), -5, 300)", "x[:0].sum(0)", "(rows + rows).max(1)",
    "qa.matmul_topk(q, q.T, 2).values", "(rows + rows)[[1, 3]]", "(rows + rows).reshape(4, 2, 3)", "(rows + 1).T",
]  # fmt: skip


@pytest.mark.parametrize("text", RESULTS)
def test_results_have_the_plain_type_and_values(host, text):
    if "uint8), -5" in text and np.__version__.startswith("2.0."):
        pytest.skip("NumPy 2.0 refuses bounds outside the type")
    x = floats(4, 6) * 3
    given = {"x": x, "q": qa.quantize(x[::-1]), "rows": qa.quantize(x, axis=0)}
    given |= {"wide": qa.quantize(x, "int16"), "half": qa.quantize(x, "float16")}
    function = eval(f"lambda {', '.join(given)}: {text}", {"np": np, "qa": qa})
    found, plain = qa.compile(function, strict=True)(**given), function(**given)
    assert (type(found), found.dtype, found.shape) == (type(plain), plain.dtype, plain.shape)
    if isinstance(plain, qa.QArray):
        assert (found.qtype.storage, found.qtype.axis) == (plain.qtype.storage, plain.qtype.axis)
    np.testing.assert_allclose(np.asarray(found, float), np.asarray(plain, float), rtol=2e-6, atol=2e-5)


def test_nothing_is_rounded_until_the_end(device):
    def function(q):
        y = q * 2
        y += 1000 * q
        return (y + q / 1000) - y

    q = random_qarray(np.random.default_rng(0), "int8", (7, 9))
    expected = function(values(q))
    assert_within_half_a_step(qa.compile(function)(q), expected)
    assert_within_half_a_step(found := qa.compile(qtype="int16")(function)(q), expected)
    assert found.qtype.storage == "int16"


@pytest.mark.parametrize("rounding", ["half_even", "gemmlowp"])
def test_integer_layers_give_the_plain_codes(device, rounding, runs):
    def network(x, w, v, bias):
        y = qa.nn.conv2d(x, w, bias, padding=1, qtype=grid, rounding=rounding)
        y = qa.nn.max_pool2d(np.maximum(qa.add(y, y[:, ::-1], qtype=grid), 0), 2)
        return y, np.maximum(y.reshape(2, -1) @ v, 0)

    compiled, grid = qa.compile(network, strict=True), qa.QType("uint8", 40, 100)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x, w = random_qarray(rng, "uint8", (2, 5, 6, 6)), random_qarray(rng, "int8", (4, 5, 3, 3), 0, offset=False)
        given = x, w, random_qarray(rng, "int8", (36, 3), offset=False), floats(4, seed=seed) * seed
        for found, plain in zip(compiled(*given), network(*given)):
            assert found.qtype == plain.qtype
            assert_equal(found.codes, plain.codes)
    assert len(runs) == 1


def test_quantizing_inside_multiplies_exactly(device):
    x, w = floats(9, 300), qa.quantize(floats(300, 20), axis=1)
    compiled = qa.compile(lambda x: (qa.quantize(x, "uint8", axis=0) @ w).astype(F32), strict=True)
    np.testing.assert_allclose(compiled(x), np.asarray(qa.quantize(x, "uint8", axis=0) @ w), rtol=0, atol=2e-5)
    x[3, 4] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        compiled(x)


@pytest.mark.parametrize(
    ("function", "storage"),
    [
        (lambda a: -a * 2, "q4_0"),
        (lambda a: abs(-a) / 4, "uint6"),
        (lambda a: -np.negative(a), "nf4"),
        (lambda a: -(a * 2), "q5_1"),
        (lambda a: -qa.quantize(a, "int4", axis=0), "float32"),
    ],
)
def test_a_chain_of_exact_steps_keeps_its_codes(device, function, storage):
    q = qa.quantize(floats(8, 64), storage)
    found, expected = qa.compile(function, strict=True)(q), function(q)
    assert found.qtype == expected.qtype
    assert_equal(found.codes, expected.codes)


def test_writes_reach_arguments_that_overlap(device):
    def function(a, b, q):
        a += b
        q[...] = 100 * a[:3]
        return a, a[::2], q[1:]

    compiled, grid = qa.compile(function, strict=True), qa.QType("int8", 2)
    for first, second in [
        (np.s_[:6], np.s_[6:]),
        (np.s_[1:7], np.s_[:6]),
        (np.s_[:6], np.s_[:6]),
        (np.s_[::2], np.s_[::-2]),
    ]:
        ours, theirs, q, plain = floats(12), floats(12), qa.zeros(3, grid), qa.zeros(3, grid)
        a = ours[first]
        same, view, tail = compiled(a, ours[second], q)
        function(theirs[first], theirs[second], plain)
        assert_equal(ours, theirs)
        assert_equal(q.codes, plain.codes)
        assert same is a and np.shares_memory(view, ours) and np.shares_memory(tail, q)


def test_results_are_new_in_each_call(device):
    compiled = qa.compile(lambda x: (x + 1, np.zeros(2), np.ones(2, like=x)))
    first = compiled(np.zeros(2, F32))
    for array in first:
        array += 5
    assert_equal(np.stack(compiled(np.ones(2, F32))), [[2, 2], [0, 0], [1, 1]])
    assert_equal(np.stack(first), [[6, 6], [5, 5], [6, 6]])


def helper(x):
    return x + np.exp2(BIAS)


def test_captured_arrays_are_read_and_written_at_each_call(device, monkeypatch, runs):
    class Model:
        def __init__(self):
            self.layers, self.steps = [{"w": qa.quantize([1, 2, 3], scale=1)}], np.zeros(1, F32)

        @qa.compile(strict=True)
        def __call__(self, x):
            self.steps += 1
            return x * (self.layers[0]["w"] * 2)

    @qa.compile(strict=True)
    def function(x):
        return model(helper(x)) + table[0] + table.sum()

    model, table, x = Model(), np.zeros(2, F32), np.ones(3, F32)
    monkeypatch.setitem(globals(), "BIAS", np.zeros(3, F32))
    assert_equal(function(x), [4, 8, 12])
    BIAS[0], table[0], model.layers[0]["w"][2] = 1, 10, 0
    assert_equal(function(x), [26, 28, 20])
    table = np.ones(2, F32)
    assert_equal(function(x), [9, 11, 3])
    assert len(runs) == 1 and model.steps == 3 and type(model.steps) is np.ndarray
    assert model.__call__.explain(x).launches > 0


def test_a_hidden_array_is_seen_too(host):
    hidden = collections.ChainMap({0: np.zeros(2, F32)}).__getitem__
    compiled = qa.compile(lambda x: x + hidden(0))
    compiled(np.ones(2, F32))
    hidden(0)[1] = 5
    assert_equal(compiled(np.ones(2, F32)), [1, 6])


def test_no_argument_is_kept_alive(device):
    compiled, x, q = qa.compile(lambda x, q: x @ q), floats(3, 4), qa.quantize(floats(4, 5))
    compiled(x, q)
    qa.synchronize()
    alive = [weakref.ref(x), weakref.ref(q._tensor.codes.buffer)]
    del x, q
    gc.collect()
    assert [ref() for ref in alive] == [None, None]


def test_options_inside_and_outside_count(host):
    def function(q):
        with qa.options(result="uint8"):
            y = q + q
        return y, q + q

    compiled, q = qa.compile(function), qa.quantize([1, 2])
    assert [x.qtype.storage for x in compiled(q)] == ["uint8", "int16"]
    with qa.options(result="float16"):
        assert [x.qtype.storage for x in compiled(q)] == ["uint8", "float16"]


def test_threads_share_a_function(device):
    compiled, wrong = qa.compile(lambda x: (x - x.max()) @ np.abs(x.T + BIAS[0])), []

    def work(n):
        x = np.full((40, 3), n, F32) * np.arange(3, dtype=F32)
        with qa.options(device=device):
            wrong.extend(n for _ in range(50) if compiled(x)[7, 9] != -n * n)

    threads = [threading.Thread(target=work, args=(n,)) for n in range(1, 5)]
    for thread in threads:
        thread.start()
    work(5)
    for thread in threads:
        thread.join()
    assert wrong == []


@qa.compile
def doubled(x):
    """Twice."""
    return x * 2


def test_compiled_functions_nest_and_pickle(host):
    outer = qa.compile(lambda x: doubled(doubled(x)) + 1, strict=True)
    assert outer(np.ones(2))[0] == 5 and outer.explain(np.ones(2)).launches == 1
    assert pickle.loads(pickle.dumps(doubled)) is doubled and doubled.__doc__ == "Twice."
    assert pickle.loads(pickle.dumps(qa.compile(helper)))(np.ones(3, F32))[0] == 2


@pytest.mark.parametrize(
    "text", ["q[:n] * 2.0", "q[:n] + q[:n]", "np.pad(q + q, 1)[1:]", "(b + b).T.T[:, 2:]", "(b + b)[::-1]"]
)
def test_small_rows_keep_their_own_scale(host, text):
    x = np.float32([[1, 2, 3, 4], [0.001, 0.002, 0.003, 0.004]])
    function, given = (
        eval(f"lambda q, b, n: {text}", {"np": np}),
        (qa.quantize(x, axis=0), qa.quantize(x, axis=1, block_size=2)),
    )
    found = qa.compile(function, strict=True)(*given, np.int64(2))
    np.testing.assert_allclose(np.asarray(found), np.asarray(function(*given, 2)), rtol=0.02)


def test_arrays_bound_by_partial_or_set_later_are_seen(host):
    class Layer:
        def __init__(self):
            self.extra, self.position = None, np.int64(0)

        def __call__(self, x):
            return (x if self.extra is None else x + self.extra * 2)[self.position]

    w, layer = np.ones(2), Layer()
    bound = qa.compile(functools.partial(lambda v, x, w: x + v * w * 2, w, w=w), strict=True)
    compiled = qa.compile(layer, strict=True)
    assert bound(np.zeros(2))[0] == 2 and compiled(w) == 1
    w[1], layer.extra = 3, np.arange(2.0)
    assert bound(np.zeros(2))[1] == 18 and compiled(w) == 1
    layer.position += 1
    assert compiled(w) == 5


@pytest.mark.parametrize("text", ["np.zeros_like(x.T).T", "x[:, [0, 1]]", "np.concatenate([x.T, x.T])", "x.conj()"])
def test_a_reshape_is_a_view_just_where_numpys_is(host, text):
    def function(x):
        y = make(x)
        y.reshape(-1)[:2] = 9
        return y, x

    make = eval(f"lambda x: {text}", {"np": np})
    assert repr(qa.compile(function, strict=True)(floats(2, 3))) == repr(function(floats(2, 3)))


def test_a_run_time_truth_as_an_index(host):
    compiled = qa.compile(lambda x, b: x[b] + 1, strict=True)
    assert [compiled(np.ones(3), np.bool_(b)).shape for b in (True, False)] == [(1, 3), (0, 3)]


def test_the_same_array_twice_is_not_a_view_of_it(host):
    compiled, x = qa.compile(lambda x, y: x * (2 if x is y else 3)), np.ones(2)
    assert [compiled(x, x)[0], compiled(x, x[:])[0]] == [2, 3]


def test_a_long_function_that_writes_is_planned_at_its_first_call(host, monkeypatch):
    def function(q):
        q[1:] += q[:-1] * 2

    monkeypatch.setattr(plans.Thrift, "charge", lambda self, steps: setattr(self, "_credit", 0))
    monkeypatch.setattr(Compiled, "_queued", None)
    qa.compile(function)(q := qa.quantize([1.0, 2, 3], "int16"))
    np.testing.assert_allclose(q, [1, 4, 7], atol=1e-3)
