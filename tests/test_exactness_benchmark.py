"""The measure of the generated losses passes what is exact, and fails what is not."""

import dataclasses
import json

import pytest
import torch

from autoaccum import StepReport
from benchmarks.exactness import __main__ as command
from benchmarks.exactness import cases, general, training
from benchmarks.exactness.tally import Tally, shortfall

CPU = torch.device("cpu")


class SplitsItsLayers:
    """In place of the Accumulator: exact by construction, but it rounds as a split does."""

    excess = 0.0

    def __init__(self, model, compute_loss, grad_accum, reduction, precision):
        self.model, self.compute_loss, self.autocast = model, compute_loss, precision == "bf16"
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.forward = lambda x, run=layer.forward: torch.cat([*map(run, x.chunk(2))])

    def backward(self, batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            loss = self.compute_loss(self.model, batch)
        (loss * (1 + self.excess)).backward()
        return StepReport(loss.detach(), len(batch["x"]), grad_accum=2, retries=0)


def single_batch(number):
    """The case with no stream, no shortage, and something to count at every step."""
    case = cases.draw(number)
    masks = tuple("rare" if mask == "nothing to count" else mask for mask in case.masks)
    return dataclasses.replace(case, stream=None, split=cases.Split("fixed", 2), masks=masks)


def test_an_exact_split_is_never_called_wrong(monkeypatch):
    monkeypatch.setattr(training, "Accumulator", SplitsItsLayers)
    assert [n for n in range(40) if not training.train(single_batch(n), CPU).exact] == []


@pytest.mark.parametrize(
    ("precision", "noise", "excess"),
    [
        ("float64", None, 1e-8),
        ("float32", None, 1e-5),
        ("bf16 weights", None, 0.1),
        ("bf16 autocast", None, 0.1),
        ("float32", "dropout", 0.02),
    ],
)
def test_a_gradient_that_is_a_little_too_large_is_caught(precision, noise, excess, monkeypatch):
    monkeypatch.setattr(training, "Accumulator", SplitsItsLayers)
    monkeypatch.setattr(SplitsItsLayers, "excess", excess)
    case = dataclasses.replace(
        single_batch(0), summands=(cases.Summand("mse"),), precision=precision, noise=noise
    )
    assert shortfall(training.train(case, CPU)) == "silently wrong"


class Refuses(SplitsItsLayers):
    error = ValueError(f"{training.REFUSAL}: it couples samples.")
    leaves_gradient = False

    def backward_all(self, batches):
        if self.leaves_gradient:
            self.backward(next(iter(batches)))
        raise self.error


def several_batches(term, listed=False):
    summands = (cases.Summand(term),)
    return dataclasses.replace(
        single_batch(0), number=int(listed), stream=4, summands=summands, join="a + b", noise=None
    )


COUPLED = next(iter(general.COUPLED))


@pytest.mark.parametrize(
    ("case", "changes", "expected"),
    [
        (several_batches(COUPLED), {}, None),
        (several_batches("mse"), {}, "refused"),
        (several_batches(COUPLED, listed=True), {}, "crashed"),
        (several_batches(COUPLED), {"leaves_gradient": True}, "crashed"),
        (several_batches(COUPLED), {"error": ValueError("Something else.")}, "crashed"),
    ],
)
def test_only_a_stream_may_be_refused_and_only_cleanly(case, changes, expected, monkeypatch):
    monkeypatch.setattr(training, "Accumulator", type("Changed", (Refuses,), changes))
    outcome = training.train(case, CPU)
    assert shortfall(outcome) == expected
    assert not outcome.exact


def test_half_of_the_unpaired_cases_with_several_batches_are_lists():
    drawn = [case for case in map(cases.draw, range(3000)) if case.stream]
    assert not any(case.listed for case in drawn if case.paired)
    listed = [case.listed for case in drawn if not case.paired]
    assert sum(listed) / len(listed) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("search", "cause"), [(True, "mse"), (False, "cause not searched for")])
def test_the_search_for_causes_can_be_skipped(search, cause, monkeypatch):
    monkeypatch.setattr(training, "Accumulator", SplitsItsLayers)
    monkeypatch.setattr(SplitsItsLayers, "excess", 0.5)
    case, tally = dataclasses.replace(several_batches("mse"), stream=None), Tally(CPU, search)
    tally.add(training.train(case, CPU))
    assert tally.shortfalls == {"silently wrong": {cause: [0]}}


def test_a_case_is_the_same_each_time_that_it_runs():
    first, second = (training.train(cases.draw(1), CPU) for _ in range(2))
    assert first.steps == second.steps


def test_the_generator_draws_every_term_and_every_join():
    drawn = [cases.draw(number) for number in range(3000)]
    assert {summand.term for case in drawn for summand in case.summands} == set(cases.TERMS)
    assert {case.join for case in drawn} == set(cases.JOINS)


def test_a_shard_saves_its_figures_and_a_case_can_be_shown(tmp_path, capsys):
    shared = ["--device", "cpu", "--out", str(tmp_path)]
    command.main(["--first", "5", "--cases", "2", "--skip-causes", *shared])
    rows = json.loads((tmp_path / "exactness-from-5.json").read_text())["rows"]
    assert (len(rows), rows[0]["of"]) == (3, 2)
    command.main(["--case", "5", *shared])
    assert "Step 2: " in capsys.readouterr().out
