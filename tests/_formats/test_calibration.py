import pickle

import numpy as np
import pytest
from truth import F32, assert_equal, values

import qarray as qa

pytestmark = pytest.mark.usefixtures("host")

TAILS = (np.random.default_rng(0).laplace(size=(60000, 3)) * [1, 10, 0.01] + [0, 5, 0]).astype(F32)


def error(qtype, x=TAILS):
    return np.square(values(qa.quantize(x, qtype)) - x).mean(0)


def calibrated(qtype, method, batches=7, **options):
    calibrator = qa.Calibrator(qtype, method, **options)
    for batch in np.array_split(TAILS[np.argsort(abs(TAILS[:, 0]))], batches):
        calibrator.update(batch)
    return calibrator


@pytest.mark.parametrize("qtype", ["uint8", "int8", "int32", qa.QType("uint16", axis=1)], ids=str)
def test_minmax_in_batches_is_minmax_at_once(qtype):
    assert calibrated(qtype, "minmax").qtype == qa.quantize(TAILS, qtype).qtype


def test_percentile():
    symmetric = qa.quantize(TAILS, "int8", axis=1, method="percentile", percentile=99).qtype
    np.testing.assert_allclose(symmetric.scale * 127, np.percentile(abs(TAILS), 99, axis=0), rtol=1e-5)
    asymmetric = qa.quantize(TAILS, "uint8", axis=1, method="percentile", percentile=99).qtype
    np.testing.assert_allclose(asymmetric.scale * 255, np.ptp(np.percentile(TAILS, [1, 99], axis=0), 0), rtol=1e-5)
    for exact in (symmetric, asymmetric):
        binned = calibrated(qa.QType(exact.storage, axis=1), "percentile", percentile=99).qtype
        np.testing.assert_allclose(binned.scale, exact.scale, rtol=0.01)


def test_a_percentile_of_sparse_data_keeps_what_there_is():
    x = np.r_[np.zeros(10**5), 0.001]
    assert values(qa.quantize(x, method="percentile"))[-1] == pytest.approx(0.001)


@pytest.mark.parametrize("storage", ["int8", "uint8"])
def test_mse_comes_near_the_best_scale(storage):
    wanted = qa.QType(storage, axis=1)
    plain = qa.quantize(TAILS, wanted).qtype
    shrunk = [qa.QType(storage, plain.scale * share, plain.offset, axis=1) for share in np.linspace(0.7, 1, 31)]
    best = np.min([error(qtype) for qtype in shrunk], 0)
    assert (best < 0.98 * error(plain)).any()
    assert (error(qa.quantize(TAILS, wanted, method="mse").qtype) < best * 1.02).all()
    assert (error(calibrated(wanted, "mse").qtype) < best * 1.03).all()


def test_methods_per_block():
    x = TAILS[:70]
    blocks = qa.QType("int8", axis=0, block_size=32)
    assert qa.quantize(x, blocks, method="percentile", percentile=100).qtype == qa.quantize(x, blocks).qtype
    assert (error(qa.quantize(x, blocks, method="mse").qtype, x) <= error(blocks, x)).all()


def test_memory_is_fixed_and_batching_does_not_matter():
    few, many = calibrated("uint8", "mse", 1), calibrated("uint8", "mse", 200)
    assert few.qtype == many.qtype
    arrays = [[x.nbytes for x in vars(c._seen).values()] for c in (few, many)]
    assert_equal(*arrays)
    assert pickle.loads(pickle.dumps(many)).update(TAILS).qtype == few.update(TAILS).qtype


def test_refusals_leave_the_calibrator_as_it_was():
    calibrator = qa.Calibrator(qa.QType("int8", axis=1), "percentile")
    with pytest.raises(ValueError, match="no values"):
        _ = calibrator.qtype
    before = calibrator.update(TAILS).qtype
    with pytest.raises(ValueError, match=r"index \(0, 1\)"):
        calibrator.update([[1e9, np.nan, 0]])
    with pytest.raises(ValueError, match="2 entries on axis 1"):
        calibrator.update([[1e9, 0]])
    assert calibrator.qtype == before
    with pytest.raises(ValueError, match="already has a scale"):
        qa.Calibrator(before)
    with pytest.raises(ValueError, match="percentile must"):
        qa.quantize([1], method="percentile", percentile=0.999)


@pytest.mark.parametrize("percentile", [50.5, 99, 99.99, 100])
@pytest.mark.parametrize("kind", ["normal", "sorted", "ties", "gaps"])
def test_the_percentile_of_a_large_tensor(host, kind, percentile):
    x = np.random.default_rng(0).normal(size=600_001).astype(np.float32)
    x = {"normal": x, "sorted": np.sort(x), "ties": x.round(), "gaps": np.where(x > 1, np.nan, x)}[kind]
    q = qa.quantize(x, method="percentile", percentile=percentile, missing=True)
    np.testing.assert_allclose(127 * q.scale, np.nanpercentile(abs(x).astype(float), percentile), rtol=3e-7)
