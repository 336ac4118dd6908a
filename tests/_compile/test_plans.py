"""What is fused, what is reused, and what run-time positions cost."""

import numpy as np
import pytest
from conftest import OPENCL
from truth import F32, assert_equal, saturates, steps, values

import qarray as qa
from qarray import _devices
from qarray._compile import trace


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(F32)


def close(found, expected, tolerance=1e-5):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


def softmax(x, w):
    y = np.exp(x - x.max(-1, keepdims=True))
    return y / y.sum(-1, keepdims=True)


def layer_norm(x, w):
    y = x - x.mean(-1)[:, None]
    return y / np.sqrt((y * y).mean(-1, keepdims=True) + 1e-5)


def stencil(x, w):
    return 0.25 * (x[1:-1, 2:] + x[1:-1, :-2] + x[2:, 1:-1] + x[:-2, 1:-1])


def layer(x, w):
    y = x @ w + x[0]
    y *= 0.5
    return np.maximum(y, 0).reshape(-1, 8, 8) + 1


def rotated(x, w):
    y = x.reshape(50, 2, 2, 16)
    return (y * x[:, None, None, :16] + y[:, :, ::-1]).reshape(50, 2, 32).swapaxes(0, 1) * 2


def unused(x, w):
    np.tanh(x @ w).sum()
    return (x * x).sum(-1) ** 0.5


@pytest.mark.parametrize("function", [softmax, layer_norm, stencil, layer, rotated, unused])
def test_one_launch(device, function):
    x, w, compiled = floats(50, 64), qa.quantize(floats(64, 64), axis=1), qa.compile(function, strict=True)
    with qa.trace() as ran:
        close(compiled(x, w), function(x, values(w)))
    plan, is_cpu = compiled.explain(x, w), device.startswith("cpu")
    assert plan.launches == len(ran.events)
    assert not is_cpu or (plan.launches == 1 and plan.peak_bytes <= x.nbytes)


def blocks(x, layers):
    for a, b in layers:
        x = x + np.tanh(x @ a) * (x @ b)
    return x


def test_layers_share_their_kernels_and_memory(opencl):
    x, compiled = floats(40, 64) / 8, qa.compile(blocks, strict=True)
    layers = [[qa.quantize(floats(64, 64, seed=2 * i + j) / 8) for j in range(2)] for i in range(12)]
    short = compiled.explain(x, layers[:3])
    built = len(_devices.named(opencl).programs.built)
    close(compiled(x, layers), blocks(x, [[values(w) for w in pair] for pair in layers]))
    assert len(_devices.named(opencl).programs.built) == built
    assert compiled.explain(x, layers).peak_bytes <= 1.5 * short.peak_bytes


def test_products_that_share_an_input_prepare_it_once(opencl):
    compiled = qa.compile(lambda q, weights: [(q @ w).astype(F32) * 2 for w in weights], strict=True)
    q, weights = qa.quantize(floats(9, 96), "bfloat16"), [qa.quantize(floats(96, n), axis=1) for n in (64, 32, 48)]
    for found, w in zip(compiled(q, weights), weights):
        close(found, 2 * q.dequantize() @ values(w))
    one, three = (compiled.explain(q, weights[:n]).launches for n in (1, 3))
    assert three <= one + (0 if "direct" in _devices.named(opencl).features else 2)


@pytest.mark.skipif(not OPENCL, reason="needs a driver")
def test_a_chain_through_the_queue_takes_new_arguments(without):
    without("direct")
    compiled = qa.compile(lambda x, t: softmax(x * t, None)[::-1] + x.T @ x, strict=True)
    for seed in range(4):
        x = floats(8, 8, seed=seed)
        close(compiled(x, seed / 2), softmax(x * F32(seed / 2), None)[::-1] + x.T @ x)


def by_hand(q, keys, v):
    return qa.nn.softmax(q @ keys.mT / 4) @ v


@pytest.mark.parametrize("attend", [qa.nn.scaled_dot_product_attention, by_hand])
def test_a_cache_grows_without_tracing_again(device, monkeypatch, attend, runs):
    def step(x, position, cache):
        cache[:, position : position + x.shape[1]] = x
        seen = cache[:, : position + 1]
        return attend(x, seen, seen), seen.shape[1]

    replays, replay = [], trace.Trace.replay
    monkeypatch.setattr(trace.Trace, "replay", lambda *args: replays.append(1) or replay(*args))
    rows, cache, compiled = floats(2, 70, 16), np.full((2, 5000, 16), np.nan, F32), qa.compile(step, strict=True)
    for position in range(70):
        x, seen = rows[:, position : position + 1].copy(), rows[:, : position + 1].astype(float)
        found, length = compiled(x, np.int64(position), cache)
        close(found, softmax(x @ seen.mT / 4, None) @ seen)
        assert length == position + 1
    assert len(runs) == 1 and len(replays) == (2 if attend is by_hand else 0) and np.isnan(cache[:, 70:]).all()


def test_a_prefix_costs_its_length(device):
    compiled, x = qa.compile(lambda x, n: (x[:n] * 2, x[:n].mean())), floats(1_000_000)
    for n in (1, 100, 129):
        doubled, mean = compiled(x, np.int64(n))
        assert_equal(doubled, x[:n] * 2)
        close(mean, x[:n].astype(float).mean(), 1e-4)
        assert compiled.explain(x, np.int64(n)).peak_bytes < 8 * n + 512


@pytest.mark.parametrize(("storage", "axis"), [("int8", None), ("uint8", None), ("uint4", None), ("int8", 1)])
def test_a_product_over_a_prefix_keeps_its_exact_sums(device, storage, axis):
    """They pass 2**24. Of uint8, int32 holds the sums of 33,000 terms, but not those of their bucket."""
    x = np.random.default_rng(0).uniform(-0.1, 1, (40_000, 3)).astype(F32)
    a, b = qa.quantize(x, storage), qa.quantize(x[:, ::-1], storage, axis=axis)
    compiled = qa.compile(lambda n: a[:n].T @ b[:n], strict=True)
    for n in (5, 3001, 4000, 33_000):
        found = compiled(np.int64(n))
        assert found.qtype == (a[:n].T @ b[:n]).qtype
        assert_equal(found.codes, steps(a[:n]).T @ steps(b[:n]))


def test_a_search_with_queries_quantized_inside_keeps_its_exact_sums(device):
    def search(x, index):
        return qa.matmul_topk(qa.quantize(x, axis=0), index, 3)

    x, compiled = np.random.default_rng(0).normal(size=(5, 64)).astype(F32), qa.compile(search, strict=True)
    index = qa.quantize(np.random.default_rng(1).normal(size=(64, 99)) * 1e-20, axis=1)
    for gain, storage in ((1, "int32"), (1e-15, "float32"), (2, "int32")):
        found, expected = compiled(x * F32(gain), index), search(x * F32(gain), index)
        assert found.values.qtype.storage == expected.values.qtype.storage == storage
        assert_equal(found.indices, expected.indices)
        assert_equal(np.asarray(found.values), np.asarray(expected.values))


def test_small_ndarrays_are_read_anew_on_every_call(device):
    """A GPU keeps its copies of those that have not changed."""

    def step(bias, total):
        total += bias
        return w * bias + total, bias[1:]

    compiled, w = qa.compile(step, strict=True), qa.quantize(np.ones(3), "float32")
    bias, total = F32([1, 2, 3]), np.zeros(3, F32)
    scaled, sums = qa.compile(lambda bias: w * bias, strict=True), np.zeros(3, F32)
    for change in (0, 0, 5, 0, -5, 0):
        bias[1] += change
        sums += bias
        found, view = compiled(bias, total)
        assert_equal(found, bias + sums)
        assert_equal(scaled(bias), bias)
        assert_equal(total, sums)
        assert np.shares_memory(view, bias)


def test_slices_clip_and_wrap_as_numpy_does(host, runs):
    def function(x, i, j):
        x[i:j] += 1
        return x[i:j], x[:j].sum(), x[i : i + 2] * 2, x[i::2] + 0

    compiled = qa.compile(function, strict=True)
    pairs = [(i, j) for i in range(-8, 8) for j in range(-8, 8, 3)]
    for i, j in pairs:
        ours, theirs = np.arange(6.0), np.arange(6.0)
        if len(theirs[:j]):
            found, expected = compiled(ours, np.int64(i), np.int32(j)), function(theirs, i, j)
            assert repr((ours, found)) == repr((theirs, expected))
    assert len(runs) == 1


def test_a_shape_that_was_looked_at_is_never_stale(host):
    compiled, x = qa.compile(lambda x, i: x[i : i + 3].sum() / len(x[i : i + 3])), np.arange(5.0)
    assert compiled(x, np.int64(0)) == 1
    assert compiled(x, np.int64(3)) == 3.5


@saturates
def test_writes_at_a_position_use_that_rows_scale(device):
    compiled = qa.compile(lambda q, i, x: q.__setitem__(i, x) or q[i].dequantize(), strict=True)
    ours, theirs = (qa.zeros((4, 20), qa.QType("uint8", [1, 0.1, 0.01, 0.5], [3, 9, 27, 81], axis=0)) for _ in range(2))
    for i in (2, -1, 0):
        theirs[i] = x = floats(20, seed=i + 1)
        assert_equal(compiled(ours, np.int64(i), x), values(theirs)[i])
        assert_equal(ours.codes, theirs.codes)


@pytest.mark.launches_nothing
def test_explain_runs_nothing_and_shows_text_as_text(host):
    scope = {"np": np}
    exec(compile("def f(x):\n    x += np.exp(x)", "<b>.py", "exec"), scope)
    plan = qa.compile(scope["f"]).explain(x := np.zeros(3))
    assert not x.any() and plan.launches == 1 and "exp, add" in repr(plan) and "<b>.py: 2" in repr(plan)
    assert "<table" in plan._repr_html_() and "<b>" not in plan._repr_html_()


@saturates
def test_4_bit_arrays_take_rows_and_products(device):
    def function(cache, out, i, x):
        cache[i] = x[0]
        np.matmul(x, x.T, out=out)
        return qa.matmul_topk(x, cache.T, 2, where=mask).indices, np.roll(x, i, 1), np.einsum("ij,kj", x[: i + 1], x)

    compiled, mask, x = qa.compile(function, strict=True), np.arange(5) != 1, floats(3, 22)
    ours, theirs = ([qa.zeros(shape, qa.QType("int4", 0.5)) for shape in ((5, 22), (3, 3))] for _ in range(2))
    for i in (2, 0):
        for found, expected in zip(compiled(*ours, np.int64(i), x), function(*theirs, i, x)):
            close(found, expected)
        assert [q.codes.tolist() for q in ours] == [q.codes.tolist() for q in theirs]


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_neighbouring_reductions_of_one_array_are_one_pass(opencl, axis):
    x, y = np.random.default_rng(0).normal(size=(2, 301, 403)).astype(np.float32)
    together = qa.compile(lambda x, y: ((x + y).min(axis), (x + y).max(axis) * 2, y.max(axis)), strict=True)
    for found, expected in zip(together(x, y), together.__wrapped__(x, y)):
        assert np.array_equal(found, expected)
    launches = [
        qa.compile(f).explain(x).launches for f in (lambda x: x.min(axis), lambda x: (x.min(axis), x.max(axis)))
    ]
    assert launches[0] == launches[1]
