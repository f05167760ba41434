import pytest
import torch

from autoaccum import Accumulator
from tests.integrations.loops import lightning_module, lightning_trainer, with_lightning
from tests.integrations.support import (
    FLOAT32,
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

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def check(model, tolerance, settings=None, clip=None, autocast=None, **options):
    data = text(28)
    batches, before = batches_of(data, 12), weights(model)
    update, losses = trained(model, batches, clip=clip, autocast=autocast)
    limit = tight_limit(
        model, batches[0], torch.autocast("cpu", autocast, bool(autocast))(own_loss)
    )
    sizes = spy_on_sizes(model)
    logged = with_lightning(
        model, samples_of(data), 12, clip, settings, memory_limit=limit, **options
    )
    assert max(sizes) < 12
    assert relative_error(weights(model) - before, update) <= tolerance
    assert logged == pytest.approx(losses, rel=max(tolerance, 1e-6))  # Lightning logs in float32.


@pytest.mark.parametrize("grad_accum", ["auto", RETRIED], ids=["probed", "retried"])
def test_a_lightning_module_gets_the_unsplit_update_and_loss(grad_accum):
    check(build("BertForMaskedLM"), 1e-9, clip=0.5, grad_accum=grad_accum)


def test_lightnings_bf16_applies_to_every_micro_batch():
    model = build("GPT2LMHeadModel").float()
    check(model, 2e-2, {"precision": "bf16-mixed"}, autocast=torch.bfloat16)


def test_lightnings_scaler_is_applied_once_and_clipping_sees_unscaled_gradients():
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    model = build("GPT2LMHeadModel").float()
    check(model, 5e-3, {"plugins": plugin}, 0.5, torch.float16, grad_accum=RETRIED)
    assert scaler.get_scale() == 1024


def test_a_validation_step_can_split_under_lightnings_inference_mode():
    model, batch, reports = build("GPT2LMHeadModel"), text(), []
    expected = own_loss(model, batch).detach()
    accumulator = Accumulator(model, memory_limit=tight_limit(model, batch, share=0.2))
    module = lightning_module(model)
    module.validation_step = lambda batch: reports.append(accumulator.evaluate([batch]))
    loader = torch.utils.data.DataLoader(samples_of(batch), 12)
    lightning_trainer().validate(module, loader, verbose=False)
    assert reports[0].grad_accum > 1
    assert relative_error(reports[0].loss, expected) <= FLOAT32


@pytest.mark.parametrize("settings", [{"accumulate_grad_batches": 2}, {"gradient_clip_val": 1.0}])
def test_lightning_refuses_the_settings_that_would_be_ignored(settings):
    with pytest.raises(Exception, match="not supported for manual optimization"):
        with_lightning(build("GPT2LMHeadModel"), samples_of(text()), 12, settings=settings)
