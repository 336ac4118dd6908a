"""The search for scales, and rounding with error feedback."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from truth import F32

import qarray as qa
from qarray._base import notices

BLOCKS = {"axis": 1, "block_size": 32}


def errors(x, q):
    return np.square(np.asarray(q, float) - x).reshape(len(x), -1).sum(1)


def test_the_search_comes_close_to_trying_every_scale(device):
    x = np.random.default_rng(0).standard_t(5, (61, 32)).astype(F32)
    scales = (abs(x).max(1) / np.linspace(5, 12, 3000)[:, None])[..., None]
    best = np.min([np.square(np.rint(x / s).clip(-8, 7) * s - x).sum(-1).min(0) for s in (scales, -scales)], 0)
    q = qa.quantize(x, "int4", method="search", **BLOCKS)
    assert errors(x, q).sum() < 1.005 * best.sum() < 0.9 * errors(x, qa.quantize(x, "int4", **BLOCKS)).sum()
    assert q.codes.min() == -8 and q.scale.min() < 0 < q.scale.max() and q.nbytes == x.size // 2 + 4 * len(x)


@pytest.mark.parametrize("layout", [{"axis": 0}, BLOCKS, {"axis": 1, "block_size": 50}])
@pytest.mark.parametrize(
    "qtype",
    [
        *({"storage": name} for name in ("int2", "uint3", "int8", "nf4", "float4_e2m1fn", "float8_e4m3fn")),
        {"storage": "uint4", "include_zero": False, "scale_dtype": "bfloat16"},
        {"storage": "int4", "missing": True, "scale_dtype": "float8_e8m0fnu"},
        {"storage": "uint4", "symmetric": True, "elastic": True},
    ],
    ids=str,
)
def test_the_search_is_never_worse_than_the_range(host, qtype, layout):
    rng, qtype = np.random.default_rng(0), qa.QType(**qtype, **layout)
    x = (rng.standard_t(4, (9, 330)) * 10.0 ** rng.uniform(-20, 20, (9, 1))).astype(F32)
    x[0], x[1] = 0, 7
    found, usual = (errors(x, qa.quantize(x, qtype, method=method)) for method in ("search", "minmax"))
    assert (found <= usual * 1.0001 + 1e-9).all() and found[0] == 0 and (found[2:] < usual[2:]).any()


def test_bad_values_are_refused(host):
    with pytest.raises(ValueError, match="holds nan"):
        qa.quantize([1, np.nan], "int4", method="search")
    assert np.isnan(qa.quantize([1, np.nan], "int4", method="search", missing=True)).tolist() == [False, True]
    assert qa.quantize(np.ones((0, 32)), "q4_0", method="search").shape == (0, 32)


def layer(rng, rows=24, depth=150):
    mixing = rng.normal(size=(depth, depth)) * np.geomspace(1, 0.02, depth)[:, None] * rng.uniform(0.1, 3, depth)
    return rng.normal(size=(rows, depth)).astype(F32), *(rng.normal(size=(2, 900, depth)) @ mixing).astype(F32)


@pytest.mark.parametrize("qtype", ["q4_0", "q4_1", "iq4_nl", "mxfp4", qa.QType("uint3", axis=0)], ids=str)
def test_inputs_lower_the_error_on_other_inputs(host, qtype):
    w, seen, unseen = layer(np.random.default_rng(0))
    how = [{"method": "search"}, {"method": "search", "inputs": seen}, {"method": "gptq", "inputs": seen}]
    plain, weighted, fed = (np.linalg.norm(unseen @ (np.asarray(qa.quantize(w, qtype, **x)) - w).T) for x in how)
    assert fed < 0.8 * weighted and (weighted < plain or qtype == "mxfp4")  # its scales have few values to choose from


def test_error_feedback_is_the_published_algorithm(host):
    """The optimal brain surgeon's update, with the inverse of the remaining inputs' moments at each step."""
    w, x, _ = layer(np.random.default_rng(1), depth=70)
    moments, moved, codes = x.T.astype(float) @ x, w.astype(float), np.zeros(w.shape)
    moments += 0.01 * np.diag(moments).mean() * np.eye(70)
    order = np.argsort(-np.diag(moments))
    for i, k in enumerate(order):
        inverse = np.linalg.inv(moments[np.ix_(order[i:], order[i:])])[0]
        codes[:, k] = np.rint(moved[:, k] / 0.375).clip(-8, 7)
        moved[:, order[i:]] -= np.outer(moved[:, k] - 0.375 * codes[:, k], inverse / inverse[0])
    assert_array_equal(qa.quantize(w, "int4", scale=0.375, method="gptq", inputs=x).codes, codes)
    batches = iter(x.reshape(3, 2, -1, 70))
    assert_array_equal(qa.quantize(w.T, "int4", scale=0.375, method="gptq", inputs=batches).codes, codes.T)


def test_which_axis_of_a_square_meets_the_inputs(host):
    w, x, _ = layer(np.random.default_rng(0), 64, 64)
    for options, axis in (({}, 0), ({"axis": 0}, 1), ({"axis": 1}, 0), (BLOCKS, 1)):
        found = [
            qa.quantize(w, "int4", method="gptq", inputs=x, input_axis=i, **options) for i in (None, axis, 1 - axis)
        ]
        assert np.array_equal(found[0], found[1]) and not np.array_equal(found[0], found[2])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "need inputs"),
        ({"inputs": np.ones((5, 7))}, "7 features, which is neither axis"),
        ({"inputs": np.zeros((5, 3))}, "other than zero"),
        ({"inputs": [[1, 2, np.inf]]}, "must be finite"),
        ({"inputs": np.ones(3), "method": "mse"}, "inputs belong to"),
    ],
)
def test_bad_inputs(host, options, cause):
    with pytest.raises(ValueError, match=cause):
        qa.quantize(np.ones((3, 4)), "int4", **{"method": "gptq"} | options)


def test_only_a_long_fit_shows_its_progress(host, capsys, monkeypatch):
    w, x, _ = layer(np.random.default_rng(0))
    for patience in (1e9, 0):
        monkeypatch.setattr(notices, "PATIENCE", patience)
        qa.quantize(w, "q4_0", method="gptq", inputs=x)
        shown = capsys.readouterr().err
        assert ("Searching" in shown) == ("Rounding" in shown) == (patience == 0)
