import pytest
import torch
from torch import nn

from autoaccum import Accumulator, estimate_memory
from tests.integrations.loops import with_accelerate
from tests.integrations.support import (
    RETRIED,
    batches_of,
    build,
    own_loss,
    samples_of,
    spy_on_sizes,
    text,
    tight_limit,
    trained,
)
from tests.support import relative_error, weights

accelerate = pytest.importorskip("accelerate")


def check(accelerator, model, tolerance, autocast=None, **options):
    data = text(28)
    batches, before = batches_of(data, 12), weights(model)
    update, losses = trained(model, batches, clip=0.5, autocast=autocast)
    limit = tight_limit(
        model, batches[0], torch.autocast("cpu", autocast, bool(autocast))(own_loss)
    )
    sizes = spy_on_sizes(model)
    logged = with_accelerate(
        accelerator, model, samples_of(data), 12, 0.5, memory_limit=limit, **options
    )
    assert max(sizes) < 12
    assert relative_error(weights(model) - before, update) <= tolerance
    assert logged == pytest.approx(losses, rel=tolerance)


@pytest.mark.parametrize("grad_accum", ["auto", RETRIED], ids=["probed", "retried"])
def test_an_accelerate_loop_gets_the_unsplit_update_and_loss(grad_accum):
    check(accelerate.Accelerator(cpu=True), build("BertForMaskedLM"), 1e-9, grad_accum=grad_accum)


def test_accelerates_bf16_applies_to_every_micro_batch():
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    check(accelerator, build("GPT2LMHeadModel").float(), 2e-2, torch.bfloat16)


def test_accelerates_scaler_is_applied_once_and_clipping_sees_unscaled_gradients():
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="fp16")
    # Accelerate turns fp16 on for accelerators only.
    accelerator.native_amp = True
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    check(accelerator, build("GPT2LMHeadModel").float(), 5e-3, torch.float16, grad_accum=RETRIED)
    assert accelerator.scaler.get_scale() == 1024


def test_rounding_under_accelerates_own_autocast_raises_no_false_alarm():
    class Rounding(nn.Linear):
        def forward(self, inputs):
            # As on a GPU, where each batch size has its own kernel and so its own last bit.
            return super().forward(inputs) * (1 + len(inputs) % 2 * 2**-7)

    model = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(Rounding(4, 3))
    batch = 5 * torch.randn(8, 4), torch.randint(3, (8,))
    assert Accumulator(model, grad_accum=2).backward(batch).grad_accum == 2


def test_the_probe_sees_through_a_prepared_optimizer():
    model, batch = build("GPT2LMHeadModel"), text()
    plain = torch.optim.AdamW(model.parameters())
    expected = estimate_memory(model, batch, optimizers=plain).optimizer_state
    prepared = accelerate.Accelerator(cpu=True).prepare(plain)
    assert estimate_memory(model, batch, optimizers=prepared).optimizer_state == expected > 0
