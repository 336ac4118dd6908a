"""Elastic arrays, against a float64 array that takes the same writes."""

import pickle
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from truth import F32, assert_equal, limits, parameters, saturates, seeds, values

import qarray as qa
from qarray._engine import elastic

LAYOUTS = [{}, {"axis": 0}, {"axis": 2}, {"axis": 2, "block_size": 4}, {"axis": 1, "block_size": 3}]
VIEWS = [
    lambda a: a,
    lambda a: a[1],
    lambda a: a[:, 2:5, 1:],
    lambda a: a[::-2, :, ::3],
    lambda a: a.T[3],
    lambda a: a[2, 3, 4:5],
    lambda a: a[..., 4:8],
    lambda a: np.flip(a, 1)[1:3],
    lambda a: np.einsum("iji->ij", a[:, :, :5]),
]


def steps_of(q):
    return abs(parameters(q.qtype, q.shape)[0]).astype(float)


def assert_within(q, truth, steps):
    assert_equal(np.isnan(values(q)), np.isnan(truth))
    assert not (abs(values(q) - truth) > steps * steps_of(q) + 3e-7 * np.nanmax(abs(truth), initial=0)).any()


def drawn_write(rng, shape, level):
    """A function that makes one write, the same to either kind of array."""
    view, kind = VIEWS[rng.integers(len(VIEWS))], rng.integers(6)
    size = view(np.empty(shape)).shape
    new = (level + rng.normal(size=size) * 10 ** rng.uniform(-2, 2)).astype(F32)
    mask, rows = rng.random(size) < 0.3, rng.integers(size[0], size=2)
    return [
        lambda a: view(a).__setitem__(..., new),
        lambda a: view(a).__setitem__(..., new),
        lambda a: np.add(view(a), new, out=view(a)),
        lambda a: view(a).__setitem__(mask, new[mask]),
        lambda a: view(a).__setitem__(rows, new[rows]),
        lambda a: np.positive(new, out=view(a), where=mask),
    ][kind]


def follows_its_writes(rng, storage, layout, traits, count):
    shape, level = (5, 7, 10), 0 if traits.get("include_zero", True) else 1000
    x = level + rng.normal(size=shape)
    if traits.get("missing"):
        x[rng.random(shape) < 0.1] = np.nan
    q = qa.quantize(x, storage, **layout, **traits, elastic=True)
    views, copy = [view(q) for view in VIEWS], q.copy()
    before = values(copy)
    for _ in range(count):
        write, truth = drawn_write(rng, shape, level), values(q).astype(float)
        write(q), write(truth)
        assert_within(q, truth, 0.51)
        for view, held in zip(VIEWS, views):
            assert np.array_equal(values(held), view(values(q)), equal_nan=True)
    assert np.array_equal(values(copy), before, equal_nan=True)


@pytest.fixture(params=["refitting", "sparing"])
def path(request, monkeypatch):
    """Small arrays take the path of large ones, where a write may not look at all that it shares a scale with."""
    if request.param == "sparing":
        for name in ("_SHARE", "_FREE", "_CALL"):
            monkeypatch.setattr(elastic, name, int(name == "_SHARE"))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@settings(max_examples=settings().max_examples // 2)
@given(rng=seeds)
@saturates
def test_drawn_writes(host, path, layout, rng):
    storage = rng.choice(["int8", "uint8", "int16", "uint16", "int4", "uint4", "int32"])
    follows_its_writes(rng, storage, layout, {"include_zero": bool(rng.integers(2)), "missing": rng.random() < 0.3}, 8)


@saturates
def test_on_each_device(device, path):
    x = np.random.default_rng(0).normal(size=(37, 41)).astype(F32)
    q = qa.quantize(x, "uint8", axis=0, elastic=True)
    for key, new in (
        (np.s_[3], x[0] * 100),
        (np.s_[:, 5:], x[:, 5:] * 9),
        (np.s_[:, 5:], x[:, 5:] / 9),
        (np.s_[:, 0], 50),
    ):
        truth = values(q).astype(float)
        q[key] = truth[key] = new
        assert_within(q, truth, 0.51)
    q[:, 0] = 0
    assert_equal(q[:, 1:5].dequantize(), values(q)[:, 1:5])


def test_the_cases_that_a_fixed_grid_loses(host):
    a = qa.quantize([1.0, 2, 3], "int16", elastic=True)
    a *= 2
    np.testing.assert_allclose(a, [2, 4, 6], atol=2e-4)
    k = qa.quantize(np.zeros((4, 2)), axis=0, elastic=True)
    k[0] = [0.3, -0.2]
    assert_equal(k.codes[0], qa.quantize([0.3, -0.2]).codes)
    assert k.scale.tolist() == [qa.quantize([0.3, -0.2]).scale, 1, 1, 1]


@pytest.mark.parametrize("size", [10, 100_000])
@pytest.mark.parametrize("first", [1e-9, 40.3, 1e9])
def test_zeros_take_the_first_writes_scale(host, size, first):
    for q in (qa.zeros(size, "int8", elastic=True), qa.zeros(size, qa.QType("int8", 0.5, elastic=True))):
        q[2] = 0
        q[3] = first
        assert q.scale == F32(first) / F32(127) and q.codes[3] == 127


def test_rows_picked_by_indices_get_their_own_scales(host):
    x = np.random.default_rng(0).normal(size=(3, 50)) * [[1], [0.6], [1000]] + 5
    for traits in ({}, {"include_zero": False}):
        q = qa.quantize(np.full((9000, 50), 4) * np.linspace(1, 2, 50), axis=0, elastic=True, **traits)
        q[[8999, 7, 4000]] = x
        assert_equal(values(q[[8999, 7, 4000]]), values(qa.quantize(x, axis=0, **traits)))


@pytest.mark.parametrize("traits", [{"qtype": "int8"}, {"qtype": "uint8"}, {"include_zero": False}], ids=str)
def test_refits_do_not_pile_up_error(host, path, traits):
    truth = np.random.default_rng(0).uniform(-1, 1, 300)
    q = qa.quantize(truth, **traits, elastic=True)
    for i in range(200):
        q[i] = truth[i] = 1.02**i
    assert_within(q, truth, 1)
    assert steps_of(q).max() < 4.1 * np.ptp(truth) / 254 * 2


@pytest.mark.parametrize("size", [50, 200_000])
def test_a_grid_that_has_become_coarse_narrows(host, size):
    q = qa.zeros(size, "int8", elastic=True)
    q[0] = 1e6
    q[0] = 0.5
    q[1] = -0.25
    np.testing.assert_allclose(q[:2], [0.5, -0.25], atol=0.01)
    q *= 1e-6
    np.testing.assert_allclose(q[:2], [0.5e-6, -0.25e-6], atol=1e-8)


@pytest.mark.parametrize("pattern", [lambda i: i, lambda i: 1e4 - i, lambda i: -(1.05**i)])
@pytest.mark.parametrize("traits", [{}, {"include_zero": False}], ids=str)
def test_repeated_writes_seldom_look_at_the_whole_array(host, monkeypatch, pattern, traits):
    looks, widen = [], elastic._widen
    monkeypatch.setattr(elastic, "_widen", lambda *args: looks.append(widen(*args)))
    q = qa.zeros(1 << 20, "int8", elastic=True, **traits)
    for i in range(200):
        q[5] = pattern(i)
    assert 0 < len(looks) < 60


@saturates
def test_results_copies_and_files_are_elastic_and_apart(host, tmp_path):
    q = qa.quantize(np.arange(24.0).reshape(4, 6), axis=0, elastic=True)
    qa.save(tmp_path / "q.safetensors", q)
    made = [
        q.copy(),
        +q,
        -q,
        q * 2,
        q + q,
        q @ q.T,
        q[[1, 2]],
        q.T.copy("F"),
        np.concatenate([q, q]),
        q.max(1),
        np.sort(q),
    ]
    made += [
        np.zeros_like(q),
        np.ones_like(q),
        np.full_like(q, 1e4),
        pickle.loads(pickle.dumps(q)),
        q.to_device("numpy"),
    ]
    made += [qa.load(tmp_path / "q.safetensors", mmap=mmap) for mmap in (False, True)]
    before = list(map(values, made))
    q *= 1000
    after = values(q)
    for result, old in zip(made, before):
        assert result.elastic or result.qtype.storage == "float32"
        assert_equal(values(result), old)
        result[0] = 1e7
        np.testing.assert_allclose(result[0], 1e7, rtol=0.01)
    assert_equal(values(q), after)


def test_products_see_the_new_grid(device):
    rng = np.random.default_rng(0)
    w, x = qa.quantize(rng.normal(size=(40, 33)), axis=1, elastic=True), qa.quantize(rng.normal(size=(20, 40)))
    for _ in range(2):
        np.testing.assert_allclose(x @ w, values(x).astype(float) @ values(w), rtol=1e-4, atol=1e-4)
        w[:, 3] = rng.normal(size=40) * 100
    np.matmul(w.T[:, :33], w[:33], out=(out := qa.zeros((33, 33), "int16", elastic=True)))
    assert_within(out, values(w).T[:, :33].astype(float) @ values(w)[:33], 0.51)


def test_a_warning_that_is_raised_leaves_a_whole_array(host):
    q = qa.quantize([1.0, 2, 3], elastic=True)
    with pytest.raises(qa.RangeWarning, match="NaN or infinity"):
        q[1:] = [np.inf, 100]
    np.testing.assert_allclose(q[::2], [1, 100], atol=0.8)


def test_threads_write_their_own_elements():
    q = qa.zeros(8, "int16", elastic=True)

    def count(i):
        for n in range(1, 20):
            q[i] = n * (i + 1)

    threads = [threading.Thread(target=count, args=(i,)) for i in range(8)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    np.testing.assert_allclose(q, 19 * np.arange(1, 9), atol=0.02)


@pytest.mark.parametrize("storage", ["int8", "uint4"])
def test_a_compiled_cache_gives_each_row_its_scale(device, storage):
    @qa.compile(strict=True)
    def remember(cache, position, rows):
        cache[:, position : position + rows.shape[1]] = rows
        return cache[:, : position + rows.shape[1]].sum(1)

    layout = {"axis": 2, "block_size": 16}
    x = (np.random.default_rng(0).normal(size=(3, 6, 16)) * 10.0 ** np.arange(6)[:, None]).astype(F32)
    cache, expected = qa.zeros((3, 20, 16), storage, **layout, elastic=True), qa.quantize(x, storage, **layout)
    for i in range(0, 6, 2):
        total = remember(cache, np.int64(i), x[:, i : i + 2].copy())
    assert_equal(values(cache)[:, :6], values(expected))
    assert not values(cache)[:, 6:].any()
    np.testing.assert_allclose(total, values(expected).sum(1), rtol=1e-5, atol=0.1)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("traits", [{}, {"include_zero": False}], ids=str)
@saturates
def test_compiled_writes(host, layout, traits):
    def function(a, view, i, n):
        kept = a.copy()
        a[1:-1] *= 30
        a[i, 2, 3] = 500
        a[0, :n] = kept[4, :n] * 3
        made = qa.zeros(a.shape, "int16", **layout, **traits)
        made[2] += view * 1e-3
        return kept, made, view + 0

    rng, compiled = np.random.default_rng(0), qa.compile(function, strict=True)
    for i in (3, 1):
        q = qa.quantize(rng.normal(size=(5, 7, 10)), "int16", **layout, **traits, elastic=True)
        x, cut = values(q), q[:, 1:, 1:]
        found, expected = compiled(q, q[1], np.int64(i), np.int64(i + 1)), function(x, x[1], i, i + 1)
        for ours, theirs in zip((q, *found), (x, *expected)):
            assert ours.elastic or ours.qtype.storage == "float32"
            np.testing.assert_allclose(ours, theirs, atol=3e-4 * abs(theirs).max())
        assert_equal(values(cut), values(q)[:, 1:, 1:])
        found[0][0] = 1e5
        assert values(q).max() < 1e3


def test_a_compiled_view_across_blocks_is_never_stale(host):
    def inside(a):
        view = a[2:]
        a[:] = 1000
        return view.sum()

    def outside(a, view):
        a[:] = 1000
        return view.sum()

    for function, count in ((inside, 1), (outside, 2)):
        q = qa.quantize(np.ones(8), axis=0, block_size=4, elastic=True)
        assert qa.compile(function)(*(q, q[2:])[:count]) == pytest.approx(6000)


def test_codes_stay_within_the_storage(host):
    q = qa.quantize([3e38, -3e38, 0], "int4", elastic=True)
    q[2] = 3.4e38
    assert np.isfinite(values(q)).all() and q.codes.max() == limits("int4")[1]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_many_small_compiled_writes_are_rounded_once(device, layout):
    def function(a, i):
        for n in range(1, 9):
            a[1:, 2, n] += a[:-1, 3, n - 1] * 1.5
        a[i, 0] = a[0, 1] * 2
        return a[1], a[3] * 2

    q = qa.quantize(np.random.default_rng(0).normal(size=(5, 7, 10)), "int16", **layout)
    x, compiled, view = values(q), qa.compile(function, strict=True), q[1]
    found, expected = compiled(q, np.int64(2)), function(x, 2)
    np.testing.assert_allclose(q, x, atol=2 * steps_of(q).max())
    np.testing.assert_allclose(found, expected, atol=2 * steps_of(q).max())
    assert np.shares_memory(found[0], q) and q.elastic
    assert_equal(values(view), values(q)[1])
    assert str(compiled.explain(q, np.int64(2))).count("host") == 3


@pytest.mark.parametrize("wrapped", [lambda step: step, qa.compile], ids=["eager", "compiled"])
def test_adam_keeps_its_moments_in_arrays_like_the_weights(device, wrapped):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(64, 16)) * np.logspace(-2, 1, 16)).astype(np.float32)
    y, start = x @ rng.normal(size=(16, 4)).astype(np.float32), qa.quantize(rng.normal(size=(16, 4)), "int16")

    def step(w, m, v, t):
        g = x.T @ (x @ w - y)
        m += 0.1 * (g - m)
        v += 0.001 * (g * g - v)
        w -= 0.05 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)

    def trained(w, step):
        m, v = np.zeros_like(w), np.zeros_like(w)
        for t in range(1, 21):
            step(w, m, v, t)
        return w

    np.testing.assert_allclose(trained(start.copy(), wrapped(step)), trained(start.dequantize(), step), atol=5e-3)
