import sys

import numpy as np
import pytest
from pages import Page

import qarray as qa

RNG = np.random.default_rng(0)
FIELD, NOISE = RNG.normal(280, 5, (40, 64)), RNG.normal(size=(40, 64))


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
    [(abs, {"tolerance": 0}, "tolerance"), (lambda x: None, {}, "nothing to compare"), (RNG.permutation, {}, "random")],
)
def test_errors(function, options, words):
    with pytest.raises(ValueError, match=words):
        qa.advise(function, NOISE, **options)
