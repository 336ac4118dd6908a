"""The examples keep their promises, and the manual's code runs."""

import doctest
import json
import re

import numpy as np
import pytest
from children import ROOT, python

import qarray as qa


def needs_model(name, file="model.safetensors"):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, file)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_digits():
    pytest.importorskip("sklearn")
    shown = python("examples/digits.py")
    floats, quantized = map(float, re.findall(r"([\d.]+)%", shown))
    assert floats > 95 and quantized >= floats - 0.5
    assert re.search(rf"launches on {qa.devices()[0]}.*matmul, add, maximum", shown, re.DOTALL)


def test_cluster_search():
    pytest.importorskip("distributed")
    assert "the same top 10" in python("examples/cluster_search.py", "--rows", "60000")


def test_climate():
    pytest.importorskip("distributed"), pytest.importorskip("zarr")
    assert "agrees with xarray" in python("examples/climate.py", "--days", "40")


@pytest.mark.model
def test_semantic_search():
    needs_model("sentence-transformers/all-MiniLM-L6-v2")
    shown = python("examples/semantic_search.py", "the standard deviation")
    assert float(re.search(r"least ([\d.]+)", shown)[1]) >= 0.995
    assert "std: " in shown.partition("the standard deviation")[2]


@pytest.mark.model
def test_resnet():
    needs_model("timm/resnet18.a1_in1k")
    shown = python("examples/resnet.py")
    agreed, cosine = re.search(r"agrees on (\d) of 8; least cosine ([\d.]+)", shown).groups()
    assert int(agreed) >= 7 and float(cosine) >= 0.98
    assert {line.split()[1] for line in shown.partition("\nop ")[2].splitlines()[1:]} == {qa.devices()[0]}


@pytest.mark.model
def test_chat():
    needs_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "Paris" in python("examples/chat.py", "What is the capital of France?", "--tokens", "12")


@pytest.mark.parametrize("weights", ["int8", "gguf", "exported"])
def test_a_small_llama_agrees_with_its_floats(tmp_path, monkeypatch, host, weights):
    """A prompt in pieces and then single tokens, against the floats reading all of them at once."""
    gguf, safetensors = pytest.importorskip("gguf"), pytest.importorskip("safetensors.numpy")
    monkeypatch.syspath_prepend(ROOT / "examples")
    llama, rng = pytest.importorskip("llama"), np.random.default_rng(0)
    monkeypatch.setattr(llama, "CHUNK", 4)
    config = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 1, "tie_word_embeddings": True}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 50, "rms_norm_eps": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 100}))
    names = {"embedding": ("model.embed_tokens", "token_embd"), "gain": ("model.norm", "output_norm")}
    names |= {key: (f"model.layers.0.{ours}", f"blk.0.{theirs}") for key, (ours, theirs) in llama.LAYER.items()}
    saved, writer = {}, gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for key, (ours, theirs) in names.items():
        shape = (64,) if "gain" in key else ({"embedding": 50, "key": 32, "value": 32}.get(key, 64), 64)
        saved[f"{ours}.weight"] = x = rng.normal("gain" in key, 0.2, shape).astype(np.float32)
        x = x.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(shape) if key in ("query", "key") else x
        kind = gguf.GGMLQuantizationType["F32" if "gain" in key else "Q8_0"]
        writer.add_tensor(f"{theirs}.weight", gguf.quantize(x, kind), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    safetensors.save_file(saved, tmp_path / "model.safetensors")

    floats, tokens = llama.load(str(tmp_path), "float32"), rng.integers(50, size=12).tolist()
    if weights == "exported":
        pytest.importorskip("tokenizers")
        compress, words = pytest.importorskip("compress"), {f"w{i}": i for i in range(50)}
        (tmp_path / "tokenizer.json").write_text(
            json.dumps({"model": {"vocab": words, "merges": [["w1", "w2"]]}, "added_tokens": []})
        )
        more = {"max_position_embeddings": 99, "intermediate_size": 64, "bos_token_id": 1, "eos_token_id": 2}
        found = compress.quantized(floats, "q8_0", "gptq", rng.integers(50, size=(9, 30)).tolist())
        (tmp_path / "model.gguf").unlink()
        compress.export(tmp_path / "model.gguf", floats.config | more, found, str(tmp_path))
    model = llama.load(str(tmp_path), weights if weights == "int8" else str(tmp_path / "model.gguf"))
    expected, cache = llama.forward(np.array(tokens), 0, floats.weights, floats.new_cache(), 3), model.new_cache()
    found = [model.read(tokens[start:stop], start, cache) for start, stop in ((0, 10), (10, 11), (11, 12))]
    np.testing.assert_allclose(found, expected, atol=0.05 * np.abs(expected).max())


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda path: path.name
)
def test_the_manual(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    code = "\n".join(re.findall(r"```pycon\n(.*?)```", text, re.DOTALL))
    for module in re.findall(r"import (dask\.array|xarray)", code):
        pytest.importorskip(module)
    examples = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert not doctest.DocTestRunner(optionflags=flags).run(examples).failed
