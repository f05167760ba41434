"""Which tests run on which card, and that CI cannot pass by skipping them."""

import shutil

import pytest
import torch

from tests.emulator import selection, suite, toolchain
from tests.emulator.selection import Selection

SAMPLE = """
import pytest

def test_cpu(): pass
def test_cpu_skips(): pytest.skip("no library")
@pytest.mark.gpu
def test_gpu(): pass
@pytest.mark.gpu
def test_gpu_skips(): pytest.skip("one card only")
@pytest.mark.real_card
def test_real(): pass
@pytest.mark.emulated
def test_emulated(): pass
"""
GPU_TESTS = {"gpu", "gpu_skips", "real", "emulated"}


@pytest.fixture
def outcomes(pytester, monkeypatch):
    """The names of the sample's tests that pass, skip and fail."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeini("[pytest]\nmarkers =\n gpu\n real_card\n emulated")
    pytester.makepyfile(SAMPLE)

    def run(plugin, *arguments):
        groups = pytester.inline_run(*arguments, plugins=[plugin]).listoutcomes()
        return [{report.head_line.removeprefix("test_") for report in each} for each in groups]

    return run


@pytest.mark.parametrize(("card", "own"), [("real", "real"), ("emulated", "emulated")])
def test_a_card_deselects_the_tests_for_the_other(outcomes, card, own):
    assert outcomes(Selection(card), "-m", "gpu") == [{"gpu", own}, {"gpu_skips"}, set()]


def test_without_a_card_the_gpu_tests_skip(outcomes):
    assert outcomes(Selection(None, part="gpu")) == [set(), GPU_TESTS, set()]


def test_ci_fails_without_a_card(outcomes):
    assert outcomes(Selection(None, in_ci=True)) == [{"cpu"}, {"cpu_skips"}, GPU_TESTS]


def test_ci_fails_a_skip_on_the_emulator(outcomes):
    assert outcomes(Selection("emulated", in_ci=True))[2] == {"gpu_skips"}


def test_the_cpu_part_needs_no_card_even_in_ci(outcomes):
    assert outcomes(Selection(None, in_ci=True, part="cpu")) == [{"cpu"}, {"cpu_skips"}, set()]


def test_a_skip_says_what_the_emulator_lacks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(selection, "is_active", lambda: False)
    expected = toolchain.why_unavailable() or "needs g++"
    monkeypatch.setattr(shutil, "which", lambda program: None)
    assert expected in Selection.for_this_process().why_no_card


@pytest.mark.parametrize(
    ("cpu", "gpu", "expected"), [(0, 0, 0), (0, 5, 0), (5, 0, 0), (5, 5, 5), (1, 5, 1), (0, 1, 1)]
)
def test_one_of_the_two_runs_may_select_nothing(cpu, gpu, expected):
    assert suite.combined(cpu, gpu) == expected
