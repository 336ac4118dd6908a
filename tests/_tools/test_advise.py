import dataclasses
import sys

import numpy as np
import pytest
from pages import Page

import qarray as qa

FIELD, NOISE = np.random.default_rng(0).normal(280, 5, (40, 64)), np.random.default_rng(1).normal(size=(40, 64))


def error_with(function, inputs, qtypes):
    truth = function(*inputs)
    found = function(*(x if qtype is None else qa.quantize(x, qtype) for x, qtype in zip(inputs, qtypes)))
    return np.sqrt(np.mean((np.asarray(found) - truth) ** 2)) / truth.std()


def mixed(field, noise, weight):
    total = field + noise * weight
    scaled = total * 2
    return scaled - field * 1.9


@pytest.mark.parametrize("tolerance", [0.3, 0.01, 1e-9])
def test_the_advice_meets_the_tolerance_and_nothing_smaller_does(host, tolerance):
    inputs = FIELD, NOISE, 0.01
    advice = qa.advise(mixed, *inputs, tolerance=tolerance)
    assert (
        error_with(mixed, inputs, advice.qtypes) == pytest.approx(advice.error, abs=1e-9) and advice.error <= tolerance
    )
    assert advice.qtypes[2] is None
    for i, row in enumerate(advice.trials.values()):
        for trial in row[: [x.qtype for x in row].index(advice.qtypes[i])]:
            smaller = [trial.qtype if j == i else x for j, x in enumerate(advice.qtypes)]
            assert trial.error > tolerance or error_with(mixed, inputs, smaller) > tolerance


def test_it_names_the_line_that_loses_accuracy(host):
    def cancelling(field):
        scaled = field * 2
        return scaled - field * 1.9 - field.astype(np.float32) ** 2 / 5600  # <b>cancels</b>

    before = sys.gettrace()
    advice = qa.advise(cancelling, FIELD)
    assert advice.lines[0].line == cancelling.__code__.co_firstlineno + 2 and sys.gettrace() is before
    assert "return scaled - field" in str(advice) and "<b>cancels</b>" in Page(advice).text


def test_it_names_a_line_whose_small_losses_add_up(host):
    def warm(field):
        for _ in range(50):
            field += np.abs(NOISE) * 0.05
        return field

    storages = [qa.QType(name, elastic=True, include_zero=False) for name in ("int8", "int16")]
    (loss,) = qa.advise(warm, FIELD, storages=storages).lines
    assert loss.source.startswith("field +=") and loss.after > loss.before


def test_written_inputs_are_elastic_and_the_originals_untouched(host):
    def grow(x):
        x *= 10

    x = np.where(NOISE > 2, np.nan, NOISE)
    before = x.copy()
    (qtype,) = qa.advise(grow, x, tolerance=0.02).qtypes
    assert (qtype.storage, qtype.elastic, qtype.missing) == ("int8", True, -128)
    assert np.array_equal(x, before, equal_nan=True)
    advice = qa.advise(grow, NOISE, storages=[qa.QType("int8", elastic=False), "float16"])
    assert advice.qtypes == (qa.QType("float16"),) and "saturated" in advice.lines[0].warning


def test_an_input_that_must_be_an_ndarray_stays_one(host):
    advice = qa.advise(lambda x: x.view(np.int64) * 1.0, NOISE)
    assert advice.qtypes == (None,) and "AttributeError" in str(advice)


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [(abs, {"tolerance": 0}, "tolerance"), (lambda x: None, {}, "nothing to compare")],
)
def test_errors(function, options, words):
    with pytest.raises(ValueError, match=words):
        qa.advise(function, NOISE, **options)


def test_a_random_function_is_refused(rng):
    with pytest.raises(ValueError, match="random"):
        qa.advise(rng.permutation, NOISE)


def test_weights_in_a_list_are_advised_on(host, rng):
    def forward(x, layers):
        for w, bias in layers:
            x = np.tanh(x @ w + bias)
        return x

    layers = [(rng.normal(size=(64, 64)) / 8, rng.normal(size=64)) for _ in range(3)]
    advice = qa.advise(forward, NOISE, layers, tolerance=0.02)
    assert list(advice.trials) == ["x", *(f"layers[{i}][{j}]" for i in range(3) for j in range(2))]
    x, small = advice.quantize(NOISE, layers)
    assert [[q.qtype.storage for q in pair] for pair in small] == [[t.storage for t in x] for x in advice.qtypes[1]]
    assert advice.nbytes == x.nbytes + sum(q.nbytes for pair in small for q in pair)
    truth = forward(NOISE, layers)
    error = np.sqrt(np.mean((np.asarray(forward(x, small)) - truth) ** 2)) / truth.std()
    assert error == pytest.approx(advice.error, rel=1e-4) and error <= 0.02 and type(layers[0][0]) is np.ndarray
    assert [loss.source for loss in advice.lines] == ["x = np.tanh(x @ w + bias)"]
    assert "layers[2][1]" in repr(advice) and "Every storage that was tried" in Page(advice).text
    with pytest.raises(ValueError, match="input 1 is not nested as"):
        advice.quantize(NOISE, NOISE.copy())
    with pytest.raises(TypeError, match="for 2 inputs; got 1"):
        advice.quantize(NOISE)


def test_arrays_are_found_in_objects_and_followed_into_results(host):
    @dataclasses.dataclass
    class Result:
        y: np.ndarray

    class Network:
        def __init__(self):
            self.parts, self.tied, self.me, self.name = {"w": NOISE, "state": qa.quantize(FIELD)}, NOISE, self, "net"

    def step(model):
        assert model.tied is model.parts["w"]
        model.parts["state"] = model.parts["state"] * 2
        return Result(model.tied * 3)

    advice = qa.advise(step, Network(), storages=["int4", "int8", "int16"], tolerance=0.02)
    assert list(advice.trials) == ["model.parts['w']", "model.parts['state']"]
    assert all(row[0].error > 0.1 for row in advice.trials.values())
    assert advice.qtypes[0]["tied"] == advice.qtypes[0]["parts"]["w"] == qa.QType("int8")


def test_the_variables_of_a_dataset_are_advised_on(host):
    data = pytest.importorskip("xarray").Dataset({"t": (("y", "x"), FIELD), "u": (("y", "x"), NOISE)})
    advice = qa.advise(lambda d: d.t * d.u, data, storages=["int4", "int16"])
    assert advice.qtypes == (dict.fromkeys("tu", qa.QType("int16")),) and advice.error > 0
    assert isinstance(advice.quantize(data)[0].t.data, qa.QArray) and type(data.t.data) is np.ndarray
