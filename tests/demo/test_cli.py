import io
import logging
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from rich.console import Console
from rich.live import Live
from torch.nn.functional import cross_entropy

from autoaccum import memory_limit
from autoaccum.cli import library_messages, main, settings_for
from autoaccum.demo.resnet import ResNet
from tests.demo.images import write_classes

ROOT = Path(__file__).parents[2]
TINY = ["--depth", "8", "--image-size", "8", "--device", "cpu", "--duration", "2ba"]


@pytest.fixture
def demo(capsys):
    def run(*flags):
        assert main(["demo", *map(str, flags)]) == 0
        out, err = capsys.readouterr()
        assert err == ""
        return out

    return run


def row(output, name):
    return re.search(rf"^{name}  +(.*?) *$", output, re.MULTILINE)[1]


def figures(output, name):
    return [float(number) for number in re.findall(r"\d+\.?\d*", row(output, name))]


def test_the_default_demo_reaches_95_percent_at_the_probes_split(demo):
    output = demo()
    split = int(re.search(r"Probe: .* starting at grad_accum (\d+)", output)[1])
    assert split > 4 and figures(output, "Split") == [split, 256]
    assert figures(output, "Retries") == [0]
    assert 12 < figures(output, "Peak memory")[0] <= 24
    assert figures(output, "Test accuracy")[0] >= 95


def test_the_default_batch_does_not_fit_in_four_times_the_default_limit():
    settings = settings_for()
    model, side = ResNet(settings.depth, channels=1), settings.image_size
    images = torch.randn(settings.batch_size, 1, side, side)
    with memory_limit(settings.memory_limit, model) as memory:
        limit = memory.limit
    with pytest.raises(torch.OutOfMemoryError), memory_limit(4 * limit, model):
        cross_entropy(model(images), torch.zeros(len(images)).long()).backward()


def test_without_the_probe_the_split_doubles_and_the_loss_is_the_unsplit_one(demo):
    output = demo(*TINY, "--memory-limit", "4MiB", "--no-probe")
    assert "Probe" not in output
    doublings = re.findall(r"CPU out of memory: grad_accum (\d+) -> (\d+)", output)
    assert doublings == [("1", "2"), ("2", "4")]
    assert figures(output, "Retries") == [2]
    whole = demo(*TINY)
    assert figures(whole, "Split") == [1, 256]
    assert figures(output, "Loss") == pytest.approx(figures(whole, "Loss"), abs=2e-4)


@pytest.mark.parametrize(
    "given",
    [{"data": "cifar10"}, {"depth": 56}, {"image_size": 96}, {"batch_size": 8}, {"device": "gpu"}],
    ids=str,
)
def test_the_default_limit_is_for_the_default_job_alone(given):
    assert settings_for(**given).memory_limit is None
    assert settings_for(probe=False, duration="1ep", depth=20).memory_limit == "24MiB"


def test_the_default_limit_can_be_lifted_and_evaluation_skipped(demo):
    output = demo("--memory-limit", "none", "--duration", "1ba", "--test-images", 0)
    assert row(output, "Device") == "cpu, no memory limit"
    assert "accuracy" not in output


def test_batchnorm_groups_take_no_extra_pass(demo):
    output = demo(*TINY, "--memory-limit", "4MiB", "--batchnorm-group", 8)
    assert "BatchNorm in groups of 8" in output and "computed once" in output


@pytest.mark.parametrize("flags", [(), ("--no-probe", "--batchnorm-group", "batch")])
def test_a_split_run_has_the_loss_of_the_unsplit_one(demo, flags):
    roomy = demo(*TINY, "--memory-limit", "1GiB")
    tight = demo(*TINY, "--memory-limit", "4MiB", *flags)
    assert "statistics of the whole batch" in tight and "statistics" not in roomy
    assert figures(tight, "Loss") == figures(roomy, "Loss")


def test_a_folder_is_learned_and_its_name_stays_text(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "[red]\x1b[2J", count=10)
    flags = ["--duration", 10, "--batch-size", 8]
    output = demo(*TINY, *flags, "--data", "[red]\x1b[2J")
    assert row(output, "Data") == "[red]?[2J: 16 to train on, 4 to test"
    assert row(output, "Test accuracy") == "100.0%"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--depth", "21"], "6n + 2"),
        (["--duration", "1epoch"], '"3ep"'),
        (["--device", "tpu"], "is unknown"),
        (["--memory-limit", "lots"], "not an amount of memory"),
        (["--memory-limit", "512"], "512MiB"),
        (["--memory-limit", "100KiB"], "does not fit"),
        (["--data", "cifar"], '"cifar10"'),
    ],
    ids=str,
)
def test_a_users_mistake_gets_one_message_and_a_failing_status(capsys, flags, message):
    assert main(["demo", *TINY, *flags]) == 1
    error = capsys.readouterr().err
    assert error.startswith("Error: ") and error.count("Error: ") == 1 and message in error


def test_a_newline_in_a_name_starts_no_line(demo, capsys, tmp_path):
    write_classes(tmp_path / "train")
    write_classes(tmp_path / "test", ("green", "red"))
    (tmp_path / "test" / "green").rename(tmp_path / "test" / "two\nlines")
    assert "two?lines" in demo(*TINY, "--data", tmp_path)
    (tmp_path / "train" / "red" / "not\nan image.png").touch()
    assert main(["demo", *TINY, "--data", str(tmp_path)]) == 1
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    "flags",
    [
        ["--batch-size", "0"],
        ["--learning-rate", "nan"],
        ["--learning-rate", "1e39"],
        ["--seed", "9" * 30],
    ],
    ids=str,
)
def test_a_number_out_of_range_is_refused_by_its_flag(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", *flags])
    assert f"argument {flags[0]}" in capsys.readouterr().err


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finish(process):
    try:
        return process.communicate(timeout=180)
    finally:
        process.terminate()


def test_ctrl_c_ends_the_run_without_a_traceback():
    with start("autoaccum", "demo", *TINY, "--duration", "100ep") as process:
        next(line for line in process.stdout if "step 1/" in line)
        process.send_signal(signal.SIGINT)
        _, error = finish(process)
    assert (process.returncode, error) == (130, "Interrupted.\n")


def test_two_ranks_print_once_and_match_one_process(demo):
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    flags = [*TINY, "--memory-limit", "4MiB", "--batchnorm-group", "8"]  # Or it is each rank's.
    with start(*launcher, "--nproc-per-node=2", "-m", "autoaccum", "demo", *flags) as process:
        output, error = finish(process)
    assert process.returncode == 0, error
    assert output.count("Test accuracy") == output.count("2 ranks") == 1
    assert figures(output, "Loss")[0] == pytest.approx(figures(demo(*flags), "Loss")[0], abs=2e-4)


def test_a_retry_is_logged_through_the_live_display_and_not_across_it():
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"})
    with library_messages(shown=True), Live("the bar", console=console, auto_refresh=False) as live:
        live.refresh()
        logging.getLogger("autoaccum").warning("retrying")
    assert "retrying" in screen.getvalue() and "the barretrying" not in screen.getvalue()
