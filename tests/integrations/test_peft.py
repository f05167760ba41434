import pytest

from autoaccum import Accumulator
from tests.integrations.support import FLOAT32, build, own_loss, text, tight_limit
from tests.support import NO_PROBE, assert_matches, relative_error, unsplit

peft = pytest.importorskip("peft")

CHECKPOINTING = pytest.mark.parametrize(
    "reentrant", [None, True, False], ids=["kept", "reentrant", "non-reentrant"]
)


def lora(reentrant, dropout=0.0, layers=2):
    model = build("LlamaForCausalLM", layers=layers, use_cache=reentrant is None)
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    # With the usual zero B, the gradient of A would be zero under any split.
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, lora_dropout=dropout, init_lora_weights=False
    )
    return peft.get_peft_model(model, config).double().train()


@CHECKPOINTING
@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE], ids=["probed", "retried"])
def test_lora_gets_the_unsplit_gradient_and_frozen_weights_get_none(reentrant, grad_accum):
    model, batch = lora(reentrant), text()
    expected, limit = unsplit(model, own_loss, batch), tight_limit(model, batch)
    report = Accumulator(model, grad_accum=grad_accum, memory_limit=limit).backward(batch)
    assert report.grad_accum > 1
    assert_matches(report, model, expected, FLOAT32)
    for name, parameter in model.named_parameters():
        assert parameter.grad.any() if "lora_" in name else parameter.grad is None


@CHECKPOINTING
def test_lora_gets_one_update_over_several_batches(reentrant):
    model, batch = lora(reentrant), text()
    expected = unsplit(model, own_loss, batch)
    halves = [{key: rows.chunk(2)[half] for key, rows in batch.items()} for half in range(2)]
    report = Accumulator(model, memory_limit=tight_limit(model, halves[0])).backward_all(halves)
    assert report.grad_accum > 1
    assert_matches(report, model, expected, FLOAT32)


@CHECKPOINTING
def test_lora_dropout_raises_no_false_alarm_and_evaluation_turns_it_off(reentrant):
    model, batch = lora(reentrant, dropout=0.3), text()
    accumulator = Accumulator(model, memory_limit=tight_limit(model, batch))
    assert accumulator.backward(batch).grad_accum > 1
    loss = accumulator.evaluate([batch]).loss
    assert relative_error(loss, own_loss(model.eval(), batch).detach()) <= FLOAT32


def test_lora_fits_when_one_sample_does_not(caplog):
    model = lora(None, layers=4)
    batch = {key: rows[1:] for key, rows in text(2, 64).items()}
    expected, limit = unsplit(model, own_loss, batch), tight_limit(model, batch, share=0.7)
    report = Accumulator(model, grad_accum=NO_PROBE, memory_limit=limit).backward(batch)
    assert "in chunks" in caplog.text
    assert_matches(report, model, expected, FLOAT32)
