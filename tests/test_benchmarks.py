"""The benchmarks run, and their instruments measure what they claim to. No time is asserted."""

import importlib
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from benchmarks import by_hand, flat_memory, footprint, timing, workloads
from benchmarks.models import compute_loss
from benchmarks.reporting import Run
from tests.support import gradient, relative_error

CPU = torch.device("cpu")
RUN = Run("test", CPU, quick=True, folder=Path(), seconds=0)


def quick(folder):
    return ["--quick", "--device", "cpu", "--out", str(folder)]


def results_of(name, folder):
    return json.loads((folder / f"{name}-quick.json").read_text())


def in_own_process(name, folder):
    """The peers keep global state, which must not reach other tests."""
    command = [sys.executable, "-m", f"benchmarks.{name}", *quick(folder)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return results_of(name, folder)


@pytest.mark.parametrize(
    ("name", "plots"),
    [
        ("step_time", False),
        ("peak_memory", False),
        ("probe_split", True),
        ("probe_time", False),
        ("lengths", True),
        ("flat_memory", False),
        ("checks", False),
        ("state", False),
    ],
)
def test_a_benchmark_prints_and_saves_a_verdict(name, plots, tmp_path, capsys):
    if plots:
        pytest.importorskip("matplotlib")
    importlib.import_module(f"benchmarks.{name}").main(quick(tmp_path))
    verdict = results_of(name, tmp_path)["rows"][-1]["target"]
    assert verdict in ("met", "missed", "unresolved")
    assert verdict in capsys.readouterr().out
    assert (tmp_path / f"{name}-quick.png").exists() == plots


def test_the_cost_of_a_limit_is_reported_beside_a_control(tmp_path):
    importlib.import_module("benchmarks.limit_cost").main(quick(tmp_path))
    (row,) = results_of("limit_cost", tmp_path)["rows"]
    assert {"limit ÷ no limit", "control ÷ no limit"} <= row.keys()


@pytest.mark.parametrize("name", ["syncs", "launches"])
def test_what_only_a_gpu_does_is_not_reported_without_one(name, tmp_path):
    importlib.import_module(f"benchmarks.{name}").main(quick(tmp_path))
    assert results_of(name, tmp_path)["rows"][0]["target"] == "not run"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["syncs", "launches"])
def test_the_counts_on_a_card_meet_their_targets(name, tmp_path):
    importlib.import_module(f"benchmarks.{name}").main([*quick(tmp_path), "--device", "cuda"])
    assert [row["target"] for row in results_of(name, tmp_path)["rows"][:2]] == ["met"] * 2


@pytest.mark.gpu
def test_the_cost_of_the_checks_is_measured_on_a_card(tmp_path):
    importlib.import_module("benchmarks.checks").main([*quick(tmp_path), "--device", "cuda"])
    assert results_of("checks", tmp_path)["rows"][-1]["target"] in ("met", "missed", "unresolved")


def test_the_recipe_takes_its_steps(tmp_path):
    importlib.import_module("benchmarks.recipe").main(quick(tmp_path))
    assert [row["splits"] for row in results_of("recipe", tmp_path)["rows"]] == ["1 1 1 1"] * 4


def test_the_footprint_counts_the_packages_own_files_and_calls(tmp_path):
    footprint.main(quick(tmp_path))
    results = results_of("footprint", tmp_path)
    lines, files, files_run, calls = (row["count"] for row in results["rows"])
    assert lines > files > files_run > 0 < calls
    assert "accumulator.py" in results["calls"]["split"]
    assert footprint.calls_by_file(RUN, parts=1).total() == calls


def test_first_steps_are_divided_by_the_next(tmp_path):
    pytest.importorskip("transformers")
    importlib.import_module("benchmarks.first_steps").main(quick(tmp_path))
    results = results_of("first_steps", tmp_path)
    ((first, later),) = results["seconds"]
    assert results["rows"][0]["ratio"]["median"] == first / later


def test_every_loop_on_padded_rows_is_charged_its_tokens(tmp_path):
    for package in ("transformers", "matplotlib"):
        pytest.importorskip(package)
    importlib.import_module("benchmarks.language.__main__").main(quick(tmp_path))
    tokens = {
        row["loop"]: row["tokens ÷ real"] for row in results_of("language", tmp_path)["rows"][:8]
    }
    assert tokens["batches of 1"] == tokens["padding-free collator"] == 1 < tokens["batches of 8"]
    assert (tmp_path / "language-quick.png").exists()


def test_fine_tuning_is_measured_against_each_stock_trainer(tmp_path):
    for package in ("trl", "peft"):
        pytest.importorskip(package)
    results = in_own_process("finetuning", tmp_path)
    methods = {row["job"].partition(",")[0] for row in results["times"]}
    assert methods == {"Trainer", "SFT", "DPO", "GRPO"}
    assert all(row["ours, s"] / row["stock, s"] == row["ours ÷ stock"] for row in results["times"])
    assert results["memory"][0]["stock at batch 1, MiB"] > 0
    assert all(row["shapes"] and row["tokens ÷ real"] > 1 for row in results["shapes"])


def test_whole_batch_mode_costs_flops_and_changes_nothing(tmp_path):
    for package in ("transformers", "matplotlib"):
        pytest.importorskip(package)
    cases = ["--cases", "unet", "pairs", "long"]
    importlib.import_module("benchmarks.whole_batch.__main__").main([*quick(tmp_path), *cases])
    for row in results_of("whole_batch", tmp_path)["rows"]:
        assert 1 < row["FLOPs"] < 2
        assert float(row["error"]) < max(1e-5, 10 * float(row["unsplit error"]))


def test_two_ranks_are_timed_against_plain_ddp(tmp_path):
    rows = in_own_process("ddp", tmp_path)["rows"]
    assert [row["at most"] for row in rows] == [2.0, 1.05]
    assert all(row["autoaccum ÷ plain"]["median"] > 0 for row in rows)


def test_the_peers_are_set_up_fairly(tmp_path):
    for package in ("accelerate", "lightning", "transformers", "matplotlib"):
        pytest.importorskip(package)
    results = in_own_process("peers", tmp_path)
    assert [row["micro-batches"] for row in results["overhead"]] == [1, 4]
    for row in results["update_error"]:
        if row["loss"] == "mean over samples":
            assert row["error"] < 1e-9, row
        if row["with its remedy"] is not None:
            assert row["with its remedy"] < 1e-9 < row["error"], row
    outcomes = {row["library"]: row for row in results["shortage"]}
    assert min(update["micro-batch"] for update in results["traces"]["autoaccum"]) < 64
    for name in ("autoaccum", "Accelerate, resumed by hand"):
        row = outcomes[name]
        assert row["batch at the end"] == 64
        assert row["samples repeated"] == row["samples never seen"] == 0


def test_the_interval_of_a_median_is_the_sign_tests():
    assert timing.Estimate.of(range(1, 101)) == timing.Estimate(50.5, 40, 61)
    assert timing.Estimate.of([3, 1, 2]) == timing.Estimate(2, 1, 3)


def test_a_target_inside_the_interval_is_neither_met_nor_missed():
    estimate = timing.Estimate(1.01, 1.0, 1.03)
    assert [estimate.against(t) for t in (1.03, 1.02, 0.99)] == ["met", "unresolved", "missed"]


def test_every_contestant_takes_every_place_equally_often():
    places = Counter(pair for order in timing.orders("abcd") for pair in enumerate(order))
    assert len(places) == 16
    assert set(places.values()) == {2}


def test_the_hand_written_loop_gives_the_unsplit_gradient():
    work = workloads.gpt(RUN, samples=7)
    (model, optimizer), (reference, _) = work.build(), work.build()
    by_hand.hand_step(model, optimizer, work.batch, 3, CPU)
    compute_loss(reference, work.batch).backward()
    assert relative_error(gradient(model), gradient(reference)) < 1e-5


def test_brute_force_finds_the_first_split_that_fits():
    work = workloads.gpt(RUN, samples=12)
    needed = by_hand.hand_peak(work, parts=3)
    assert by_hand.fewest_parts(work, needed) == 3
    assert by_hand.fewest_parts(work, needed - 1) == 4


def test_a_leak_of_one_tensor_is_seen():
    with by_hand.metered(torch.nn.Linear(4, 4), CPU) as meter:
        torch.zeros(10_000)  # An earlier, higher peak must not hide the leak.
        before = flat_memory.read(meter, CPU)
        leak = torch.zeros(25)
        row = flat_memory.growth("a leak", before, flat_memory.read(meter, CPU))
    assert (row["device growth, B"], row["target"]) == (leak.nbytes, "missed")
