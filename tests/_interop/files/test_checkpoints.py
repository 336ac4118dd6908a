"""GPTQ, AWQ, compressed-tensors and float8 checkpoints, packed here one integer at a time; and folders of shards."""

import json

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from truth import F32

import qarray as qa

pytestmark = pytest.mark.usefixtures("host")
OUT, IN, GROUP = 96, 256, 64


def written(folder, tensors, config=None, name="model.safetensors"):
    header, data = {}, b""
    for key, x in tensors.items():
        names = {"float8_e4m3fn": "F8_E4M3", "bfloat16": "BF16", "float8_e8m0fnu": "F8_E8M0"}
        tag, shape, x = x if type(x) is tuple else (names.get(x.dtype.name), x.shape, x)
        tag = tag or f"{x.dtype.kind.upper()}{8 * x.itemsize}"
        header[key] = {"dtype": tag, "shape": shape, "data_offsets": [len(data), len(data) + x.nbytes]}
        data += x.tobytes()
    text = json.dumps(header).encode()
    (folder / name).write_bytes(len(text).to_bytes(8, "little") + text + data)
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}), "utf-8-sig")
    return folder / name


def words(codes, bits):
    """Each row as a stream of bits, in int32."""
    size = -(-codes.shape[1] * bits // 32) * 4
    streams = (sum(int(code) << i * bits for i, code in enumerate(row)) for row in codes)
    return np.array([np.frombuffer(stream.to_bytes(size, "little"), "<i4") for stream in streams])


def layer(bits, groups=None):
    rng, groups = np.random.default_rng(bits), np.arange(IN) // GROUP if groups is None else groups
    codes, zeros = rng.integers(0, 1 << bits, (OUT, IN)), rng.integers(0, 1 << bits, (OUT, IN // GROUP))
    scales = rng.uniform(0.01, 1, zeros.shape).astype(np.float16)
    return codes, zeros, scales, (codes - zeros[:, groups]).astype(F32) * scales[:, groups]


def only_weight(path, most_bits):
    ((name, q),) = qa.load(path).items()
    assert name == "fc.weight" and isinstance(q, qa.QArray) and 8 * q.nbytes <= most_bits * q.size
    return q


def gptq(bits, groups, lowered=1):
    codes, zeros, scales, values = layer(bits, groups)
    stored = {"qweight": words(codes, bits).T, "qzeros": words((zeros.T - lowered) % (1 << bits), bits)}
    return {f"fc.{k}": x for k, x in (stored | {"scales": scales.T, "g_idx": np.int32(groups)}).items()}, values


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq(tmp_path, bits, version):
    tensors, values = gptq(bits, np.arange(IN) // GROUP, version == "gptq")
    written(tmp_path, tensors, {"quant_method": "gptq", "checkpoint_format": version})
    assert_array_equal(only_weight(tmp_path, bits + 24 / GROUP), values)


def test_gptq_with_reordered_groups(tmp_path):
    tensors, values = gptq(4, np.random.default_rng(0).permutation(IN) // GROUP)
    with pytest.warns(UserWarning, match="a scale per weight"):
        assert_array_equal(only_weight(written(tmp_path, tensors, {"quant_method": "gptq"}), 28), values)
    tensors["fc.g_idx"][0] = 4
    with pytest.raises(ValueError, match="g_idx"):
        qa.load(written(tmp_path, tensors))


def test_what_only_the_configuration_tells_is_not_guessed_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="no config.json.*first version"):
        qa.load(written(tmp_path, gptq(4, np.arange(IN) // GROUP)[0]))
    tiles = {"fc.weight": np.ones((160, 256), ml_dtypes.float8_e4m3fn), "fc.weight_scale": np.ones((2, 2), F32)}
    mxfp6 = {"fc.weight_packed": np.ones((4, 48), np.uint8), "fc.weight_scale": np.ones((4, 2), np.uint8)}
    for tensors, cause in ((tiles, "160 weights make 2 groups"), (mxfp6, "neither MXFP4")):
        with pytest.warns(UserWarning, match=cause):
            assert list(qa.load(written(tmp_path, tensors))) == list(tensors)


def test_a_layer_has_the_tiles_of_its_own_group(tmp_path):
    tensors = {"fc.weight": np.ones((192, 192), ml_dtypes.float8_e4m3fn), "fc.weight_scale": F32([[1, 2], [3, 4]])}
    groups = {name: {"targets": [name], "weights": {"block_structure": [n, n]}} for name, n in (("a", 128), ("fc", 96))}
    path = written(tmp_path, tensors, {"quant_method": "compressed-tensors", "config_groups": groups})
    assert_array_equal(only_weight(path, 9), np.kron(tensors["fc.weight_scale"], np.ones((96, 96))))


def test_the_packed_zero_point_of_a_single_row(tmp_path):
    codes, zero = np.arange(8)[None] * 30, np.array([[57]])
    tensors = {"packed": words(codes, 8), "scale": F32([[2]]), "shape": np.array([1, 8]), "zero_point": words(zero, 8)}
    path = written(tmp_path, {f"fc.weight_{name}": x for name, x in tensors.items()})
    assert_array_equal(only_weight(path, 16), 2 * (codes - 57))


def test_awq(tmp_path):
    codes, zeros, scales, values = layer(4)
    order = np.arange(OUT).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    gemm = {"fc.qweight": words(codes.T[:, order], 4), "fc.qzeros": words(zeros.T[:, order], 4), "fc.scales": scales.T}
    assert_array_equal(only_weight(written(tmp_path, gemm), 4.4), values)
    gemv = {"fc.qweight": words(codes, 4), "fc.qzeros": words(zeros, 4), "fc.scales": np.pad(scales, ((0, 0), (0, 4)))}
    path = written(tmp_path, gemv, {"quant_method": "awq", "version": "GEMV", "group_size": GROUP})
    assert_array_equal(only_weight(path, 4.4), values)


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_of_integers(tmp_path, bits):
    codes, zeros, scales, values = layer(bits)
    tensors = {"packed": words(codes, bits), "scale": scales, "shape": np.array(codes.shape)}
    tensors["zero_point"] = words(zeros.T, bits).T
    path = written(tmp_path, {f"fc.weight_{name}": x for name, x in tensors.items()})
    assert_array_equal(only_weight(path, bits + 0.4), values)
    plain = {"fc.weight": np.int8(codes - 128), "fc.weight_scale": scales[:, :1].astype(ml_dtypes.bfloat16)}
    expected = plain["fc.weight"] * plain["fc.weight_scale"].astype(F32)
    assert_array_equal(only_weight(written(tmp_path, plain), 8.1), expected)


@pytest.mark.parametrize("scale_shape", [(), (1,), (200, 1), (2, 3)], ids=str)
def test_float8(tmp_path, scale_shape):
    rng = np.random.default_rng(0)
    w, scale = rng.normal(size=(200, 300)).astype(ml_dtypes.float8_e4m3fn), F32(rng.uniform(1, 2, scale_shape))
    tensors = {"fc.weight": w, "fc.weight_scale_inv": np.asarray(scale)}
    spread = scale.repeat(128, 0).repeat(128, 1)[:200, :300] if scale_shape == (2, 3) else scale
    path = written(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_array_equal(only_weight(path, 8.4), w.astype(F32) * spread)


def test_float4(tmp_path):
    rng = np.random.default_rng(0)
    codes, exponents = rng.integers(0, 16, (OUT, IN), np.uint8), rng.integers(120, 130, (OUT, IN // 32), np.uint8)
    tensors = {"fc.weight_packed": words(codes, 4).view(np.uint8), "fc.weight_scale": exponents}
    expected = codes.view(ml_dtypes.float4_e2m1fn).astype(F32) * 2.0 ** (exponents.repeat(32, 1) - 127.0)
    assert_array_equal(only_weight(written(tmp_path, tensors), 4.25), expected)


@pytest.mark.parametrize("config", [{"quant_method": "hqq"}, {"quant_method": "gptq", "checkpoint_format": "marlin"}])
def test_an_unknown_layout_is_left_with_a_warning(tmp_path, config):
    tensors, _ = gptq(4, np.arange(IN) // GROUP)
    with pytest.warns(UserWarning, match="as stored") as caught:
        assert list(qa.load(written(tmp_path, tensors, config))) == list(tensors)
    assert list(config.values())[-1] in str(caught[0].message)


def test_a_layer_that_spans_shards(tmp_path):
    tensors, values = gptq(4, np.arange(IN) // GROUP)
    names = {key: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, key in enumerate(tensors)}
    paths = [written(tmp_path, {k: x for k, x in tensors.items() if names[k] == n}, name=n) for n in {*names.values()}]
    (tmp_path / "quantize_config.json").write_text('{"bits": 4}')
    for path in (*paths, tmp_path):
        assert_array_equal(only_weight(path, 4.4), values)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    written(tmp_path, {"other": np.ones(1)}, name="consolidated.safetensors")
    for path in (index, tmp_path):
        assert_array_equal(only_weight(path, 4.4), values)
    paths[0].unlink()
    for path in (paths[1], index, tmp_path):
        with pytest.raises(ValueError, match=f"shard {paths[0].name} is missing"):
            qa.load(path)
    index.unlink()
    with pytest.raises(ValueError, match="several checkpoints"):
        qa.load(tmp_path)


def test_odd_types_cost_only_themselves(tmp_path):
    raw = np.uint8([0x21, 0x7F, 0xF8])
    tensors = {tag: (tag, [3], raw) for tag in ("F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2")}
    path = written(tmp_path, tensors | {"F4": ("F4", [2, 3], raw), "F6": ("F6_E2M3", [4], raw)})
    with pytest.warns(UserWarning) as caught:
        loaded = qa.load(path)
    assert "'F6'" in str(caught[0].message) and "grew" in str(caught[1].message) and len(caught) == 2
    assert_array_equal(loaded["F4"], [[0.5, 1, -6], [6, 0, -6]])
    assert_array_equal(loaded["F8_E8M0"], [2.0**-94, 1, 2.0**121])
    assert_array_equal(loaded["F8_E4M3FNUZ"], [0.0703125, 240, -128])
    assert isinstance(loaded["F8_E5M2"], qa.QArray) and isinstance(loaded["F4"], qa.QArray)


def test_metadata_and_bfloat16_are_saved(tmp_path):
    x = np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T
    qa.save(path := tmp_path / "x", {"x": x}, {"format": "pt", "é": ""})
    assert qa.load_metadata(path) == {"format": "pt", "é": ""}
    assert_array_equal(qa.load(path)["x"], x, strict=True)
    for bad, error in (({"qarray.version": "9"}, ValueError), ({"n": 1}, TypeError), ("text", TypeError)):
        with pytest.raises(error, match="metadata"):
            qa.save(path, x, bad)
