"""The progress display, the loggers and the plot."""

import io
import json
import re
import sys
from pathlib import Path

import pytest
import rich.console
from torch.optim.lr_scheduler import ExponentialLR

from autoaccum import Checkpoints, EarlyStopping, JsonLinesLogger, TensorBoardLogger
from tests.support import cap, mlp
from tests.trainer.runs import AtStep, Stream, batches_of, losses_of, noisy_run, trainer_of

MARKUP = "[bold]a[/red] :smile:"


def shown_run(loader=list, **options):
    model, data = mlp(), batches_of(8, 8, 8)
    cap(model[0], 4)
    metrics = {f"{MARKUP}\x1b[2J": lambda outputs, targets: 1}
    options = {"eval_dataloader": data, "metrics": metrics, "max_duration": 2} | options
    return trainer_of(model, loader(data), progress=True, **options)


@pytest.mark.parametrize(
    ("options", "end"),
    [
        ({}, "6/6"),
        ({"loader": Stream}, "6"),
        ({"batches_per_step": 2}, "4/4"),
        ({"max_duration": "1ba"}, "1/1"),
        ({"max_duration": 9, "callbacks": EarlyStopping(patience=1, min_delta=9)}, "6"),
    ],
)
def test_a_log_file_gets_plain_lines_that_end_at_100_percent(capsys, monkeypatch, options, end):
    monkeypatch.setenv("FORCE_COLOR", "1")
    loss = losses_of(shown_run(**options).fit())[-1]
    output = capsys.readouterr().out
    assert "\x1b" not in output and "\r" not in output and MARKUP in output
    figures = rf"100%  step {end}  loss {loss:.4g}  grad_accum 2 .* memory .* samples/s  .* elapsed"
    assert re.fullmatch(figures, output.splitlines()[-1])


def test_a_failed_run_does_not_claim_100_percent_and_a_quiet_one_prints_nothing(capsys):
    with pytest.raises(ZeroDivisionError):
        shown_run(callbacks=AtStep(3, lambda: 1 / 0)).fit()
    assert re.fullmatch("50%  step 3/6 .* left", capsys.readouterr().out.splitlines()[-1])
    noisy_run(progress=False).fit()
    assert not capsys.readouterr().out


def test_a_terminal_gets_a_live_bar_and_the_users_text_as_it_is(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    shown_run(callbacks=AtStep(2, lambda: print(f"said {MARKUP}", end="", flush=True))).fit()
    assert sys.stdout is terminal
    raw = terminal.getvalue()
    assert "\x1b[2J" not in raw and raw.rindex("\x1b[?25h") > raw.rindex("\x1b[?25l")  # The cursor.
    lines = re.sub(r"\x1b\[[?\d;]*\w", "", raw).splitlines()
    assert f"said {MARKUP}" in lines
    assert (
        "100%  step 6/6" in lines[-4] and "lr 0.1  grad_norm" in lines[-2] and MARKUP in lines[-1]
    )
    assert max(map(len, lines)) <= 80


def test_a_notebook_gets_one_display_that_is_updated(monkeypatch, capsys):
    display = pytest.importorskip("IPython.display")
    views = []

    class Handle:
        def __init__(self, view, display_id):
            assert not views
            self.update(view)

        def update(self, view):
            views.append(view._repr_mimebundle_(None, None))

    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    monkeypatch.setattr(rich, "_console", None)
    monkeypatch.setattr(display, "display", Handle)
    shown_run(metrics={"<b>": lambda outputs, targets: 1}).fit()
    assert "100%" in views[-1]["text/html"] and "&lt;b&gt;" in views[-1]["text/html"]
    assert not capsys.readouterr().out


def logged_run(logger, **options):
    return noisy_run(scheduler=lambda o: ExponentialLR(o, 0.5), callbacks=logger, **options)


@pytest.mark.parametrize(
    ("interval", "halvings"), [("step", range(6)), ("epoch", [0, 0, 0, 1, 1, 1])]
)
def test_json_lines_hold_each_step_with_the_rate_that_it_used(tmp_path, interval, halvings):
    path, metrics = tmp_path / "logs" / "run.jsonl", {"odd": lambda outputs, targets: float("nan")}
    history = logged_run(JsonLinesLogger(path), scheduler_interval=interval, metrics=metrics).fit()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [line["event"] for line in lines] == ["start", *(["step"] * 3 + ["evaluation"]) * 2]
    steps = [line for line in lines if line["event"] == "step"]
    assert [line["loss"] for line in steps] == losses_of(history)
    assert [line["lr"] for line in steps] == [0.05 / 2**count for count in halvings]
    results = {"loss": history.evaluations[6]["loss"], "odd": None}
    assert lines[-1] == {
        "version": 1,
        "event": "evaluation",
        "step": 6,
        "epoch": 2,
        "results": results,
    }


def test_json_lines_keep_every_field_of_a_stored_log_of_format_1(tmp_path):
    stored = (Path(__file__).parents[1] / "fixtures/log-format-1.jsonl").read_text()
    path = tmp_path / "run.jsonl"
    path.write_text(stored)
    logged_run(JsonLinesLogger(path), max_duration=1).fit()
    assert path.read_text().startswith(stored)
    old, new = (text.splitlines() for text in (stored, path.read_text()[len(stored) :]))
    for before, now in zip(map(json.loads, old), map(json.loads, new), strict=True):
        assert all(type(now[name]) is type(value) for name, value in before.items())


def test_json_lines_go_on_after_a_killed_runs_torn_line(tmp_path):
    path, checkpoints = tmp_path / "run.jsonl", Checkpoints(tmp_path)
    logged_run(JsonLinesLogger(path), checkpoints=checkpoints, max_duration=1).fit()
    path.write_text(path.read_text() + '{"version": 1, "ev')
    logged_run(JsonLinesLogger(path), checkpoints=checkpoints).fit(resume=True)
    later = [json.loads(line) for line in path.read_text().splitlines()[6:]]
    assert [(line["event"], line["step"]) for line in later[:2]] == [("start", 3), ("step", 4)]


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    checkpoints, board = Checkpoints(tmp_path / "run"), TensorBoardLogger(tmp_path / "board")
    with pytest.raises(ZeroDivisionError):
        logged_run([board, AtStep(5, lambda: 1 / 0)], checkpoints=checkpoints).fit()
    next((tmp_path / "board").iterdir()).rename(tmp_path / "board" / "events.out.tfevents.0")
    history = logged_run(board, checkpoints=checkpoints).fit(resume=True)
    reader = events.EventAccumulator(str(tmp_path / "board")).Reload()
    assert [e.value for e in reader.Scalars("train/loss")] == pytest.approx(losses_of(history))
    assert [e.step for e in reader.Scalars("eval/loss")] == [3, 6]


def test_the_plot_shows_the_loss_the_split_and_the_memory():
    pytest.importorskip("matplotlib")
    history = shown_run(memory_limit="1MiB").fit()
    loss, split, memory = (
        [list(line.get_ydata()) for line in a.lines] for a in history.plot().axes
    )
    assert loss == [
        losses_of(history),
        [results["loss"] for results in history.evaluations.values()],
    ]
    assert split == [[2] * 6, [2]]
    assert memory == [[step.peak_memory / 2**20 for step in history.steps]]
