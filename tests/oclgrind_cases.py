"""Small, ragged work for each portable kernel, checked against NumPy. test_oclgrind.py runs it under Oclgrind."""

import sys
import warnings

import formats
import numpy as np
import pyopencl
import truth
from truth import F32, assert_equal, random_qarray, steps, values

import qarray as qa
from qarray import _devices
from qarray.cl import tuning
from qarray.cl.runtime.pool import Lease


def maps(rng):
    x, qtype = rng.normal(size=(3, 37)).astype(F32), truth.random_qtype(rng, "uint8", (3, 37), 1, 5)
    a = qa.quantize(x, qtype)
    assert_equal(a.codes, truth.quantized(x, qtype))
    b, qtype = random_qarray(rng, "int16", (37, 3), 0).T[::-1], qa.QType("int8", 0.1, 3)
    assert_equal(qa.add(a, b, qtype=qtype).codes, truth.quantized(values(a) + values(b), qtype, "acl"))


def scans(rng):
    for shape, axis in (((2, 8300), 1), ((70, 9), 0), ((9, 3), 0)):
        q = random_qarray(rng, "uint8", shape)
        assert_equal(values(np.cumsum(q, axis)), np.cumsum(steps(q), axis).astype(F32) * q.scale)


def scatters(rng):
    x, _devices.TINY = rng.integers(-99, 99, (7, 37)), 50  # so that this mask is a large one
    q, mask = qa.quantize(x), rng.random(x.shape) < 0.5
    assert_equal(q[mask].codes, x[mask])
    for key in (mask, np.array([6, 0, 6])):
        q[key] = x[key] = rng.integers(-99, 99, x[key].shape)
        assert_equal(q.codes, x)


def counts(rng):
    for storage in ("int4", "uint8"):
        q = random_qarray(rng, storage, (15, 43))[:, 2:]
        assert_equal(np.unique_counts(q).counts, np.unique_counts(values(q)).counts)
    for storage in ("uint8", "int16"):
        q = random_qarray(rng, storage, (2, 37))
        assert_equal(np.argsort(q), np.argsort(q.codes, stable=True))


def vector_products(rng):
    a, x = random_qarray(rng, "uint8", (5, 37)), random_qarray(rng, "int8", (37,))
    assert_equal((a @ x).codes, steps(a) @ steps(x))
    assert_equal((x @ a.T.copy()).codes, steps(a) @ steps(x))


def single_bits(rng):
    a, bits = random_qarray(rng, "uint4", (3, 64)), rng.integers(0, 2, (21, 64))
    assert_equal((a @ qa.QArray(bits, 1, storage="uint1").T).codes, steps(a) @ bits.T)


def odd_rows(rng):
    q, grid = random_qarray(rng, "uint8", (3, 141))[:, 2:], qa.QType("int8", 0.1)
    assert_equal(qa.add(q, q[0], qtype=grid).codes, truth.quantized(values(q) + values(q)[0], grid, "acl"))


def nibbles(rng):
    x, qtype = rng.normal(size=(3, 48)).astype(F32), truth.random_qtype(rng, "int4", (3, 48), 0)
    q = qa.quantize(x, qtype)
    assert_equal(q.codes, truth.quantized(x, qtype))
    assert_equal(q[:, 1:-2].dequantize(), values(q)[:, 1:-2])


def shared_bytes(rng):
    """Odd rows make neighbouring work-items share bytes, and the last byte is half used."""
    x, qtype = rng.normal(size=(5, 37)).astype(F32), truth.random_qtype(rng, "int4", (5, 37), 0)
    q = qa.quantize(x, qtype)
    assert_equal(q.codes, truth.quantized(x, qtype))
    for key in (np.s_[:, :], np.s_[1:, 3:-2], np.s_[::-1, ::3]):
        q = random_qarray(rng, "uint4", (5, 37), 0)
        codes, view = q.codes.copy(), q[key]
        codes[key] = np.clip(2 * steps(view) + view.offset[:, None], 0, 15)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            view += view
            qa.synchronize()
        assert "saturated" in str(caught[0].message)
        assert_equal(q.codes, codes)


def other_formats(rng):
    """Codes that cross bytes and words, tables, and narrow scales."""
    for storage, scales in (("int3", "bfloat16"), ("nf4", "float8_e8m0fnu")):
        q, expected = formats.drawn(rng, storage, (5, 37), 1, 16, scale_dtype=scales)
        assert_equal(q.dequantize(), expected)
        if storage == "nf4":  # Oclgrind lacks the instruction that LLVM makes of a table's search
            continue
        written = qa.zeros(q.shape, q.qtype)
        with np.errstate(all="ignore"):
            written[...] = expected
        assert_equal(written.codes, q.codes)


def reductions(rng):
    for storage, shape, axis in [("int8", (3, 531), 1), ("uint4", (67, 19), 0), ("int8", (131, 131), None)]:
        q = random_qarray(rng, storage, shape)
        assert_equal(q.sum(axis), steps(q).sum(axis).astype(F32) * q.scale)


def rounds(rng):
    for n in (21, 531):
        q = random_qarray(rng, "int8", (3, n))
        powers = np.exp(values(q).astype(float))
        np.testing.assert_allclose(qa.nn.softmax(q, qtype="float32"), powers / powers.sum(1, keepdims=True), rtol=1e-5)


def selections(rng):
    for n, k in ((21, 21), (531, 5), (4131, 1027)):
        q = random_qarray(rng, "int8", (2, n))
        assert_equal(qa.topk(q, k).indices, np.argsort(-steps(q), kind="stable")[:, :k])


def sorts(rng):
    for shape in ((3, 21), (2, 1031), (1, 2053)):
        q = random_qarray(rng, "int8", shape)
        assert_equal(np.sort(q).codes, np.sort(q.codes))


def products(rng):
    a, b = random_qarray(rng, "uint8", (19, 19)), random_qarray(rng, "int4", (19, 21), 1)
    for left in (a, a[:3]):
        assert_equal((left @ b).codes, steps(left) @ steps(b))


def float_products(rng):
    across, down = random_qarray(rng, "int4", (37, 19), 0, 16), random_qarray(rng, "int8", (19, 37), 1, 32).T
    cases = [("reduction", 2, across), ("portable", 41, across), ("thin", 2, across), ("thin", 3, down)]
    for variant, rows, w in [*cases, ("panels", 7, across), ("panels", 7, down)]:
        x = rng.normal(size=(rows, 37)).astype(F32)
        expected = x.astype(float) @ values(w)
        with qa.options(variant=variant):
            np.testing.assert_allclose(x @ w, expected, atol=1e-5 * np.abs(expected).max())


def depthwise(rng):
    x, w = random_qarray(rng, "uint8", (1, 19, 4, 3)), random_qarray(rng, "int8", (19, 1, 3, 3))
    expected = truth.convolution(steps(x), steps(w), 19, padding=((1, 1), (1, 1)))
    assert_equal(qa.nn.conv2d(x, w, padding=1, groups=19).codes, expected)


def attention(rng):
    q, k = rng.normal(size=(2, 5, 19)).astype(F32), random_qarray(rng, "int8", (1, 131, 19), 1)
    mask, scale = rng.random((5, 131)) < 0.7, 1 / float(np.abs(values(k)).max())
    weights = np.exp(q @ values(k).mT.astype(float) * scale) * (mask & np.tri(5, 131, 126, bool))
    for variant in ("few", "many"):
        with qa.options(variant=variant):
            found = qa.nn.scaled_dot_product_attention(q, k, k, mask, is_causal="lower_right", scale=scale)
        np.testing.assert_allclose(found, weights / weights.sum(-1, keepdims=True) @ values(k), atol=1e-5 / scale)


def compiled(rng):
    def function(x, i, rows):
        x[i : i + 2] = x[rows] * 2
        return x[:i].max(0)

    ours, rows = rng.normal(size=(7, 11)).astype(F32), np.array([6, -7])
    theirs = ours.copy()
    assert_equal(qa.compile(function, strict=True)(ours, np.int64(5), rows), function(theirs, 5, rows))
    assert_equal(ours, theirs)


CASES = {
    case.__name__: case
    for case in (
        maps,
        odd_rows,
        single_bits,
        scans,
        scatters,
        counts,
        vector_products,
        nibbles,
        shared_bytes,
        reductions,
        rounds,
        selections,
        sorts,
        products,
        float_products,
        depthwise,
        attention,
        compiled,
        other_formats,
    )
}
# A stale reading of the counters only costs time, and all who mark them write the same.
MEANT_RACES = [
    ("PEEK(field) (slot->field)", "PEEK(field) atomic_add((global int *)&slot->field, 0)"),
    ("MARK(field) slot->field = 1", "MARK(field) atomic_max(&slot->field, 1)"),
]
FAULTS = {
    "overrun": ("i++) if (i < count)", "i++) if (i <= count)"),
    "race": ("atomic_or(word, ", "*word = *word | ("),
}


def allocate_exactly(backend):
    """The pool rounds sizes up, which would hide short overruns."""
    pool = backend._pool
    pool.take = lambda nbytes: Lease(pool._new(max(nbytes, 1), nbytes), nbytes)


def plant(changes):
    class Program(pyopencl.Program):
        def __init__(self, context, source=None):
            for right, wrong in changes if source else ():
                source = source.replace(right, wrong)
            super().__init__(context, source)

    pyopencl.Program = Program


def main(sizes, *names):
    """Runs the named cases with a tuning's sizes. The name of a fault plants it in every kernel."""
    (device,) = (device for device in qa.devices() if "Oclgrind" in device.name)
    backend = _devices.named(device)
    backend.tuning = getattr(tuning, sizes)
    backend.features |= {"cpu"}
    allocate_exactly(backend)
    plant([*MEANT_RACES, *(FAULTS[name] for name in FAULTS.keys() & names)])
    for name in (name for name in names if name not in FAULTS):
        print(f"case {name}", file=sys.stderr, flush=True)
        with qa.options(device=device, fallback="error"), qa.trace() as ran:
            CASES[name](np.random.default_rng(0))
        assert {event.device for event in ran.events} == {device}
        print(*{f"{event.op}:{event.variant}" for event in ran.events})


if __name__ == "__main__":
    main(*sys.argv[1:])
