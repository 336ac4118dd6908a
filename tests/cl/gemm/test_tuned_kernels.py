"""Every tile of every variant, and the thin float product, between guard bytes; and the tuning that picks them."""

import json

import numpy as np
import pytest
import truth
from children import python
from conftest import OPENCL
from guards import MARK, Guards
from truth import F32, assert_equal, on_grid, random_qarray, steps, values

import qarray as qa
from qarray import _devices
from qarray._engine import planning
from qarray._tools import tune as _tune
from qarray.cl import tuned
from qarray.cl.families import FAMILIES
from qarray.cl.float_gemm.family import FLOAT_GEMM
from qarray.cl.gemm.family import GEMM, dense
from qarray.cl.registry import ShapeClass

TILES = [
    (device, chosen)
    for device in OPENCL
    for variant in dense(_devices.named(device).features)
    for chosen in variant.choices(_devices.named(device).tuning)
]


@pytest.mark.parametrize(("name", "chosen"), TILES, ids=[f"{d}-{c.variant.name}-{tuple(c.tile)}" for d, c in TILES])
def test_every_tile_stays_inside_its_output(name, chosen, monkeypatch):
    monkeypatch.setattr(_devices.named(name), "tuned", dict.fromkeys(GEMM.classes, chosen.as_json))
    guards, rng, grid = Guards(name, monkeypatch), np.random.default_rng(0), qa.QType("uint8", 0.75, 128)
    # On a GPU, more tiles than stay on it at once.
    many = (2100, 272, 4100) if name.startswith("gpu") else (101, 2100, 530)
    with qa.options(device=name, variant=chosen.variant.name), qa.trace() as ran:
        for m, k, n in [(1, 1, 1), (7, 33, 17), (chosen.tile.rows + 1, 144, chosen.tile.columns - 1), many]:
            a, b = random_qarray(rng, "uint8", (m, k)), random_qarray(rng, "int8", (k, n), offset=False)
            exact = (steps(a).astype(float) @ steps(b)).astype(np.int64)
            assert_equal((a @ b).codes, exact)
            frame = on_grid(np.full((m + 4, n + 37), MARK, np.uint8), grid)
            qa.matmul(a, b, out=frame[2:-2, 18:-19])
            inside = np.clip(np.rint(exact.astype(F32) * (a.scale * b.scale / grid.scale)) + 128, 0, 255)
            assert_equal(frame.codes, np.pad(inside, ((2, 2), (18, 19)), constant_values=MARK))
        for channels, stride in [(16, (1, 1)), (48, (2, 3))]:
            x = random_qarray(rng, "uint8", (3, channels, 21, 19))
            w = random_qarray(rng, "int8", (70, channels, 3, 3), offset=False)
            expected = truth.convolution(steps(x), steps(w), stride=stride, padding=((1, 1), (1, 1)))
            assert_equal(qa.nn.conv2d(x, w, stride=stride, padding=1).codes, expected)
    assert {event.variant for event in ran.events if event.op in ("matmul", "conv2d")} == {chosen.variant.name}
    assert guards.are_whole()


def test_the_guards_notice_an_overrun(opencl, monkeypatch):
    guards = Guards(opencl, monkeypatch)
    q = qa.zeros(10, qa.QType("uint8", 1, 3))
    assert guards.are_whole()
    q._held = type(q._tensor)(q._tensor.codes._replace(shape=(11,)), q._tensor.grid)
    q[...] = 1
    assert not guards.are_whole()


@pytest.mark.parametrize("transposed", [False, True], ids=["across", "down"])
@pytest.mark.parametrize(
    ("storage", "block_size", "offset"),
    [("int8", None, False), ("uint8", 96, True), ("int4", 32, False), ("uint4", 64, True)],
)
def test_thin_float_products(opencl, monkeypatch, transposed, storage, block_size, offset):
    if not {"cpu", "mma"} & _devices.named(opencl).features:
        pytest.skip("no thin kernel for this device")
    guards, rng = Guards(opencl, monkeypatch), np.random.default_rng(0)
    more = [(17, 32, 96), (70, 1056, 288)] if opencl.startswith("gpu") else []
    for m, k, n in [(1, 32, 32), (1, 1120, 288), (2, 32, 8224), (5, 96, 96), (16, 1120, 224), *more]:
        summed, shape = (1, (n + 3, k)) if transposed else (0, (k, n))
        w = random_qarray(rng, storage, shape, summed if block_size else 1 - summed, block_size, offset)
        w, x = w.T if transposed else w, rng.normal(size=(m, k)).astype(F32)
        with qa.options(variant="thin"), qa.trace() as ran:
            found = x @ w
        expected = x.astype(float) @ values(w)
        assert "thin" in {event.variant for event in ran.events}
        np.testing.assert_allclose(found, expected, rtol=0, atol=3e-6 * np.abs(expected).max())
    assert guards.are_whole()


def test_thin_products_keep_small_values_beside_large_and_infinite_ones(device):
    w, x = qa.QArray(np.eye(32, dtype=np.int8), 1), np.zeros((2, 32), F32)
    x[0, :2], x[1, 0] = (1e30, 1.234567e-20), np.inf
    found = x @ w
    np.testing.assert_allclose(found[0], x[0], rtol=1e-6)
    assert found[1, 0] == np.inf and np.isnan(found[1, 1:]).all()


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_every_class_has_a_default_and_samples_of_its_own(family):
    for name, limit in family.classes.items():
        assert {family.class_of(m, n) for m, _, n in limit.samples} <= {name}
    for variant in family.variants:
        words = [word for names in variant.tiles.values() for word in names]
        assert len(words) == len(set(words)) and set(words) <= {*family.classes, "*"}
    assert not family.variants[-1].needs and not family.variants[-1].tiles


@pytest.mark.parametrize("name", OPENCL[:1])
def test_tuning_is_saved_and_used(name, monkeypatch, tmp_path):
    backend, path = _devices.named(name), tmp_path / "new" / "tuning.json"
    monkeypatch.setenv("QARRAY_TUNING", str(path))
    monkeypatch.setattr(backend, "tuned", {})
    small = ShapeClass(((3, 64, 64),))
    families = GEMM._replace(classes={"thin": small}), FLOAT_GEMM._replace(classes={"float vector": small})
    monkeypatch.setattr(_tune, "FAMILIES", (*families, FAMILIES[-1]))
    monkeypatch.setattr(_tune, "GEMM", families[0])
    monkeypatch.setattr(_tune, "_ROUNDS", 1)
    assert str(path) in list(_tune.tune(name))[-1]
    planning.forget()
    ((key, saved),) = json.loads(path.read_text()).items()
    assert saved["float vector"][0] in [variant.name for variant in FLOAT_GEMM.variants]
    assert saved["thin"] in [chosen.as_json for variant in GEMM.variants for chosen in variant.choices(backend.tuning)]

    using = f"""import qarray as qa
q = qa.quantize([[1, 2], [3, 4]])
with qa.options(device={str(name)!r}), qa.trace() as ran: q @ q.T
print(ran.events[-1].variant)"""
    path.write_text(json.dumps({key: {"thin": ["portable", *backend.tuning.portable], "large": "nonsense"}}))
    assert python("-c", using).strip() == "portable"
    path.write_text("{")
    assert tuned.tuned_for(backend.device) == {}
