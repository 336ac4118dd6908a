"""`quantize_model`, against the float network, ONNX Runtime's quantizer, and ONNX Runtime's run of the export."""

import numpy as np
import pytest

import qarray as qa
from qarray import nn

pytest.importorskip("onnxruntime")
import onnx
import onnx_models as models
import onnxruntime

f32 = np.float32
IMAGES = np.random.default_rng(0).normal(size=(5, 16, 3, 12, 12)).astype(f32)
TOKENS = np.random.default_rng(1).normal(size=(5, 8, 7, 16)).astype(f32)
B = models.Builder()
FILTERS, DENSE = [B.normal(8, 3, 3, 3), B.normal(8, 8, 3, 3), B.normal(8, 8, 3, 3)], B.normal(5, 8)


@pytest.fixture(autouse=True)
def on_numpy():
    with qa.options(device="numpy"):
        yield


def sqnr(expected, found):
    assert expected.shape == found.shape
    return 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(expected - np.asarray(found)))


def chain(x, filters=FILTERS, bias=None):
    for w in filters:
        x = np.maximum(nn.conv2d(x, w, bias, padding=1), 0)
    return nn.linear(x.mean(axis=(2, 3)), DENSE)


def exported(model, x, folder):
    model.save(path := folder / "saved.onnx")
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_array_equal(qa.load_model(path)(x), model(x))
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.x64quantprecision", str(int(not models.is_exact_here())))
    return onnxruntime.InferenceSession(path, settings).run(None, {model.inputs[0].name: x})[0]


@pytest.mark.parametrize(("make", "data"), [(models.convolutional, IMAGES), (models.encoder, TOKENS)])
def test_a_file_is_as_close_as_by_quantize_static(make, data, tmp_path):
    path, x = make(tmp_path / "f.onnx"), data[4]
    model, expected = qa.quantize_model(path, ({"x": x} for x in data[:4])), models.run(path, {"x": x}).popitem()[1]
    theirs = models.run(models.static(path, tmp_path / "q.onnx", data[:4]), {"x": x}).popitem()[1]
    assert sqnr(expected, model(x)) >= max(sqnr(expected, theirs), 25)
    np.testing.assert_allclose(exported(model, x, tmp_path), model(x), atol=0.02 * expected.std())
    assert "BatchNormalization" not in repr(model) and not model.explain(x).runs_python
    assert all(x.constants[0].storage == "int8" for x in model.layers if x.operator in ("Conv", "Gemm"))


def channels_last(x):
    x = nn.conv2d(x.transpose(0, 2, 3, 1), FILTERS[0], stride=2, padding="same", layout="NHWC")
    x = nn.max_pool2d(np.clip(x, 0, 6), 2, layout="NHWC")
    return nn.avg_pool2d(nn.conv2d(x, FILTERS[1], padding=1, activation="relu", layout="NHWC"), 2, 1, layout="NHWC")


def written_out(x):
    x = (nn.conv2d(x, FILTERS[0]) - DENSE[0, :, None, None]) / 1.5 * DENSE[1, :, None, None] + 0.25
    x += nn.silu(nn.conv2d(x, FILTERS[1][:, :2], groups=4, dilation=2, padding=2))
    x = nn.conv_transpose2d(
        np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)]), FILTERS[2], stride=2, padding=1, output_padding=1
    )
    x = np.concatenate([nn.leaky_relu(x[:, :4, ::-2, 3]), np.where(x > 0, x, np.exp(x))[:, 4:, 1::2, 0]], 1)
    return x.reshape(len(x), -1)[..., :8].dot(DENSE.T)


def attention(x, w=B.normal(48, 16), out=B.normal(16, 16)):  # noqa: B008
    n, t, _ = x.shape
    q, k, v = (y.reshape(n, t, 2, 8).swapaxes(1, 2) for y in np.split(nn.linear(nn.layer_norm(x, 16), w), 3, -1))
    y = nn.scaled_dot_product_attention(q, k, v, is_causal=True).swapaxes(1, 2).reshape(n, t, 16)
    return nn.softmax(nn.rms_norm(x + nn.gelu(y @ out), 16)).std(axis=1)


@pytest.mark.parametrize("function", [chain, qa.compile(chain), channels_last, written_out, attention])
def test_a_function(function, tmp_path):
    data = TOKENS if function is attention else IMAGES
    model, x = qa.quantize_model(function, iter(data[:4])), data[4, :5]
    assert sqnr(function(x), model(x)) > 27
    assert sqnr(np.asarray(model(x)), exported(model, x, tmp_path) + 1e-6) > 45
    unchanged = qa.quantize_model(function, data[0], weights="float32", activations="float32")
    np.testing.assert_allclose(unchanged(x), function(x), atol=1e-5)
    assert [x.name for x in unchanged.layers] == [x.name for x in model.layers][: len(unchanged.layers)]


@pytest.mark.parametrize(("low", "high"), [(0, None), (0, 6), (-1, 1), (1, 3), (None, -2)])
def test_no_codes_are_spent_on_what_a_clip_discards_from_a_sum(low, high, tmp_path):
    """Channels go far past the clip in one term, the other, or both. In the last, a term undoes the other."""
    far = -300 if high is None else 300 if low is None else 300 * (-1) ** np.arange(8)
    biases = f32([[1, 0, 1, 1, 0, 0, 0, 0], [0, 1, 1, 1, 0, 0, 0, 0]] * np.array(far) + [[0] * 7 + [-4], [0] * 7 + [4]])

    def function(x):
        a, b = (nn.conv2d(x, w, bias) for w, bias in zip((FILTERS[0], FILTERS[0][::-1]), biases))
        return nn.conv2d(np.clip(a + b, low, high), np.eye(8, dtype=f32)[..., None, None])

    model, x = qa.quantize_model(function, list(IMAGES)), IMAGES[0]
    for found in (model(x), exported(model, x, tmp_path)):
        np.testing.assert_allclose(found, function(x), atol=0.15)


@pytest.mark.parametrize("is_sum", [False, True])
@pytest.mark.parametrize("move", [lambda a: nn.max_pool2d(a, 2), lambda a: a.transpose(0, 2, 3, 1)[:, ::2]])
def test_nor_where_moves_come_before_the_clip(move, is_sum):
    def function(x):
        a = move(nn.conv2d(x, FILTERS[0], f32([-300] + [0] * 7)))
        return np.maximum(a + move(nn.conv2d(x, FILTERS[0][::-1])) if is_sum else a, 0)

    np.testing.assert_allclose(qa.quantize_model(function, list(IMAGES))(IMAGES[0]), function(IMAGES[0]), atol=0.15)


@pytest.mark.parametrize("move", [lambda a: a, lambda a: a[..., ::-1]])
def test_a_term_that_is_read_elsewhere_keeps_its_range(move):
    def function(x):
        a = nn.conv2d(x, FILTERS[0], np.full(8, -20, f32))
        return np.maximum(move(a) + nn.conv2d(x, FILTERS[0][::-1]), 0) + np.tanh(a / 20)

    np.testing.assert_allclose(qa.quantize_model(function, list(IMAGES))(IMAGES[0]), function(IMAGES[0]), atol=0.05)


def test_a_ruined_network_is_reported():
    def function(x):
        return chain(x, [FILTERS[0] * gains[:, None, None, None], FILTERS[1] / gains[:, None, None]])

    gains = f32([1000] + [1] * 7)
    with pytest.warns(qa.RangeWarning, match="far from the float one.*sensitivity") as caught:
        model = qa.quantize_model(function, list(IMAGES))
    error = 10 ** (-sqnr(function(IMAGES[-1]), model(IMAGES[-1])) / 20)
    assert caught[0].filename == __file__ and f"is {error:.0%} of" in str(caught[0].message)
    mended = qa.quantize_model(function, list(IMAGES), weights="int16", activations="int16")
    assert sqnr(function(IMAGES[0]), mended(IMAGES[0])) > 25


def test_lengths_that_differ_between_batches_stay_free():
    def function(x):
        return (x @ FILTERS[1].reshape(16, -1)).reshape(*x.shape[:2], 4, 9).reshape(len(x), -1)

    x = TOKENS[2, :3, :2]
    assert sqnr(function(x), qa.quantize_model(function, [TOKENS[0], TOKENS[1, :, :5]])(x)) > 30


def test_a_function_that_needs_its_batch_size_keeps_it():
    def function(x):
        return x[:, 0] @ FILTERS[1].reshape(16, -1) + np.arange(len(x))[:, None]

    model = qa.quantize_model(function, [TOKENS[0]])
    assert model.inputs[0].shape == (8, 7, 16) and sqnr(function(TOKENS[1]), model(TOKENS[1])) > 30


@pytest.mark.parametrize("method", ["minmax", "mse", "percentile", "search", "gptq"])
def test_no_weight_has_the_code_that_runtimes_forbid(method):
    w, x = np.random.default_rng(0).laplace(size=(16, 200)).astype(f32), IMAGES[0].reshape(16, -1)[:, :200]
    w[:, 0] = -14
    model = qa.quantize_model(lambda x: nn.linear(x, w), [x], method=method)
    weights = model.layers[1].constants[0]
    assert weights.codes.min() == -127 and weights.qtype.scale.min() > 0 and not weights.qtype.offset.any()


def test_gptq_helps_filters(tmp_path):
    smooth = IMAGES.cumsum(-1).cumsum(-2) / 6
    plain, better = (qa.quantize_model(chain, list(smooth[:4]), weights="int4", method=x) for x in ("search", "gptq"))
    x = smooth[4]
    assert sqnr(chain(x), better(x)) > sqnr(chain(x), plain(x)) + 1
    assert sqnr(np.asarray(better(x)), exported(better, x, tmp_path) + 1e-6) > 35


@pytest.mark.parametrize("size", [0, 1e-9])
def test_a_bias_beside_tiny_weights_is_kept(size):
    w, bias = DENSE * f32([[size], [1], [1], [1], [1]]), f32([3.21, 0, 0, 0, 0])
    model = qa.quantize_model(lambda x: nn.linear(x, w, bias), [x := TOKENS[0, :, 0, :8]])
    assert model.layers[1].constants[1].storage == "int32"
    np.testing.assert_allclose(model(x)[:, 0], 3.21, rtol=1e-5)


@pytest.mark.parametrize("planted", [0, 1])
@pytest.mark.parametrize("mend", ["int16", "float32"])
def test_sensitivity_names_an_imbalance_and_an_override_mends_it(planted, mend, tmp_path):
    filters = [w.copy() for w in FILTERS]
    filters[planted][2] *= 60
    filters[planted + 1][:, 2] /= 60
    function, x = lambda x: chain(x, filters), IMAGES[4]
    model = qa.quantize_model(function, list(IMAGES[:4]))
    for metric in (None, lambda a, b: np.corrcoef(a.ravel(), b.ravel())[0, 1], lambda a, b: qa.compare(a, b).sqnr_db):
        worst = model.sensitivity([x[:4]], metric)[0]
        assert worst.layer.name == f"conv_{planted}"
    overrides = {worst.layer.index: mend, f"conv_{planted + 1}": {"weights": mend}}
    mended = qa.quantize_model(function, list(IMAGES[:4]), overrides=overrides)
    assert sqnr(function(x), mended(x)) > max(sqnr(function(x), model(x)) + 8, 30)
    assert mended.layers[worst.layer.index].outputs[0].storage == mend
    assert sqnr(np.asarray(mended(x)), exported(mended, x, tmp_path) + 1e-6) > 45


def test_sensitivity_is_the_error_of_that_part_alone():
    found = qa.quantize_model(chain, [x := IMAGES[0]]).sensitivity([x])
    alone = qa.quantize_model(chain, [x], weights="float32", activations="float32", overrides={2: {"weights": "int8"}})
    row = next(row for row in found if row.layer.index == 2)
    assert -20 * np.log10(row.weights) == pytest.approx(sqnr(chain(x), alone(x)), abs=0.05)
    assert "conv_1" in repr(found) and "conv_1" in found._repr_html_()
    figure = pytest.importorskip("matplotlib.figure").Figure()
    assert row.weights in [bar.get_width() for bar in found.plot(figure.subplots()).patches]


def aliased(x):
    view = x[:, :1]
    view *= 0
    return chain(x)


@pytest.mark.parametrize(
    ("network", "batches", "options", "error", "words"),
    [
        (chain, [], {}, ValueError, "batches is empty"),
        (chain, [IMAGES[0], IMAGES[0] * np.nan], {}, ValueError, "NaN"),
        (chain, [IMAGES[0]], {"weights": "nf4"}, ValueError, "weights"),
        (chain, [IMAGES[0]], {"method": "best"}, ValueError, "method"),
        (chain, [IMAGES[0]], {"overrides": {"conv_9": "int16"}}, ValueError, "overrides names 'conv_9'"),
        (chain, [IMAGES[0]], {"overrides": {1: {"bias": "int16"}}}, ValueError, "bias"),
        (np.tanh, [IMAGES[0]], {}, ValueError, "nothing to quantize"),
        (lambda x: chain(np.sort(x)), [IMAGES[0]], {}, TypeError, "sort"),
        (lambda x: chain(x) if x.max() > 0 else x, [IMAGES[0]], {}, TypeError, "a branch"),
        (aliased, [IMAGES[0]], {}, TypeError, "writes through views"),
        (3, [IMAGES[0]], {}, TypeError, "network must be"),
    ],
)
def test_bad_input(network, batches, options, error, words):
    with pytest.raises(error, match=words):
        qa.quantize_model(network, batches, **options)


def test_a_reader_may_fill_one_buffer_again():
    def reader(buffer):
        for gain in (10, 1):
            buffer[:] = TOKENS[0] * gain
            yield buffer

    w = models.Builder().normal(16, 4)
    model = qa.quantize_model(lambda x: x @ w, reader(np.empty_like(TOKENS[0])))
    assert sqnr(10 * TOKENS[0] @ w, model(10 * TOKENS[0])) > 35


@pytest.mark.parametrize("types", [{"weights": "int16", "activations": "int16"}, {"overrides": {"matmul_0": "int16"}}])
def test_onnx_runtime_keeps_the_bias_of_a_16_bit_layer(types, tmp_path):
    def function(x):
        return np.maximum(x @ w + 2, 0) @ DENSE.T

    x, w = abs(TOKENS[0, :, 0]) / 4, models.Builder().normal(16, 8) / 4
    assert sqnr(function(x), exported(qa.quantize_model(function, [x], **types), x, tmp_path)) > 35


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.concatenate([x[i : i + 64] @ DENSE.T for i in range(0, len(x), 64)]),
        lambda x: x @ DENSE.T / len(x),
    ],
)
def test_a_function_of_its_batch_size_refuses_another(function, rng):
    x = rng.normal(size=(128, 8)).astype(f32)
    model = qa.quantize_model(function, [x[:32]])
    assert sqnr(function(x[:32]), model(x[:32])) > 30
    with pytest.raises(ValueError, match="depend on its batch's size"):
        model(x)


@pytest.mark.parametrize("function", [lambda x: (DENSE @ x.T).T, lambda x: x @ DENSE[0], lambda x: DENSE[0] @ x.T])
def test_weights_may_be_on_the_left_or_a_vector(function):
    x = TOKENS[..., 0, :8].reshape(-1, 8)
    assert 25 < sqnr(function(x), qa.quantize_model(function, [x[:20], x[20:]])(x)) < 60


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 2, 1), (3, 2, 0), (5, 3, 1)])
def test_an_average_pool_that_hangs_over_the_edge(size, stride, padding, tmp_path):
    def function(x):
        x = nn.avg_pool2d(np.maximum(nn.conv2d(x, FILTERS[0], padding=1), 0), size, stride, padding, ceil_mode=True)
        return nn.conv2d(x, FILTERS[1], padding=1)

    model = qa.quantize_model(function, [x := IMAGES[0]])
    assert min(sqnr(function(x), found) for found in (model(x), exported(model, x, tmp_path))) > 30


@pytest.mark.parametrize(("side", "size", "stride", "pad"), [(4, 3, 2, 1), (8, 3, 2, 0), (5, 2, 2, 1), (9, 5, 3, 1)])
def test_such_a_pool_in_a_file_is_onnx_runtimes(side, size, stride, pad, tmp_path):
    window = f"kernel_shape={[size] * 2}, strides={[stride] * 2}, pads={[pad] * 4}, ceil_mode=1, count_include_pad=1"
    text = f"""<ir_version: 8, opset_import: ["": 17]>
        g (uint8[1, 3, {side}, {side}] x) => (uint8[1, 3, ?, ?] y, float[1, 3, ?, ?] t)
        <float s={{0.01}}, uint8 z={{9}}>
        {{d = DequantizeLinear(x, s, z) p = AveragePool<{window}>(d) y = QuantizeLinear(p, s, z)
          e = DequantizeLinear(x, s, z) t = Tanh(e)}}"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "pool.onnx")
    x = np.random.default_rng(0).integers(256, size=(1, 3, side, side), dtype=np.uint8)
    theirs = dict(zip("yt", onnxruntime.InferenceSession(path).run(None, {"x": x})))
    np.testing.assert_array_equal(qa.load_model(path)(x)[0].codes, theirs["y"])
    assert qa.load_model(path).compare(x, {"t": theirs["t"]}).first is None


def test_zeros_do_not_calibrate_and_nan_has_no_code(tmp_path):
    x = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32)
    with pytest.raises(ValueError, match="the batches are all zeros"):
        qa.quantize_model(lambda x: x @ np.ones((4, 2)), [x * 0, x * 0])
    model = qa.quantize_model(lambda x: x @ np.ones((4, 2)), [x * 0, x])
    x[3, 1] = np.nan
    model.save(tmp_path / "q.onnx")
    for each in (model, qa.load_model(tmp_path / "q.onnx")):
        with pytest.raises(ValueError, match="input 'input_0' holds NaN"):
            each(x)
