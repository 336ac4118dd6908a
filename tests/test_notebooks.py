"""The notebooks run on the default device, and their stored copies are fit to read."""

import re
import shutil
from importlib.util import find_spec

import pytest
from children import ROOT, script

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PRIVATE = re.compile(r"/(tmp|home|root|work|Users|usr|opt)/|site-packages|[A-Z]:\\\\|\d%\||\d(it|B)/s")

# Run after a notebook that has a slider. It records what is displayed, which a widget would otherwise swallow.
MOVE_THE_SLIDER = """
pictures = []
get_ipython().display_pub.publish = lambda data, *args, **kwargs: pictures.append(data.get("image/png"))
slider.value = slider.options[0]
slider.value = slider.options[-1]
assert len(set(pictures) - {None}) == 2, "the slider does not change the picture"
"""

# A shell with inline pictures and rich display, but no Jupyter kernel: with widgets, one can stall awaiting a message.
IN_IPYTHON = """
import os
from IPython.core.interactiveshell import InteractiveShell

class Shell(InteractiveShell):
    def enable_gui(self, gui=None):
        pass

os.chdir(folder)
shell = Shell.instance()
shell.enable_matplotlib("inline")
for cell in cells:
    shell.run_cell(cell, store_history=True).raise_error()
print("ran", len(cells), "cells")
"""

IN_A_KERNEL = """
import nbclient, nbformat

notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
nbclient.execute(notebook, cwd=folder, timeout=200)
print([output for cell in notebook.cells for output in cell.outputs if output.output_type in ("error", "stream")])
print("ran", notebook.cells[-1].execution_count, "cells")
"""


@pytest.fixture
def nbformat():
    """Slow to import, so not imported at collection."""
    return pytest.importorskip("nbformat")


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def marked(path):
    return pytest.param(path, marks=[pytest.mark.model] * ("hf_hub_download" in path.read_text(encoding="utf-8")))


def test_the_manual_lists_every_notebook():
    listed = re.findall(r"\(\.\./notebooks/(.+?)\)", (ROOT / "docs/jupyter.md").read_text(encoding="utf-8"))
    assert NOTEBOOKS and {path.name for path in NOTEBOOKS} <= set(listed)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_stored_copy(path, nbformat):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert sum(bool(cell.outputs) for cell in cells) > len(cells) / 2
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error" and output.get("name") != "stderr", output
        texts = [output.get("text", ""), *(text for kind, text in output.get("data", {}).items() if "text/" in kind)]
        assert not PRIVATE.search("\n".join(texts)), output
    assert path.stat().st_size < 700_000


@pytest.mark.parametrize("path", [marked(path) for path in NOTEBOOKS], ids=lambda path: path.stem)
def test_it_runs(path, nbformat, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    source = "\n".join(cell.source for cell in code_cells(notebook))
    for module in {"nbclient", "ipykernel", *re.findall(r"^(?:import|from) (\w+)", source, re.MULTILINE)} - {"qarray"}:
        if find_spec(module) is None:
            pytest.skip(f"{module} is not installed")
    if '"cc"' in source and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    for model in re.findall(r'hf_hub_download\("(.+?)", "(.+?)"', source):
        try:
            pytest.importorskip("huggingface_hub").hf_hub_download(*model)
        except OSError as error:
            pytest.skip(f"{model[0]} cannot be downloaded: {error}")
    cells = [cell.source for cell in code_cells(notebook)] + [MOVE_THE_SLIDER] * ("ipywidgets" in source)
    settings = {"IPYTHONDIR": tmp_path, "JUPYTER_DATA_DIR": tmp_path, "MPLBACKEND": None}
    runner = IN_IPYTHON if "ipywidgets" in source else IN_A_KERNEL
    shown = script(f"cells, folder = {cells!r}, {str(tmp_path)!r}", runner, **settings)
    assert "Traceback" not in shown and shown.endswith(f"ran {len(cells)} cells\n")
