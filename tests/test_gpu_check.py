"""`make gpu-check` writes each result as it goes, with the card's name, and ends in time."""

import subprocess
import sys
import time

import pytest
import torch

from benchmarks import gpu_check, precision


@pytest.mark.emulated  # On a real card the command would run itself.
def test_the_command_writes_a_table_for_each_stage_and_runs_the_tests(tmp_path):
    tests = "tests/layers/test_recompute.py"
    flags = f"ARGS=--quick --out {tmp_path} --tests {tests}"
    command = ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}", flags]
    done = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True)
    report = (tmp_path / "gpu-check.md").read_text()
    assert done.returncode == 0, report + done.stderr
    assert report == done.stdout and report.startswith(f"## On {torch.cuda.get_device_name()}")
    assert report.count("\n| --- |") == len(gpu_check.STAGES) and " passed" in report


def test_a_stage_that_fails_or_runs_out_of_time_says_so(tmp_path):
    missing = gpu_check.Stage("", "absent", (), 60)
    has_passed, text = gpu_check.measure(missing, tmp_path, False, time.monotonic() + 60)
    assert not has_passed and "No module named benchmarks.absent" in text
    late = gpu_check.measure(gpu_check.STAGES[0], tmp_path, False, time.monotonic())
    assert late == (False, "It ran out of time. See step_time.log.")


def test_a_wrong_gradient_fails_its_stage(tmp_path, monkeypatch):
    class Doubling(precision.Accumulator):
        def backward(self, batch):
            super().backward(batch)
            return super().backward(batch)

    monkeypatch.setattr(precision, "Accumulator", Doubling)
    monkeypatch.setattr(precision, "jobs", lambda run, jobs=precision.jobs: [next(jobs(run))])
    with pytest.raises(SystemExit, match="over 5 times"):
        precision.main(["--quick", "--device", "cpu", "--out", str(tmp_path)])


def test_every_file_of_tests_runs_once_and_those_that_fill_the_card_alone():
    (alone,), side_by_side = gpu_check.groups_of(["tests"])
    files = sorted(map(str, (gpu_check.ROOT / "tests").rglob("test_*.py")))
    assert sorted(file for group in (*side_by_side, alone) for file in group) == files
    assert all(file in alone for file in files if "/tests/gpu/" in file)
