"""The manual's code runs, its links lead somewhere, and it teaches every public name."""

import logging
import os
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

import autoaccum

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture
def offline(tmp_path):
    """Tracking services send nothing and write only here, whatever the user has set up."""
    own = {n: v for n, v in os.environ.items() if not n.startswith(("MLFLOW_", "WANDB_"))}
    own |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    own |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    with mock.patch.dict(os.environ, own | {"MLFLOW_DISABLE_TELEMETRY": "true"}, clear=True):
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()  # Ends its helper process.


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, offline):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    try:
        for block in code_of(page):
            exec(compile(block, page.name, "exec"), namespace)
    finally:
        logging.getLogger("autoaccum").setLevel(logging.NOTSET)
    if "wandb" in namespace:  # It has no public reader for an offline run.
        (written,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
        assert all(name in written.read_bytes() for name in (b"train/loss", b"eval/loss"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), anchor


def test_every_public_name_is_taught():
    text = (ROOT / "docs/reference.md").read_text()
    assert [name for name in autoaccum.__all__ if not re.search(rf"\b{name}\b", text)] == []
