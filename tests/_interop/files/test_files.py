"""qarray's own files, and plain safetensors. The `safetensors` package is the independent reader and writer."""

import json
import os
import pickle
import signal
import stat
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from children import ROOT, script

import qarray as qa
from qarray.__main__ import main
from qarray._interop.files import native

FIXTURE = ROOT / "tests/fixtures/version1.safetensors"
STORAGES = ["uint4", "int4", "uint8", "int8", "uint16", "int16", "int32"]
GRANULARITIES = [{}, {"axis": 1}, {"axis": 1, "block_size": 4}, {"axis": 0, "block_size": 2}]
VIEWS = {
    "whole": lambda q: q,
    "transposed": lambda q: q.T,
    "inside a block": lambda q: q[1:, 2:],
    "stepped back": lambda q: q[::-2, ::-3],
    "column": lambda q: q[:, 5],
    "0-d": lambda q: q[3, 6, ...],
    "broadcast": lambda q: np.broadcast_to(q[:, None], (2, 5, 3, 11)),
    "no rows": lambda q: q[:0],
    "no columns": lambda q: q[:, :0],
    "negated": lambda q: -q,
}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")
both_ways = pytest.mark.parametrize("mmap", [False, True])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def sample(storage="int8", shape=(5, 11), **granularity):
    return qa.quantize(np.random.default_rng(0).normal(size=shape), storage, **granularity)


def same(loaded, saved):
    assert loaded.shape == saved.shape
    if isinstance(saved, qa.QArray):
        assert loaded.qtype == saved.qtype
        np.testing.assert_array_equal(loaded.codes, saved.codes, strict=True)
    else:
        assert type(loaded) is np.ndarray and loaded.dtype == saved.dtype.newbyteorder("=")
    np.testing.assert_array_equal(np.asarray(loaded), np.asarray(saved))


def parts(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def assemble(path, header, body=b"", skew=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 128 + skew)
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def refused(path, cause, **options):
    with pytest.raises(ValueError, match=cause) as caught:
        qa.load(path, **options)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize("storage", STORAGES)
def test_every_granularity_and_view(host, path, storage):
    arrays = {f"{kind} {name}": view(sample(storage, **kind)) for kind in GRANULARITIES for name, view in VIEWS.items()}
    qa.save(path, arrays)
    for mmap in (False, True):
        loaded = qa.load(path, mmap=mmap)
        assert list(loaded) == list(arrays)
        for name, saved in arrays.items():
            same(loaded[name], saved)


def test_writing_in_pieces_changes_nothing(host, path, monkeypatch):
    arrays = {"4": sample("int4", (7, 3, 9)).T, "16": sample("int16")[::-1], "f": np.arange(99.0).reshape(9, 11).T}
    qa.save(path, arrays)
    whole = path.read_bytes()
    monkeypatch.setattr(native, "_PIECE", 5)
    qa.save(path, arrays)
    assert path.read_bytes() == whole


def test_a_view_that_cuts_blocks_is_saved_in_pieces(host, path, monkeypatch):
    """It has a scale for each code. Copies of all those would make the time grow faster than the size."""
    view = sample("uint4", (512, 1024), axis=1, block_size=32)[:, 5:].T
    monkeypatch.setattr(native, "_PIECE", 1 << 12)
    qa.save(path, view[:1])
    tracemalloc.start()
    qa.save(path, view)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < view.size
    same(qa.load(path), view)


@both_ways
def test_bare_arrays_and_small_dicts(host, path, mmap):
    for saved in (sample("uint4"), qa.quantize(2.5), np.arange(6).reshape(2, 3).T, np.float32(2), np.empty((0, 3))):
        qa.save(path, saved)
        same(qa.load(path, mmap=mmap), saved)
    for saved in ({}, {"array": np.ones(1)}):
        qa.save(path, saved)
        assert qa.load(path, mmap=mmap).keys() == saved.keys()


@both_ways
def test_plain_types_and_awkward_names(host, path, mmap):
    reader = pytest.importorskip("safetensors.numpy")
    arrays = {"w": sample("uint8", axis=0), "w.scale": np.arange(3), "w.scale#2": sample(), "w.offset": sample("int4")}
    arrays |= {"__metadata__": sample(), "": np.ones(2), '<é "\n\0😀>': np.array(True)}
    for kind in ("?", "i1", "u1", ">i2", "u2", "i4", ">u4", "i8", "u8", "f2", ">f2", ">f4", "f8", ">c8"):
        arrays[kind] = np.arange(15).reshape(3, 5).astype(kind)[::-1, ::2]
    qa.save(path, arrays)
    loaded, theirs = qa.load(path, mmap=mmap), reader.load_file(path)
    assert list(loaded) == list(arrays)
    for name, saved in arrays.items():
        same(loaded[name], saved)
        if isinstance(saved, np.ndarray):
            same(theirs[name], saved)
            assert loaded[name].flags.aligned and loaded[name].flags.writeable


@pytest.mark.parametrize(
    ("value", "error", "cause"),
    [
        ({"a": np.ones(1), 3: np.ones(1)}, TypeError, "must be strings; got 3"),
        ({"a": np.ones(1), "b": np.array([None])}, TypeError, "'b' has dtype object"),
        ({"a": {"b": np.ones(1)}}, TypeError, "'a' must be a QArray or an ndarray; got dict"),
        ({"\ud800": np.ones(1)}, ValueError, "UTF-8"),
        ([1, 2], TypeError, "got list"),
        (np.array(["text"]), TypeError, "dtype <U4"),
        (np.ma.array([1, 2], mask=[0, 1]), TypeError, "masked"),
    ],
)
def test_what_cannot_be_saved(path, value, error, cause):
    with pytest.raises(error, match=cause):
        qa.save(path, value)
    assert not os.listdir(path.parent)


def test_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Mes modèles").mkdir()
    for name in (tmp_path / "Mes modèles/Été 1.SafeTensors", "no suffix", b"bytes.bin", "n" * 255):
        qa.save(name, np.arange(3))
        assert os.path.isfile(name) and qa.load(name).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="not TFLite"):
        qa.save("model.TFLite", np.ones(1))
    with pytest.raises(TypeError, match="path must be"):
        qa.save(np.ones(1), "swapped")
    (tmp_path / "empty").mkdir()
    for name, error in (("none/x", FileNotFoundError), ("none/", FileNotFoundError), ("empty", OSError)):
        for call in (qa.load, lambda name: qa.save(name, np.ones(1))):
            with pytest.raises(error) as caught:
                call(name)
            assert caught.value.filename == name


def test_version_1(host, path):
    """The fixture is never rewritten: later releases must still read it."""
    for mmap in (False, True):
        loaded = qa.load(FIXTURE, mmap=mmap)
        assert {name: np.asarray(array).tolist() for name, array in loaded.items()} == {
            "tensor": [-1.5, 0, 126],
            "axis": [[1, -20], [3, 40]],
            "blocks": [[-4.5, 3, -2], [4, 8, -12]],
            "tensor.scale": [1, 2],
            "scalar": 17500,
        }
        assert loaded["blocks"].qtype == qa.QType("int4", [[0.5, 2], [4, 4]], [[1, 0], [0, 3]], axis=1, block_size=2)
    qa.save(path, loaded)
    assert path.read_bytes() == FIXTURE.read_bytes().replace(b'"qarray.version":"1"', b'"qarray.version":"4"')


def test_the_documented_layout(host, path):
    """Decodes a file as docs/file-format.md says to, with nothing of qarray's."""
    package = pytest.importorskip("safetensors")
    arrays = {f"{storage} {kind}": sample(storage, **kind) for storage in STORAGES for kind in GRANULARITIES}
    qa.save(path, arrays)
    with package.safe_open(path, "numpy") as file:
        assert file.metadata()["qarray.version"] == "4"
        records = json.loads(file.metadata()["qarray.contents"])["arrays"]
        assert [record["name"] for record in records] == list(arrays)
        for record in records:
            shape, axis, storage = record["shape"], record["axis"], record["storage"]
            codes, scale = file.get_tensor(record["data"]).astype(np.int64), file.get_tensor(record["scale"])
            offset = np.broadcast_to(0 if record["offset"] is None else file.get_tensor(record["offset"]), scale.shape)
            if storage.endswith("4"):
                assert codes.shape == (28,)
                codes = np.stack([codes % 16, codes // 16], 1).ravel()[:55].reshape(shape)
                codes -= 16 * (codes > 7) * (storage == "int4")
            if record["block_size"]:
                scale, offset = (p.take(np.arange(shape[axis]) // record["block_size"], axis) for p in (scale, offset))
            np.testing.assert_array_equal(np.float32(codes - offset) * scale, arrays[record["name"]].dequantize())


@both_ways
def test_plain_safetensors(host, path, mmap):
    writer, ml_dtypes = pytest.importorskip("safetensors.numpy"), pytest.importorskip("ml_dtypes")
    narrow = {"bfloat16": np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).reshape(256, 256)}
    narrow |= {name: np.arange(256, dtype=np.uint8).view(name) for name in ("float8_e4m3fn", "float8_e5m2")}
    plain = {"w": np.ones((2, 3), np.float16), "i": np.array(7), "none": np.ones((0, 2), bool)}
    writer.save_file(plain | narrow, path, metadata={"format": "np"})
    loaded = qa.load(path, mmap=mmap)
    assert loaded.keys() == plain.keys() | narrow.keys()
    for name, saved in plain.items():
        same(loaded[name], saved)
    for name, saved in narrow.items():
        assert loaded[name].qtype.storage == name
        with np.errstate(invalid="ignore"):
            same(loaded[name].dequantize(), saved.astype(np.float32))


@pytest.mark.parametrize("skew", [1, 4])
def test_mapping_a_misaligned_file(host, path, skew):
    assemble(path, *parts(FIXTURE), skew)
    expected = qa.load(FIXTURE)
    for name, array in qa.load(path, mmap=True).items():
        same(array, expected[name])


def test_mapped_arrays_compute_and_never_change_the_file(device, path):
    rng = np.random.default_rng(1)
    a, b = rng.integers(0, 256, (37, 67), np.uint8), rng.integers(-128, 128, (67, 35), np.int8)
    nibbles = qa.QArray(b >> 4, 0.5, storage="int4")
    qa.save(path, {"a": qa.QArray(a, 1, 3), "b": qa.QArray(b, 1), "4": nibbles, "f": np.ones(3, np.uint8)})
    before, mapped = path.read_bytes(), qa.load(path, mmap=True)
    np.testing.assert_array_equal((mapped["a"] @ mapped["b"]).codes, (a.astype(int) - 3) @ b)
    mapped["4"][1:] = 2
    mapped["f"] += 1
    np.testing.assert_array_equal(mapped["4"].codes, np.where(np.arange(67)[:, None], 4, b >> 4))
    np.testing.assert_array_equal(mapped["a"].codes, a)
    np.testing.assert_array_equal(mapped["b"].codes, b)
    assert path.read_bytes() == before
    qa.save(path.with_name("again"), mapped)
    same(qa.load(path.with_name("again"))["4"], mapped["4"])


@posix
def test_saving_over_a_mapped_file(host, path):
    saved = sample(shape=(300, 300), axis=0)
    qa.save(path, saved)
    mapped = qa.load(path, mmap=True)
    qa.save(path, mapped[:2])
    same(mapped, saved)
    same(qa.load(path), saved[:2])
    same(pickle.loads(pickle.dumps(mapped)), saved)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mapping_a_gigabyte(path):
    """64 MB of it are scales, which are all checked. The rest is a hole in the file."""
    rows, scales = 1 << 19, 1 << 26
    record = {"name": "w", "data": "w", "scale": "s", "offset": "z", "storage": "uint4", "shape": [rows, 4096]}
    contents = json.dumps({"bare": True, "arrays": [record | {"axis": 1, "block_size": 128}]})
    codes = scales + scales // 4
    header = {
        "__metadata__": {"qarray.version": "1", "qarray.contents": contents},
        "s": {"dtype": "F32", "shape": [rows, 32], "data_offsets": [0, scales]},
        "z": {"dtype": "U8", "shape": [rows, 32], "data_offsets": [scales, codes]},
        "w": {"dtype": "U8", "shape": [1 << 30], "data_offsets": [codes, codes + (1 << 30)]},
    }
    assemble(path, header, np.full(scales // 4, 0.5, np.float32).tobytes())
    with path.open("r+b") as file:
        file.seek(scales // 4 + (1 << 30) - 1, os.SEEK_END)
        file.write(b"\x73")
    shown = script(
        f"""
        import re, qarray as qa
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        before = peak()
        q = qa.load({str(path)!r}, mmap=True)
        print(*q[-1, -128:].dequantize()[-2:], peak() - before)
        """,
        QARRAY_DEVICE="numpy",
    )
    path.unlink()
    *values, added = map(float, shown.split())
    assert values == [1.5, 3.5] and added < 50e6


@posix
def test_a_killed_save_leaves_the_earlier_file_and_the_next_tidies_up(path):
    """The child waits to be killed when 8 MB of its 32 are written."""
    qa.save(path, np.arange(5))
    before = path.read_bytes()
    code = f"""if True:
        import sys, numpy as np, qarray as qa
        convert, calls = np.ascontiguousarray, []
        def waiting(*args):
            calls.append(1)
            if len(calls) == 9:
                print("writing", flush=True)
                sys.stdin.read()
            return convert(*args)
        np.ascontiguousarray = waiting
        qa.save({str(path)!r}, np.ones(1 << 25, np.int8))
    """
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdin=-1, stdout=-1, text=True) as child:
        assert child.stdout.readline() == "writing\n"
        qa.save(path.with_name("other"), np.ones(1))  # which must leave a live save's file alone
        child.kill()
        assert child.wait() == -signal.SIGKILL
    assert path.read_bytes() == before
    [partial] = path.parent.glob(".qarray-*.tmp")
    refused(partial, "truncated")
    assert partial.stat().st_size > 1 << 22
    qa.save(path.with_name("other"), np.ones(1))
    assert sorted(os.listdir(path.parent)) == [path.name, "other"]


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_save_leaves_nothing_behind(path, monkeypatch, step, error):
    def fail(*args):
        raise error

    qa.save(path, np.arange(5))
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(error)):
        qa.save(path, np.ones(9))
    assert os.listdir(path.parent) == [path.name] and qa.load(path).tolist() == [0, 1, 2, 3, 4]


@posix
def test_permissions_links_and_pipes(path):
    link, pipe, usual = (path.with_name(name) for name in ("link", "pipe", "usual"))
    usual.touch()
    link.symlink_to(path.name)
    qa.save(link, np.ones(1))
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o640)
    qa.save(link, np.ones(2))
    assert link.is_symlink() and qa.load(path).size == 2 and stat.S_IMODE(path.stat().st_mode) == 0o640
    os.mkfifo(pipe)
    with pytest.raises(ValueError, match="not a regular file"):
        qa.save(pipe, np.ones(1))
    refused(pipe, "not a regular file")
    if os.geteuid():
        path.chmod(0o440)
        with pytest.raises(PermissionError):
            qa.save(path, np.ones(3))


@both_ways
def test_truncated_files(path, mmap):
    data = FIXTURE.read_bytes()
    for size in (*range(1, 12), *range(12, len(data), 37), len(data) - 1):
        path.write_bytes(data[:size])
        refused(path, "truncated", mmap=mmap)


class Loud:
    def __reduce__(self):
        return pytest.fail, ("this was unpickled",)


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx", ".gguf", ".tflite"])
def test_foreign_files(tmp_path, suffix):
    path = tmp_path / f"model{suffix}"
    np.savez(tmp_path / "a.npz", a=np.ones(1))
    np.save(tmp_path / "a.npy", np.array([Loud()]))
    for data, cause in (
        (b"", "empty"),
        (pickle.dumps(Loud()), "a pickle"),
        ((tmp_path / "a.npz").read_bytes(), "zip archive"),
        ((tmp_path / "a.npy").read_bytes(), r"\.npy file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html><html>", "web page"),
        *([(b"name,weight\nw,1\n", "not a safetensors")] if suffix != ".onnx" else []),
    ):
        path.write_bytes(data)
        refused(path, cause)


@pytest.mark.parametrize(
    ("where", "change", "cause"),
    [
        ("__metadata__", {"qarray.version": "99", "qarray.contents": "?"}, "version 99; upgrade qarray"),
        ("__metadata__", {"qarray.version": "one"}, "not a format version"),
        ("__metadata__", {"qarray.version": 1}, "map of strings"),
        ("__metadata__", {"qarray.contents": "[" * 100_000}, "not valid JSON"),
        ("__metadata__", {"qarray.contents": '{"bare": true, "arrays": []}'}, "does not list"),
        ("__metadata__", {"qarray.contents": '{"bare": false, "arrays": []}'}, "is not in qarray.contents"),
        ("axis", {"shape": [1 << 40], "data_offsets": [0, 1 << 40]}, "truncated"),
        ("axis", {"shape": [1 << 40]}, "needs 1,099,511,627,776 bytes"),
        ("axis", {"shape": [-2, -2]}, "valid dtype, shape"),
        ("axis", {"shape": [0, 1 << 62, 1 << 62]}, "valid dtype, shape"),
        ("axis", {"data_offsets": [1, 5]}, "overlaps"),
        ("axis", {"dtype": "O"}, "got O of"),
        ("axis", {"dtype": "U8"}, "must be I8"),
        (2, {"shape": [2, 1 << 40]}, "its data must be"),
        (2, {"shape": None}, "its shape is None"),
        (2, {"block_size": 1}, "its scale must be"),
        (2, {"block_size": 0}, "block_size must be at least 1"),
        (2, {"axis": 2}, "axis must be at most 1"),
        (2, {"axis": None}, "no axis"),
        (2, {"storage": "int9"}, "storage must be"),
        (2, {"scale": "axis.scale"}, "belongs to another"),
        (2, {"name": "axis"}, "no name of its own"),
    ],
)
def test_lying_headers(path, where, change, cause):
    header, body = parts(FIXTURE)
    if isinstance(where, int):
        contents = json.loads(header["__metadata__"]["qarray.contents"])
        contents["arrays"][where] |= change
        where, change = "__metadata__", {"qarray.contents": json.dumps(contents)}
    header[where] |= change
    assemble(path, header, body)
    refused(path, cause)


@both_ways
def test_damaged_data(path, mmap):
    header, body = parts(FIXTURE)
    changes = [("blocks.scale", np.float32(bad), "positive and finite") for bad in (0, -1, np.nan, np.inf)]
    for name, value, cause in (*changes, ("blocks.offset", np.int8(8), r"offset must lie in -8\.\.7")):
        end = header[name]["data_offsets"][1]
        assemble(path, header, body[: end - value.nbytes] + value.tobytes() + body[end:])
        refused(path, f"'blocks'.*{cause}", mmap=mmap)
    assemble(path, header, body + b"x")
    refused(path, "stray bytes", mmap=mmap)
    assemble(path, b'{"a": 1, "a": 2}')
    refused(path, "comes twice", mmap=mmap)
    path.write_bytes((1 << 62).to_bytes(8, "little") + b"{}")
    refused(path, "the header would end at byte 4,611", mmap=mmap)


@pytest.mark.parametrize(
    ("module", "extra", "head"),
    [
        ("onnx", "onnx", b"\x08\x09"),
        ("gguf", "gguf", b"GGUF"),
        ("ai_edge_litert.schema_py_generated", "tflite", b"    TFL3"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, extra, head):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "model").write_bytes(head)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        qa.load(tmp_path / "model")


def test_inspect(host, path, monkeypatch, capsys):
    qa.save(path, {"w": sample("int4", (64, 100), axis=0, block_size=32), "é\x1b[2J\n\u202e": np.ones(3, np.float16)})
    monkeypatch.setattr(sys, "argv", ["qarray", "inspect", str(path)])
    main()
    assert capsys.readouterr().out.splitlines() == [
        r"name              type     shape      bytes  scales",
        r"w                 int4     (64, 100)  4,000  blocks of 32 on axis 0",
        r"é\x1b[2J\n\u202e  float16  (3,)           6",
        r"qarray format 4: 2 tensors, 4,006 bytes",
    ]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(SystemExit, match=r"^error: cannot read .*file.safetensors: it is truncated") as caught:
        main()
    assert caught.value.code.isprintable()


def test_inspect_fails_in_one_line(tmp_path):
    command = [sys.executable, "-m", "qarray", "inspect", tmp_path / "no\nfile"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: cannot read") and done.stderr.count("\n") == 1
