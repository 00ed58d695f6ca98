import re

import nbclient
import nbformat
import pytest
from conftest import ROOT
from traitlets.config import Config

pytestmark = pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)
SMALL = "\nREQUESTS, SEEDS, STEPS = 100, range(42, 45), 4096"


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def has_a_picture(notebook):
    return any("image/png" in output.get("data", {}) for output in outputs(notebook))


def test_it_is_stored_with_its_pictures_and_no_machines_paths(path):
    notebook = nbformat.read(path, 4)
    assert has_a_picture(notebook)
    texts = [output.get("text") or output["data"]["text/plain"] for output in outputs(notebook)]
    assert re.findall(r"(?<![\w)])/\w+/\S*", "\n".join(texts)) == []
    assert "".join(texts).count("\x1b") == 0  # as in the frames of a progress bar


@pytest.mark.release
def test_it_runs(path, downloaded, tmp_path, monkeypatch):
    notebook = nbformat.read(path, 4)
    [sizes] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    sizes.source += SMALL
    monkeypatch.chdir(tmp_path)
    nbclient.NotebookClient(
        notebook, timeout=None, startup_timeout=600, config=Config({"KernelManager": {"transport": "ipc"}})
    ).execute()
    assert has_a_picture(notebook)
