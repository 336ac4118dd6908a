"""GGUF tensors have the values that the `gguf` package gives them."""

import struct

import numpy as np
import pytest

import qarray as qa
from qarray._interop.files import table

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType
pytestmark = pytest.mark.usefixtures("host")


def written(folder, tensors, **options):
    path = folder / "Modèle 1.GGUF"
    writer = gguf.GGUFWriter(path, "test", **options)
    writer.add_custom_alignment(32 if options else 64)  # only the first shard would say so
    writer.add_array("words", ["a", "bc"])
    writer.add_array("numbers", [1, 2, 3])
    writer.add_array("nested", [[1], [2, 3]])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def blocks(kind, scales):
    """Each block has the lowest and the highest code."""
    scales = np.float16(scales)
    body = np.random.default_rng(0).integers(0, 256, (*scales.shape, gguf.GGML_QUANT_SIZES[kind][1] - 2), np.uint8)
    body[..., :2] = 0x80, 0x7F
    return np.concatenate([scales[..., None].view(np.uint8), body], -1).reshape(*scales.shape[:-1], -1)


@pytest.mark.parametrize(("kind", "storage"), [(Type.Q4_0, "uint4"), (Type.Q8_0, "int8")])
def test_blocks_are_lossless_whatever_the_scale(tmp_path, kind, storage):
    tensors = {
        "odd scales": blocks(kind, [[0.5, -0.5, 0, -0.0], [6e-8, -6e-8, 65504, -65504]]),
        "one block": blocks(kind, [-3]),
        "real": gguf.quantize(np.random.default_rng(0).normal(size=(2, 3, 96)).astype(np.float32), kind),
        "not finite": blocks(kind, [1, np.inf, -np.inf, np.nan, -2]),
    }
    with pytest.warns(UserWarning, match="'not finite', of Q._0, grew"):
        loaded = qa.load(written(tmp_path, {name: (data, kind) for name, data in tensors.items()}))
    assert list(loaded) == list(tensors)
    for name, data in tensors.items():
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(np.asarray(loaded[name]), gguf.dequantize(data, kind), strict=True)
        if name != "not finite":
            assert (loaded[name].qtype.storage, loaded[name].qtype.block_size) == (storage, 32)


def test_what_no_qarray_holds_is_floats(tmp_path):
    rng = np.random.default_rng(0)
    kinds = (Type.IQ2_XXS, Type.IQ3_S, Type.TQ1_0)
    tensors = {k.name: (rng.integers(0, 256, (3, 2 * gguf.GGML_QUANT_SIZES[k][1]), np.uint8), k) for k in kinds}
    plain = {name: np.arange(6, dtype=name).reshape(2, 3) for name in ("float16", "float32", "int8", "int32")}
    path = written(tmp_path, tensors | {name: (data, None) for name, data in plain.items()})
    with pytest.warns(UserWarning, match="'IQ2_XXS' and 2 more, of IQ2_XXS, .* grew") as caught:
        loaded = qa.load(path)
    assert len(caught) == 1
    with np.errstate(all="ignore"):
        expected = {name: gguf.dequantize(*tensor) for name, tensor in tensors.items()} | plain
    for name, values in expected.items():
        assert type(loaded[name]) is np.ndarray and loaded[name].flags.writeable
        np.testing.assert_array_equal(loaded[name], values, strict=True)
    path = written(tmp_path, {"w": (np.zeros((3, 288), np.uint8), Type.Q4_K)})
    assert " ".join(table.lines(path)[1].split()) == "w Q4_K (3, 512) 864 blocks of 32 on axis 1"


def test_bad_files(tmp_path):
    path = written(tmp_path, {"weight": (blocks(Type.Q4_0, np.ones((1, 32))), Type.Q4_0)})
    data = path.read_bytes()

    def changed(at, form, value):
        return data[:at] + struct.pack(form, value) + data[at + struct.calcsize(form) :]

    words, numbers, weight = (data.index(name) + len(name) for name in (b"words", b"numbers", b"weight"))
    cases = [(data[:size], "truncated") for size in (*range(1, len(data), 23), len(data) - 1)]
    cases += [(changed(at, "<Q", 1 << 50), "truncated") for at in (8, 16, 24, words + 8, numbers + 8, weight + 4)]
    cases += [(changed(weight + 24, "<Q", 2**64 - 1), "'weight' would end"), (changed(4, "<I", 99), "version 99")]
    cases += [(changed(4, ">I", 3), "big-endian")]
    cases += [(changed(weight + 4, "<Q", 33), "not valid GGUF"), (changed(words, "<I", 77), "metadata is damaged")]
    for damaged, cause in cases:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"Modèle 1.GGUF: .*{cause}"):
            qa.load(path)


KEPT = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "MXFP4", "TQ2_0", *(f"Q{n}_K" for n in range(2, 7))]


def finite_blocks(kind, rng):
    """Random bytes, but for those that would give NaN or an infinity. Some blocks have zeros for their scales."""
    data = rng.integers(0, 256, (400, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    data[0, :4] = data[1, -4:] = data[2] = 0
    with np.errstate(all="ignore"):
        return data[(abs(gguf.dequantize(data, kind)) < 1e30).all(1)][:60].reshape(5, 3, -1)


@pytest.mark.parametrize("name", KEPT)
def test_block_types_stay_quantized(tmp_path, name):
    kind = Type[name]
    data = finite_blocks(kind, np.random.default_rng(0))
    loaded = qa.load(written(tmp_path, {"w": (data, kind), "none": (data[:0], kind)}))
    np.testing.assert_array_equal(loaded["w"].dequantize(), gguf.dequantize(data, kind), strict=True)
    assert loaded["w"].nbytes <= data.nbytes * {"Q2_K": 2.3, "Q3_K": 1.5}.get(name, 1.34 if name[-1] in "KS" else 1)
    assert loaded["none"].shape == (0, *loaded["w"].shape[1:])


def test_an_odd_tensor_costs_only_itself(tmp_path):
    odd = [kind for kind in Type if kind.name in ("Q8_1", "Q1_0")]
    tensors = {k.name: (np.ones((1, gguf.GGML_QUANT_SIZES[k][1]), np.uint8), k) for k in (*odd, Type.IQ2_XXS)}
    wide = np.r_[np.float32([0.5]).view(np.uint8), np.arange(256), np.zeros(32)].astype(np.uint8)
    path = written(tmp_path, tensors | {"Q8_K": (wide, Type.Q8_K), "later": (np.ones(2, np.float32), None)})
    data = path.read_bytes()
    at = data.index(b"later") + 17
    path.write_bytes(data[:at] + struct.pack("<I", 999) + data[at + 4 :])
    with pytest.warns(UserWarning) as caught:
        loaded = qa.load(path)
    for name, warning in zip([*(kind.name for kind in odd), "later", "IQ2_XXS"], caught, strict=True):
        assert repr(name) in str(warning.message)
    assert list(loaded) == ["IQ2_XXS", "Q8_K"]
    np.testing.assert_array_equal(loaded["Q8_K"], np.arange(256).astype(np.int8) / 2)


def test_shards(tmp_path):
    tensors = {f"t{i}": (np.full(2, i, np.float32), None) for i in range(5)}
    written(tmp_path, tensors, split_max_tensors=2)
    paths = sorted(tmp_path.iterdir())
    for path in (*paths, tmp_path):
        assert {name: x[0] for name, x in qa.load(path).items()} == {f"t{i}": i for i in range(5)}
    assert qa.load_metadata(paths[2])["words"] == ["a", "bc"] and "split.count" not in qa.load_metadata(paths[0])
    paths[1].rename(tmp_path / "renamed.gguf")
    for path, cause in (
        (paths[0], "shard Modèle 1-00002-of-00003.* is missing"),
        (tmp_path / "renamed.gguf", "one of 3"),
    ):
        with pytest.raises(ValueError, match=cause):
            qa.load(path)


def exported(path, arrays, **options):
    qa.save(path, arrays, **options)
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def test_schemes_are_exported_as_gguf_quantizes_them(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 3, 64)).astype(np.float32)
    x[0, 0] = 0
    names = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "mxfp4")
    for name, tensor in exported(tmp_path / "x.gguf", {name: qa.quantize(x, name) for name in names}).items():
        assert tensor.tensor_type.name == name.upper()
        ours, theirs = tensor.data, gguf.quantize(x, tensor.tensor_type)
        if name == "mxfp4":  # it has no negative zero
            ours, theirs = (gguf.dequantize(data, Type.MXFP4) for data in (ours, theirs))
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_whatever_gguf_can_hold_is_exported_exactly(tmp_path):
    x = np.random.default_rng(0).normal(size=(6, 128)).astype(np.float32)
    half, path = {"scale_dtype": "float16"}, tmp_path / "x.gguf"
    qa.save(path, qa.quantize(x, "q4_0"))
    arrays = {
        "Q4_0 mirrored": qa.load(path)["array"],
        "Q4_0 by rows": qa.quantize(x, "int3", axis=0, **half),
        "Q4_0 view": qa.quantize(x.T, "q4_0", axis=0).T[::-2, 32:],
        "Q5_0 with offsets": qa.quantize(abs(x), "uint4", axis=1, block_size=64, **half),
        "Q4_1 searched": qa.quantize(x, "q4_1", method="search"),
        "Q5_1 clipped": qa.quantize(x, "q5_1", method="mse"),
        "Q8_0 whole": qa.quantize(x, "int7", **half),
        "IQ4_NL": qa.quantize(x, "iq4_nl"),
        "BF16": qa.quantize(x, "bfloat16"),
        "F16": x.astype(np.float16),
        "F32": x.astype(">f4").T,
    }
    found, loaded = exported(path, arrays), qa.load(path)
    for name, array in arrays.items():
        kind = found[name].tensor_type
        assert kind.name == name.split()[0]
        for values in (gguf.dequantize(found[name].data, kind), loaded[name]):
            np.testing.assert_array_equal(values, array)


@pytest.mark.parametrize(
    ("qtype", "cause"),
    [
        (qa.QType("int8", axis=0), "only float16 scales"),
        (qa.QType("int4", axis=1, block_size=16), "whole blocks of 32"),
        (qa.QType("q4_0", axis=0), "whole blocks of 32"),
        (qa.QType("nf4"), "no type for nf4"),
        (qa.QType("mxfp8"), "no type for float8_e4m3fn"),
        (qa.QType("int16"), "no type for int16"),
        (qa.QType("uint8", 1 / 64, 0), "no offsets"),
    ],
)
def test_what_gguf_lacks_is_named(tmp_path, qtype, cause):
    (path := tmp_path / "x.gguf").write_bytes(b"earlier")
    with pytest.raises(ValueError, match=f"x.gguf: tensor 'w': GGUF has .*{cause}"):
        qa.save(path, {"w": qa.quantize(np.random.default_rng(0).normal(size=(64, 64)), qtype)})
    assert path.read_bytes() == b"earlier" and list(tmp_path.iterdir()) == [path]


def test_the_quantization_version_is_given_with_quantized_tensors(tmp_path):
    q, key = qa.quantize(np.ones(32), "q8_0"), "general.quantization_version"
    for arrays, given, expected in (({"a": q, "b": q}, {}, 2), (q, {key: 1}, 1), (np.ones(1), {}, None)):
        qa.save(path := tmp_path / "x.gguf", arrays, given)
        field = gguf.GGUFReader(path).get_field(key)
        assert (field and field.contents()) == expected


def test_floats_in_metadata_are_not_rounded(tmp_path):
    given = {"time": 1700000050.0, "short": 1.7000001e9, "third": 1 / 3, "list": [0.5, 2.0**24 + 1], "tiny": 1e-60}
    given |= {"qarray.step": 1700000050.0}
    qa.save(path := tmp_path / "x.gguf", {}, given | {"qarray.attention.scale": 128**-0.5})
    reader = gguf.GGUFReader(path)
    assert {key: reader.get_field(key).contents() for key in given} == given
    assert reader.get_field("qarray.attention.scale").types == [gguf.GGUFValueType.FLOAT32]


def test_metadata_keeps_its_types(tmp_path):
    given = {"general.architecture": "llama", "general.alignment": 64, "count": 30, "less": -1, "huge": 2**40}
    given |= {
        "eps": 1e-5,
        "on": True,
        "narrow": np.uint8(3),
        "words": ["é", "\udcff"],
        "kinds": [1, 3],
        "w": np.ones(2),
    }
    qa.save(first := tmp_path / "1.gguf", np.ones(3, np.float32), given)
    types = {key: field.types[-1].name for key, field in gguf.GGUFReader(first).fields.items() if key in given}
    assert " ".join(types.values()) == "STRING UINT32 UINT32 INT32 INT64 FLOAT32 BOOL UINT8 STRING INT32 FLOAT64"
    np.testing.assert_equal(qa.load_metadata(first), given | {"eps": np.float32(1e-5)})
    qa.save(second := tmp_path / "2.gguf", qa.load(first), qa.load_metadata(first))
    assert first.read_bytes() == second.read_bytes()
    with pytest.raises(ValueError, match="metadata 'bad': GGUF holds"):
        qa.save(first, {}, {"bad": {}})
