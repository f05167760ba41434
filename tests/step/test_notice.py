import pytest

from autoaccum import Accumulator, Auto, TwoStage, verify
from tests.support import classification, cross_entropy, mlp


def two_counts(model, batch):
    logits = model(batch[0])
    return logits.mean() + logits[batch[1] == 0].square().mean()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"grad_accum": 4}, "runs as 4 micro-batches, because grad_accum is 4. Each sample"),
        ({"grad_accum": Auto(max_microbatch_size=100)}, "because max_microbatch_size is 100"),
        ({"memory_limit": "500KiB"}, "KiB is free. Each sample is computed once"),
        ({"grad_accum": 2, "compute_loss": two_counts}, "batch, which costs one more"),
        (
            {"grad_accum": 2, "compute_loss": lambda m, b: m(b[0]).var()},
            "whole batch, since",
        ),
        ({"grad_accum": 2, "reduction": "whole"}, "about 1.0 times the computation"),
        (
            {"grad_accum": 2, "compute_loss": TwoStage(lambda m, b: m(b[0]), lambda _, x: x.var())},
            "takes one more forward pass",
        ),
    ],
)
def test_the_first_split_step_says_so_once_at_the_default_level(options, words, caplog):
    accumulator, batch = Accumulator(mlp(hidden=128), **options), classification(512)
    for _ in range(3):
        accumulator.backward(batch)
        accumulator.evaluate([batch])
    (message,) = (message for message in caplog.messages if "retrying" not in message)
    assert message.startswith("A batch of 512 runs as ") and words in message


def test_an_extra_pass_that_begins_later_is_announced_then(caplog):
    couples = False

    def loss(model, batch):
        return cross_entropy(model, batch) + (model(batch[0]).var() if couples else 0)

    accumulator = Accumulator(mlp(), loss, grad_accum=2)
    for couples in (False, False, True, True):  # noqa: B007
        accumulator.backward(classification(12))
    assert ["times the computation" in message for message in caplog.messages] == [False, True]


def test_an_unsplit_step_and_verify_say_nothing(caplog):
    Accumulator(mlp()).backward(classification(12))
    assert verify(mlp(), classification(12))
    assert not caplog.messages
