import os
import re
from pathlib import Path

import pytest

from tests.demo.images import write_classes

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[1]
NOTEBOOK = ROOT / "notebooks" / "cifar_resnet.ipynb"


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def text_of(notebook):
    return "".join(o.get("text") or o.data["text/plain"] for o in outputs_of(notebook))


def assert_tells_the_story(notebook, device):
    outputs, text = outputs_of(notebook), text_of(notebook)
    assert ("scaling the recipe down" in text) == (device == "cpu")
    assert f"on {device}, memory limit" in text
    assert f"The plain loop failed: {device.upper()} out of memory" in text
    assert int(re.search(r"starting at grad_accum (\d+)", text)[1]) > 1
    assert re.search(r"another job takes.*out of memory: grad_accum.*gives them back", text, re.S)
    (bar,) = (o.data["text/plain"] for o in outputs if "text/html" in o.get("data", {}))
    assert "100%" in bar
    assert sum("image/png" in o.get("data", {}) for o in outputs) == 1 + (device == "cpu")
    first_losses = re.findall(r"the first losses are (.*)", text)
    assert len(first_losses) == 2 * (device == "cpu")
    for unsplit, split in zip(*map(str.split, first_losses), strict=True):
        assert float(split) == pytest.approx(float(unsplit), abs=2e-3)
    assert not [o for o in outputs if o.get("name") == "stderr"]


@pytest.mark.parametrize(
    ("device", "image_size", "limit"),
    [("cpu", 16, "24MiB"), pytest.param("cuda", 40, "200MiB", marks=pytest.mark.gpu)],
)
def test_the_notebook_trains_where_its_plain_loop_runs_out_of_memory(
    device, image_size, limit, tmp_path, monkeypatch
):
    for part in ("train", "test"):
        write_classes(tmp_path / part, count=128)
    small = {"DEPTH": 8, "IMAGE_SIZE": image_size, "BATCH_SIZE": 256, "IMAGES": 400, "STEPS": 6}
    for name, value in (small | {"MEMORY_LIMIT": limit, "FOLDER": tmp_path}).items():
        monkeypatch.setenv(f"CIFAR_{name}", str(value))
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=180)
    assert_tells_the_story(notebook, device)
    assert "6 optimizer steps over 1,536 images" in text_of(notebook)


def test_the_saved_outputs_are_of_one_whole_run_and_name_no_paths():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert_tells_the_story(notebook, "cpu")
    assert not re.search(r"/\w+/", text_of(notebook))


def test_the_saved_run_doubles_its_split_grows_back_and_learns():
    text = text_of(nbformat.read(NOTEBOOK, as_version=4))
    first, most, last = map(int, re.search(r"at last: (.*)", text)[1].split())
    assert most >= 2 * first == 2 * last
    accuracies = list(map(int, re.findall(r"\d+", re.search(r"test accuracy: (.*)", text)[1])))
    assert accuracies[-1] > max(40, accuracies[0] + 15)
