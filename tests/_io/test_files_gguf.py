"""GGUF tensors have the values that the `gguf` package gives them."""

import struct

import numpy as np
import pytest

import qarray as qa
from qarray._io import table

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType
pytestmark = pytest.mark.usefixtures("host")


def written(folder, tensors, **options):
    path = folder / "Modèle 1.GGUF"
    writer = gguf.GGUFWriter(path, "test", **options)
    writer.add_custom_alignment(64)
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
    loaded = qa.load(written(tmp_path, {name: (data, kind) for name, data in tensors.items()}))
    assert list(loaded) == list(tensors)
    for name, data in tensors.items():
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(np.asarray(loaded[name]), gguf.dequantize(data, kind), strict=True)
        if name != "not finite":
            assert (loaded[name].qtype.storage, loaded[name].qtype.block_size) == (storage, 32)


def test_other_types_are_floats(tmp_path):
    rng = np.random.default_rng(0)
    kinds = (Type.Q4_1, Type.Q5_0, Type.Q4_K, Type.Q6_K, Type.IQ4_NL, Type.BF16)
    tensors = {k.name: (rng.integers(0, 256, (3, 2 * gguf.GGML_QUANT_SIZES[k][1]), np.uint8), k) for k in kinds}
    plain = {name: np.arange(6, dtype=name).reshape(2, 3) for name in ("float16", "float32", "int8", "int32")}
    path = written(tmp_path, tensors | {name: (data, None) for name, data in plain.items()})
    loaded = qa.load(path)
    with np.errstate(all="ignore"):
        expected = {name: gguf.dequantize(*tensor) for name, tensor in tensors.items()} | plain
    for name, values in expected.items():
        assert type(loaded[name]) is np.ndarray and loaded[name].flags.writeable
        np.testing.assert_array_equal(loaded[name], values, strict=True)
    assert table.lines(path)[3].split() == ["Q4_K", "Q4_K", "(3,", "512)", "864"]


def test_bad_files(tmp_path):
    path = written(tmp_path, {"weight": (blocks(Type.Q4_0, np.ones((1, 32))), Type.Q4_0)})
    data = path.read_bytes()

    def changed(at, form, value):
        return data[:at] + struct.pack(form, value) + data[at + struct.calcsize(form) :]

    words, numbers, weight = (data.index(name) + len(name) for name in (b"words", b"numbers", b"weight"))
    cases = [(data[:size], "truncated") for size in (*range(1, len(data), 23), len(data) - 1)]
    cases += [(changed(at, "<Q", 1 << 50), "truncated") for at in (8, 16, 24, words + 8, numbers + 8, weight + 4)]
    cases += [(changed(weight + 24, "<Q", 2**64 - 1), "'weight' would end"), (changed(4, "<I", 99), "version 99")]
    cases += [(changed(weight + 20, "<I", 999), "type number 999"), (changed(4, ">I", 3), "big-endian")]
    cases += [(changed(weight + 4, "<Q", 33), "not valid GGUF"), (changed(words, "<I", 77), "metadata is damaged")]
    for damaged, cause in cases:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"Modèle 1.GGUF: .*{cause}"):
            qa.load(path)
