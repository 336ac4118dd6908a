"""Other projects' checkpoints, packed here one integer at a time; and folders of shards."""

import json
import warnings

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


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptqmodel_lowers_whole_words(tmp_path, bits):
    tensors, values = gptq(bits, np.arange(IN) // GROUP, 0)
    steps = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249] * 3, 4: [0x11111111], 8: [0x01010101]}[bits]
    tensors["fc.qzeros"] = tensors["fc.qzeros"] - np.uint32(steps).view(np.int32)
    config = {"quant_method": "gptq", "sym": False, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    assert_array_equal(only_weight(written(tmp_path, tensors, config), bits + 0.4), values)


def test_gptqmodel_now_lowers_each_3_bit_field(tmp_path):
    tensors, values = gptq(3, np.arange(IN) // GROUP)
    config = {"quant_method": "gptq", "sym": False, "meta": {"quantizer": ["gptqmodel:7.0.0"]}}
    assert_array_equal(only_weight(written(tmp_path, tensors, config), 3.4), values)


@pytest.mark.parametrize("blank", [0, -1])
def test_a_blank_g_idx_is_as_none(tmp_path, blank):
    tensors, values = gptq(4, np.arange(IN) // GROUP)
    tensors["fc.g_idx"][:] = blank
    assert_array_equal(only_weight(written(tmp_path, tensors, {"quant_method": "gptq"}), 4.4), values)
    codes, _, scales, _ = layer(4)
    tensors = {"fc.weight": np.int8(codes), "fc.weight_scale": scales, "fc.weight_g_idx": tensors["fc.g_idx"]}
    assert_array_equal(only_weight(written(tmp_path, tensors, {}), 8.4), F32(codes) * scales.repeat(GROUP, 1))


@pytest.mark.parametrize(
    ("codes", "scale"),
    [
        ("fc.weight", "fc.scale"),
        ("fc.weight", "fc.scale_weight"),
        ("fc.weight", "fc.weight.scale"),
        ("experts.gate_up_proj", "experts.gate_up_proj_scale_inv"),
        ("w", "w_scale"),
    ],
)
@pytest.mark.parametrize("counts", [(2, 3), (4, 2, 3), (4, 1, 384), (4, 256, 1), (4, 1, 1)], ids=str)
def test_a_scale_by_another_name(tmp_path, codes, scale, counts):
    rng, shape = np.random.default_rng(0), (4, 256, 384)[-len(counts) :]
    w, tiles = rng.normal(size=shape).astype(ml_dtypes.float8_e4m3fn), F32(rng.uniform(1, 2, counts))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*a scale per weight")
        loaded = qa.load(written(tmp_path, {codes: w, scale: tiles, f"{codes}_bias": np.ones(1)}))
    assert list(loaded) == [codes, f"{codes}_bias"] and loaded[codes].qtype.storage == "float8_e4m3fn"
    assert_array_equal(loaded[codes], w.astype(F32) * np.kron(tiles, np.ones(np.floor_divide(shape, counts), F32)))


def test_float4_in_pairs(tmp_path):
    rng = np.random.default_rng(0)
    codes, exponents = rng.integers(0, 16, (OUT, IN), np.uint8), rng.integers(120, 130, (OUT, IN // 32), np.uint8)
    pairs, numbers = words(codes, 4).view(np.uint8), codes.view(ml_dtypes.float4_e2m1fn).astype(F32)
    powers, expected = exponents.view(ml_dtypes.float8_e8m0fnu), numbers * 2.0 ** (exponents.repeat(32, 1) - 127.0)
    for tensors in (
        {"fc.weight": pairs.view(np.int8), "fc.scale": powers},
        {"fc.weight": ("F4", codes.shape, pairs), "fc.scale": powers},
        {"fc.weight.blocks": pairs.reshape(OUT, -1, 16), "fc.weight.scales": exponents},
        {"fc.weight_blocks": pairs.reshape(OUT, -1, 16), "fc.weight_scales": exponents},
    ):
        assert_array_equal(only_weight(written(tmp_path, tensors), 4.25), expected)
    scales = rng.uniform(1, 9, (OUT, IN // 16)).astype(ml_dtypes.float8_e4m3fn)
    path = written(tmp_path, {"fc.weight": pairs, "fc.weight_scale": scales, "fc.weight_scale_2": np.array(F32(3))})
    assert_array_equal(only_weight(path, 6), numbers * 3 * scales.astype(F32).repeat(16, 1))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_mlx(tmp_path, bits):
    codes, biases, scales, _ = layer(bits)
    scales[0], scales[1] = 0, -scales[1]
    tensors = {"fc.weight": words(codes, bits).view(np.uint32), "fc.scales": scales, "fc.biases": np.float16(biases)}
    path = written(tmp_path, tensors)
    with pytest.warns(UserWarning, match="as stored: no configuration"):
        assert list(qa.load(path)) == list(tensors)
    own = {"bits": bits, "group_size": GROUP}
    for config in ({"quantization": own}, {"text_config": {"quantization": {"bits": 8, "group_size": 32, "fc": own}}}):
        (tmp_path / "config.json").write_text(json.dumps(config))
        expected = F32(codes) * scales.repeat(GROUP, 1) + F32(biases).repeat(GROUP, 1)
        assert_array_equal(only_weight(path, bits + 0.5), expected)


@pytest.mark.parametrize("shape", [(OUT, IN), (5, 48)], ids=str)
@pytest.mark.parametrize("is_nested", [False, True])
def test_bitsandbytes(tmp_path, shape, is_nested):
    rng, table, state = np.random.default_rng(0), qa.QType("nf4").table, {"quant_type": "nf4", "blocksize": 64}
    codes = rng.integers(0, 16, shape, np.uint8).ravel()
    stored = scales = F32(rng.integers(0, 4, -(-codes.size // 64)))
    more = {}
    if is_nested:
        stored, state = np.uint8(scales), state | {"nested_blocksize": 256, "nested_offset": 0.25}
        more = {"nested_quant_map": np.linspace(-1, 1, 256, dtype=F32), "nested_absmax": F32([2, 3])}
        scales = more["nested_quant_map"][stored] * F32([2, 3]).repeat(256)[: len(stored)] + F32(0.25)
    text = np.frombuffer(json.dumps(state | {"shape": shape}).encode(), np.uint8)
    more |= {"absmax": stored, "quant_map": table, "quant_state.bitsandbytes__nf4": text}
    tensors = {"fc.weight": (16 * codes[::2] + codes[1::2])[:, None]} | {f"fc.weight.{k}": x for k, x in more.items()}
    q = only_weight(written(tmp_path, tensors, {"quant_method": "bitsandbytes"}), 6)
    assert q.qtype.storage == "nf4"
    assert_array_equal(q, (table[codes] * scales.repeat(64)[: codes.size]).reshape(shape))


FLOAT8, BYTES, ONE = np.ones((4, 8), ml_dtypes.float8_e4m3fn), np.ones((4, 8), np.int8), np.ones((4, 1), F32)
SPARSE = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}


@pytest.mark.parametrize(
    ("tensors", "config"),
    [
        ({"fc.weight": FLOAT8, "fc.s": ONE}, None),
        ({"w": FLOAT8, "scales": ONE}, None),
        ({"fc.weight": FLOAT8, "fc.weight_scale": ONE, "fc.weight_shift": ONE}, None),
        ({"fc.weight": FLOAT8, "fc.weight_scale": ONE, "fc.scale": ONE}, None),
        ({"fc.weight": FLOAT8, "fc.weight_scale": np.ones(2, F32)}, None),
        ({"fc.weight": FLOAT8}, {"quant_method": "fp8"}),
        ({"fc.weight": BYTES, "fc.SCB": ONE}, None),
        ({"fc.weight": BYTES, "fc.s": ONE}, None),
        ({"fc.weight": BYTES, "fc.weight_scale": ONE}, {"quant_method": "fp8"}),
        ({"fc.weight._data": BYTES, "fc.weight._scale": ONE}, None),
        ({"fc.compressed": FLOAT8, "fc.bitmask": np.uint8(BYTES), "fc.weight_scale": ONE}, SPARSE),
        ({"fc.weight": BYTES, "fc.bitmask": np.uint8(BYTES), "fc.weight_scale": ONE}, SPARSE),
        ({"fc.weight": ONE}, {"quant_method": "gptq"}),
    ],
)
def test_what_is_not_joined_is_never_silent(tmp_path, tensors, config):
    with pytest.warns(UserWarning, match="as stored"):
        assert list(qa.load(written(tmp_path, tensors, config))) == list(tensors)
    if config is not None:
        (tmp_path / "config.json").write_text(json.dumps({"text_config": {"quantization_config": config}}))
        with pytest.warns(UserWarning, match="as stored"):
            qa.load(tmp_path)


def test_plain_tensors_cause_no_warning(tmp_path):
    tensors = {"images": np.uint8(BYTES), "labels": np.int32([1]), "fc.weight": FLOAT8, "fc.bias": ONE}
    tensors |= {"norm.weight": ONE, "norm.scale": ONE}
    assert list(qa.load(written(tmp_path, tensors))) == list(tensors)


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
