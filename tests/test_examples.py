"""The examples keep their promises, and the manual's code runs."""

import doctest
import re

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


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda path: path.name
)
def test_the_manual(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    code = "\n".join(re.findall(r"```pycon\n(.*?)```", text, re.DOTALL))
    if "import dask" in code:
        pytest.importorskip("dask.array")
    examples = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert not doctest.DocTestRunner(optionflags=flags).run(examples).failed
