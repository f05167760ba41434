import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator, Loss, TwoStage, verify
from tests.support import (
    NO_PROBE,
    assert_matches,
    each_device,
    mlp,
    on_device,
    scaled,
    scaled_limit,
    unsplit,
)

device = each_device()


def ragged(samples=12, seed=0):
    """Sequences of which the first have far more labels than the last."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(samples, 6, 4, dtype=torch.float64, generator=generator)
    y = torch.randint(3, (samples, 6), generator=generator)
    y[torch.arange(6) >= torch.linspace(6, 1, samples).round()[:, None]] = -100
    return x, y


def figures(model, batch):
    x, y = batch
    logits, mask = model(x), y != -100
    squares = logits.square().sum(-1)
    return {
        "ce": F.cross_entropy(logits.flatten(0, 1), y.flatten()),
        "size": squares.mean(),
        "masked": (squares * mask).sum() / mask.sum().clamp(min=1),
        "by int": (squares * mask).sum() / int(mask.sum()),
        "picked": squares[x[..., 0] > 0].mean(),
        "total": logits.abs().sum(),
        "decay": sum(p.square().sum() for p in model.parameters()),
        "accuracy": (logits.argmax(-1) == y).sum().double() / mask.sum(),
        "first": (logits[:, 0].argmax(-1) == y[:, 0]).double().mean(),
        "tokens": mask.sum(),
        "declared": Loss(squares[x[..., 1] > 0].detach().sum(), (x[..., 1] > 0).sum()),
        "largest": logits.max(),
        "coupled": logits[:, 0].var(0, correction=0).sum(),
    }


def only(*names):
    return lambda f: {name: f[name] for name in names}


CASES = {
    "one": only("ce"),
    "different counts": only("ce", "size", "masked", "picked"),
    "a python count": only("by int", "size"),
    "a sum and a penalty": only("ce", "total", "decay"),
    "coupled": only("ce", "coupled", "largest"),
    "weighted": lambda f: {"ce": f["ce"], "loss": f["ce"] + 0.1 * f["size"], "size": f["size"]},
    "untrained": lambda f: {"loss": f["size"], **only("ce", "masked", "picked", "total")(f)},
    "untrained sum of means": lambda f: {"loss": f["ce"], "both": 1 - f["picked"] + f["size"]},
    "detached": lambda f: {
        "loss": f["ce"] + f["picked"],
        "ce": f["ce"].detach(),
        "picked": f["picked"].item(),
        "size": f["size"].detach(),
    },
    "metrics": lambda f: {"loss": f["ce"], **only("accuracy", "first", "tokens", "declared")(f)},
    "declared": lambda f: {"loss": Loss(f["total"], f["tokens"]), "ce": f["ce"]},
}


def plain(value):
    return value.total / value.count if isinstance(value, Loss) else value


def trained(named):
    return plain(named["loss"]) if "loss" in named else sum(map(plain, named.values()))


def assert_names(report, model, compute_loss, batch):
    with torch.no_grad():
        named = compute_loss(model, on_device(batch))
    expected = {name: float(plain(value)) for name, value in named.items()}
    assert list(report.losses) == list(expected)
    assert not any(value.requires_grad for value in report.losses.values())
    assert {n: float(v) for n, v in report.losses.items()} == pytest.approx(expected, rel=1e-9)


def case(name):
    return lambda model, batch: CASES[name](figures(model, batch))


@pytest.mark.parametrize("grad_accum", [1, 5])
@pytest.mark.parametrize("name", CASES)
def test_each_name_has_its_value_for_the_whole_batch(name, grad_accum):
    model, loss = mlp(), case(name)
    accumulator = Accumulator(model, loss, grad_accum=grad_accum)
    for seed in range(2):  # The second step has no check.
        batch = ragged(seed=seed)
        expected = unsplit(model, lambda *call: trained(loss(*call)), batch)
        model.zero_grad()
        report = accumulator.backward(batch)
        assert_matches(report, model, expected)
        assert_names(report, model, loss, batch)
        assert report.whole_loss == (name == "coupled" and grad_accum > 1)


@pytest.mark.parametrize(
    ("call", "container"), [("backward_all", list), ("backward_all", iter), ("evaluate", iter)]
)
@pytest.mark.parametrize("name", ["different counts", "untrained", "detached", "metrics"])
def test_several_batches_count_as_one(name, call, container):
    model, loss, (x, y) = mlp(), case(name), ragged(18)
    batches = container(zip(x.split(8), y.split(8), strict=True))
    report = getattr(Accumulator(model, loss, grad_accum=2), call)(batches)
    assert_names(report, model, loss, (x, y))


def test_a_retry_counts_nothing_twice():
    model, loss, batch = mlp(hidden=scaled(64)), case("metrics"), ragged(96)
    limit = scaled_limit(400_000)
    report = Accumulator(model, loss, grad_accum=NO_PROBE, memory_limit=limit).backward(batch)
    assert report.retries
    assert_names(report, model, loss, batch)


def test_names_are_right_after_resuming():
    model, loss = mlp(), case("detached")
    first, second = (Accumulator(model, loss, grad_accum=3) for _ in range(2))
    for seed in range(3):
        first.backward(ragged(seed=seed))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_names(second.backward(ragged(seed=3)), model, loss, ragged(seed=3))


@pytest.mark.parametrize("call", ["backward_all", "evaluate"])
def test_a_declared_reduction_holds_for_what_is_trained(call):
    def loss(model, batch):
        return {"loss": (f := figures(model, batch))["size"], "total": f["total"], "ce": f["ce"]}

    model, batch = mlp(), ragged()
    accumulator = Accumulator(model, loss, grad_accum=3, reduction="mean")
    batches = list(zip(*(field.split(7) for field in batch), strict=True))
    assert_names(getattr(accumulator, call)(batches), model, loss, batch)


def test_a_reported_value_that_is_no_function_of_sums_sends_the_step_whole():
    def loss(model, batch):
        return {"loss": (f := figures(model, batch))["ce"], "largest": f["largest"]}

    model, batch = mlp(), ragged()
    expected = unsplit(model, lambda *call: loss(*call)["loss"], batch)
    accumulator = Accumulator(model, loss, grad_accum=3)
    report = accumulator.backward(batch)
    assert_matches(report, model, expected)
    assert_names(report, model, loss, batch)
    assert report.whole_loss
    with pytest.raises(ValueError, match=r"named loss 'largest'.*among the extra outputs"):
        Accumulator(model, loss).backward_all(iter([batch, batch]))


@pytest.mark.parametrize("grad_accum", [1, 3])
def test_a_name_with_nothing_to_count_is_zero(grad_accum):
    def loss(model, batch):
        logits = model(batch[0]).flatten(0, 1)
        return {"ce": F.cross_entropy(logits, batch[1].flatten()), "size": logits.square().mean()}

    x, y = ragged()
    report = Accumulator(mlp(), loss, grad_accum=grad_accum).backward((x, y.fill_(-100)))
    assert report.losses["ce"] == 0
    assert float(report.losses["size"]) == pytest.approx(float(report.loss))


def test_names_go_with_extra_outputs_two_stages_and_verify():
    def score(model, rows):
        return {"spread": rows.var(0).sum(), "size": rows.square().mean()}

    model, batch = mlp(), ragged()
    stages = TwoStage(lambda model, batch: model(batch[0][:, 0]), score)
    assert_names(Accumulator(model, stages, grad_accum=3).backward(batch), model, stages, batch)
    assert_names(Accumulator(model, stages).evaluate([batch]), model, stages, batch)
    loss = case("weighted")
    report = Accumulator(model, lambda m, b: (loss(m, b), b[1]), grad_accum=3).backward(batch)
    assert_names(report, model, loss, batch)
    assert torch.equal(report.outputs.cpu(), batch[1])
    assert verify(model, batch, loss)


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (lambda out: {"loss": out.mean(), "logits": out}, "'logits' is a Tensor of shape"),
        (lambda out: {"loss": out.mean(), "more": {"a": 1}}, "'more' is a dict"),
        (lambda out: {"loss": out.mean().item(), "size": out.mean()}, "no tensor to train"),
        (lambda out: {}, "no tensor to train"),
        (lambda out: {0: out.mean()}, "a string for a name"),
    ],
)
def test_a_bad_dict_gets_its_cause(returned, words):
    with pytest.raises(TypeError, match=words):
        Accumulator(mlp(), lambda model, batch: returned(model(batch[0]))).backward(ragged())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"criterion": nn.CrossEntropyLoss}, r"Pass an instance: `CrossEntropyLoss\(\)`"),
        ({"criterion": "mse"}, "must be a function of"),
        ({"compute_loss": nn.MSELoss}, "as `criterion=`"),
        ({"scaler": True}, r"Pass `torch.amp.GradScaler\(\)`"),
        ({"scaler": torch.amp.GradScaler}, r"Pass `torch.amp.GradScaler\(\)`"),
    ],
)
def test_a_class_or_a_flag_in_place_of_an_object_gets_its_cure(options, words):
    with pytest.raises(TypeError, match=words):
        Accumulator(mlp(), **options)
