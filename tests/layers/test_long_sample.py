"""A sample whose logits do not fit has them computed in chunks, whatever the loss does to them."""

import copy
from collections import UserList

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional

from autoaccum import Accumulator, BatchDoesNotFitError, estimate_memory
from tests.support import (
    KIB,
    MIB,
    assert_matches,
    cpu_only,
    each_device,
    on_device,
    oom,
    relative_error,
    scaled,
    scaled_limit,
    unsplit,
)

device = each_device()

WORDS = 256


class Writer(nn.Module):
    def __init__(self, is_tied=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 4), nn.Linear(4, WORDS, bias=not is_tied)
        if is_tied:
            self.head.weight = self.embedding.weight
        on_device(self.double())

    def forward(self, tokens):
        return self.head(self.embedding(tokens).tanh())


def text(rows, length):
    tokens, labels = torch.randint(WORDS, (2, rows, length))
    return tokens, labels.masked_fill(torch.rand(rows, length) < 0.3, -100)


def flat(logits, labels, **options):
    return functional.cross_entropy(logits.view(-1, WORDS), labels.flatten(), **options)


def by_token(logits, labels):
    losses = functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return losses.sum() / (labels >= 0).sum()


CHUNKED = {
    "flattened": flat,
    "transposed": lambda logits, labels: functional.cross_entropy(logits.mT, labels),
    "by token": by_token,
    "summed": lambda logits, labels: flat(logits, labels, reduction="sum"),
    "shifted": lambda x, y: flat(x[..., :-1, :].contiguous(), y[:, 1:]),
    "selected": lambda x, y: functional.cross_entropy(x[y >= 0], y[y >= 0]),
    "scaled and capped": lambda logits, labels: flat(torch.tanh(logits / 3) * 3, labels),
    "another ignored label": lambda x, y: flat(x, y.clamp(min=0), ignore_index=0),
    "smoothed": lambda logits, labels: flat(logits, labels, label_smoothing=0.1),
    "gathered": lambda x, y: -x.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None]).mean(),
    "with a z-loss": lambda x, y: flat(x, y) + x.logsumexp(-1).square().mean(),
}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return 2 * logits

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def changed_in_place(logits, labels):
    rows = logits.view(-1, WORDS)
    logits /= 2
    return functional.cross_entropy(rows, labels.flatten())


def after_a_metric(logits, labels):
    with torch.no_grad():
        logits.argmax(2)
    return flat(logits, labels) + logits.logsumexp(2).square().mean()


def hooked(logits, labels):
    logits.register_hook(lambda grad: grad / 10)
    return flat(logits, labels)


def caught(logits, labels):
    try:
        extra = logits.square().mean()
    except Exception:
        extra = 0
    return flat(logits, labels) + extra


def from_a_teacher(model, batch):
    with torch.no_grad():
        teacher = model(batch[0])
    return flat(model(batch[0]), batch[1]) + flat(teacher, batch[1])


def changed_after_the_head(model, batch):
    hidden = model.embedding(batch[0]) * 1
    logits = functional_call(
        model.head, {"weight": model.head.weight.detach()}, (), {"input": hidden}
    )
    hidden += 1
    return flat(logits, batch[1])


def with_other_weights(model, batch):
    logits = functional_call(model, {"head.weight": model.head.weight / 2}, batch[0])
    return flat(logits, batch[1])


def loss_of(criterion):
    return lambda model, batch: criterion(model(batch[0]), batch[1])


OTHER_USES = {
    "some classes": loss_of(lambda x, y: functional.cross_entropy(x[0, :, :9], y[0] % 9)),
    "a bias by class": loss_of(lambda x, y: flat(x + torch.arange(WORDS, device=x.device), y)),
    "a view in place": loss_of(lambda x, y: (x[..., :100].sub_(5), flat(x, y))[1]),
    "custom": loss_of(lambda x, y: flat(Doubled.apply(x), y)),
    **{use.__name__: loss_of(use) for use in (changed_in_place, after_a_metric, hooked, caught)},
    **{use.__name__: use for use in (from_a_teacher, changed_after_the_head, with_other_weights)},
}


@pytest.mark.parametrize("criterion", CHUNKED.values(), ids=CHUNKED)
def test_one_long_sample_fits_without_its_logits(criterion, caplog):
    model, batch, loss = Writer(is_tied=True), text(2, scaled(256)), loss_of(criterion)
    expected = unsplit(model, loss, batch)  # A row's logits take 512 KiB, and it needs three such.
    accumulator = Accumulator(model, loss, memory_limit=scaled_limit(500 * KIB))
    assert_matches(report := accumulator.backward(batch), model, expected)
    assert not report.whole_loss
    assert "computing large tensors in chunks" in caplog.text
    assert relative_error(accumulator.evaluate([batch]).loss, expected[0]) < 1e-9


def after_one_oom(loss):
    def failing(model, batch):
        if not seen:
            seen.append(None)
            raise oom()
        return loss(model, batch)

    seen = UserList()
    return failing


@pytest.mark.parametrize("loss", OTHER_USES.values(), ids=OTHER_USES)
def test_any_other_use_of_the_logits_stays_exact(loss):
    model, batch = Writer(), text(1, 40)
    report = Accumulator(model, after_one_oom(loss)).backward(batch)
    assert_matches(report, model, unsplit(model, loss, batch))


def test_logits_that_the_loss_keeps_are_real():
    def loss(model, batch):
        kept[:] = [model(batch[0])]
        return flat(kept[0], batch[1])

    kept, model, batch = [], Writer(), text(1, 40)
    Accumulator(model, after_one_oom(loss)).backward(batch)
    assert type(kept[0]) is torch.Tensor
    assert relative_error(kept[0], model(on_device(batch[0]))) < 1e-12


@pytest.mark.parametrize("is_autocast", [False, True])
def test_half_precision_loses_nothing_to_the_chunks(is_autocast, device):
    def loss(model, batch):
        with torch.autocast(device, torch.bfloat16, enabled=is_autocast):
            return flat(model(batch[0]).float(), batch[1])

    exact, batch = Writer().bfloat16().double(), on_device(text(1, 2048))
    plain, chunked = (
        copy.deepcopy(exact).to(torch.float32 if is_autocast else torch.bfloat16) for _ in "ab"
    )
    loss_of(flat)(exact, batch).backward()
    loss(plain, batch).backward()
    Accumulator(chunked, after_one_oom(loss)).backward(batch)
    errors = [relative_error(m.head.weight.grad, exact.head.weight.grad) for m in (chunked, plain)]
    assert errors[0] < 1.5 * errors[1]


def test_the_error_says_what_holds_the_memory_and_what_was_tried():
    model = Writer()
    accumulator = Accumulator(
        model,
        loss_of(flat),
        memory_limit=scaled_limit(500 * KIB),
        optimizers=torch.optim.Adam(model.parameters()),
    )
    parts = (
        "Tried grad_accum 1, 2, and then computing large.*weights take 18.0 KiB, their gradients "
        "18.0 KiB, the optimizer's state 36.0 KiB"
    )
    with pytest.raises(BatchDoesNotFitError, match=parts):
        accumulator.backward(text(2, scaled(2048)))


@cpu_only
def test_the_estimate_names_the_saving():
    options = {"model": Writer(), "batch": text(3, 256), "compute_loss": loss_of(flat)}
    assert estimate_memory(**options, memory_limit=4 * MIB).saving is None
    estimate = estimate_memory(**options, memory_limit=500 * KIB)
    assert (estimate.grad_accum, estimate.saving) == (3, "computing large tensors in chunks")
    assert "in chunks" in " ".join(str(estimate).split())
    assert estimate_memory(**options, memory_limit=50 * KIB).grad_accum is None


@cpu_only
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LlamaForCausalLM", {}),
        ("GPT2LMHeadModel", {}),
        (
            "Gemma2ForCausalLM",
            {"head_dim": 8, "num_key_value_heads": 2, "final_logit_softcapping": 2.0},
        ),
        ("CohereForCausalLM", {"logit_scale": 0.5}),
    ],
)
def test_transformers_models_fit_in_a_third(name, settings):
    from tests.integrations import support

    model, batch = (
        support.build(name, vocab_size=4096, max_position_embeddings=256, **settings),
        support.text(2, 256),
    )
    batch = {key: rows[1:] for key, rows in batch.items()}
    limit = support.tight_limit(model, batch, share=0.33)
    report = Accumulator(model, memory_limit=limit).backward(batch)
    assert_matches(report, model, unsplit(model, support.own_loss, batch), support.FLOAT32)
