"""Each test compares a run with AutoAccumCallback with Lightning's own unsplit run."""

import pickle
from collections import UserDict
from itertools import product

import pytest
import torch

from autoaccum import Auto, memory_limit
from tests.support import NO_PROBE, cap, cpu_only, each_device, scaled, scaled_limit

lightning = pytest.importorskip("lightning")

from autoaccum.integrations.lightning import AutoAccumCallback  # noqa: E402
from tests.integrations.lightning_modules import (  # noqa: E402
    Busy,
    Coupled,
    Tagger,
    assert_same,
    fit,
    loader,
    tagged,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torchmetrics")
device = each_device()
THIRDS = {"grad_accum": 3}


def compare(kind, options=THIRDS, tolerance=1e-9, **settings):
    assert_same(fit(kind(), options, **settings), fit(kind(), **settings), tolerance)


def both_loaders():
    return [loader(tagged()), loader(tagged(20, seed=1))]


@pytest.mark.parametrize("grad_accum", [1, NO_PROBE])
def test_logs_metrics_lists_and_outputs_count_each_batch_once(grad_accum):
    plain, split = Busy(), Busy()
    expected = fit(plain, None, both_loaders(), max_epochs=2)
    if grad_accum != 1:
        cap(split.net, 5)
    assert_same(fit(split, {"grad_accum": grad_accum}, both_loaders(), max_epochs=2), expected)
    assert split.labels == plain.labels
    torch.testing.assert_close(split.losses, plain.losses)


def test_a_steady_step_with_logs_and_metrics_runs_once_for_each_micro_batch():
    sizes = UserDict({key: [] for key in product(("fit", "val"), (0, 1))})

    class Counting(Busy):
        def step(self, stage, batch):
            sizes[stage, self.current_epoch].append(len(batch[0]))
            return super().step(stage, batch)

        def entropy(self, batch):
            loss, logits = super().entropy(batch)
            self.meters["fit"]["f1"](logits[:, 0], batch[1][:, 0])  # It reads values in Python.
            return 2 * loss, logits

    options = {"grad_accum": Auto(probe=False, max_microbatch_size=4)}
    fit(Counting(), options, [loader(tagged(12))] * 2, max_epochs=2)
    assert sizes["fit", 1] == sizes["val", 1] == [4, 4, 4]


@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE], ids=["probed", "retried"])
def test_training_and_validation_fit_where_lightning_runs_out_of_memory(grad_accum, device):
    class Validated(Tagger):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.entropy(batch)[0])

    loaders, hidden = [loader(tagged(192), 96)] * 2, scaled(64)
    expected = fit(Validated(hidden), None, loaders)
    limit = scaled_limit(400_000)
    module = Validated(hidden).to(device)
    with pytest.raises(torch.OutOfMemoryError), memory_limit(limit, module), torch.no_grad():
        module(tagged(96)[0].to(device))
    del module
    options = {"grad_accum": grad_accum, "memory_limit": limit}
    assert_same(fit(Validated(hidden), options, loaders), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_clip_val": 0.05},
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05},
        {"precision": "64-true", "accumulate_grad_batches": 3},
    ],
)
def test_lightnings_own_settings_keep_working(settings):
    compare(Tagger, max_epochs=2, **settings)


def test_bf16_applies_to_every_micro_batch():
    dtypes = set()

    def module():
        module = Tagger().float()
        module.net.register_forward_hook(lambda _, x, output: dtypes.add(output.dtype))
        return module

    compare(module, tolerance=3e-2, precision="bf16-mixed")
    assert dtypes == {torch.bfloat16}


def test_the_scaler_is_applied_once_and_clipping_sees_unscaled_gradients(device):
    def run(options):
        scaler = torch.amp.GradScaler(device, init_scale=1024.0)
        plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", device, scaler)
        settings = {"plugins": plugin, "gradient_clip_val": 0.2, "accumulate_grad_batches": 2}
        return fit(Tagger().float(), options, **settings)

    assert_same(run(THIRDS), run(None), 5e-3)


@cpu_only
def test_backward_hooks_see_what_they_would():
    class Watched(Tagger):
        def backward(self, loss):
            (2 * loss).backward()

        def note(self, *_):
            grad = self.net[0].weight.grad
            self.seen = [*getattr(self, "seen", []), -1.0 if grad is None else grad.norm().item()]

        on_before_zero_grad = on_before_backward = on_after_backward = note

    plain, split = Watched(), Watched()
    assert_same(fit(split, THIRDS), fit(plain))
    assert split.seen == pytest.approx(plain.seen)


@cpu_only
def test_an_optimizer_may_run_the_step_many_times():
    class Quasi(Tagger):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)

    compare(Quasi, tolerance=1e-7)


def test_a_loss_that_couples_samples_runs_whole_and_measures_once():
    split = Coupled()
    cap(split.net, 6)
    got = fit(split, {"grad_accum": NO_PROBE}, both_loaders())
    assert_same(got, fit(Coupled(), None, both_loaders()))


@cpu_only
def test_a_step_may_be_skipped():
    class Skipping(Tagger):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch, batch_idx)

    class Picky(Tagger):
        def training_step(self, batch, batch_idx):
            return self.entropy(batch)[0] if (batch[1][:, -1] >= 0).any() else None

    compare(Skipping)
    compare(Picky)  # A check sends it to whole-batch mode.
    compare(Picky, {"grad_accum": 6, "reduction": "mean"})


@cpu_only
def test_validation_may_export_tensors_keep_its_modes_and_have_several_loaders():
    class Exporting(Tagger):
        def on_validation_start(self):
            self.net[1].train()

        def validation_step(self, batch, batch_idx, dataloader_idx):
            loss, logits = self.entropy(batch)
            self.log("val_loss", loss * (1 + dataloader_idx))
            self.log("mode", float(self.net[1].training))
            return {"logits": logits.numpy(), "index": batch_idx}

    loaders, split = [loader(tagged()), both_loaders()], Exporting()
    cap(split.net, 5)
    assert_same(fit(split, {"grad_accum": NO_PROBE}, loaders), fit(Exporting(), None, loaders))


@cpu_only
def test_nothing_stays_behind_after_a_run_or_an_error():
    class Failing(Busy):
        def training_step(self, batch, batch_idx):
            result = super().training_step(batch, batch_idx)
            return result if batch_idx == 0 else {}

    callback, module = pickle.loads(pickle.dumps(AutoAccumCallback(grad_accum=2))), Failing()
    with pytest.raises(TypeError, match="without a loss"):
        fit(module, callbacks=[callback])
    assert len(module.losses) == 1
    assert "log" not in vars(module) and "training_step" not in vars(module.trainer.strategy)
    assert "forward" not in vars(module.meters["fit"]["f1"])
    assert_same(fit(Tagger(), callbacks=[callback]), fit(Tagger()))


@cpu_only
def test_what_cannot_work_is_refused_with_its_cure():
    class Streaming(Tagger):
        def training_step(self, dataloader_iter):
            raise AssertionError

    manual = Tagger()
    manual.automatic_optimization = False
    for module, words in (manual, "manual optimization"), (Streaming(), "dataloader_iter"):
        with pytest.raises(ValueError, match=words):
            fit(module, {})
    with pytest.raises(ValueError, match="Set `precision` on Lightning's Trainer"):
        AutoAccumCallback(precision="bf16")
    with pytest.raises(TypeError, match=r"no keyword `memory`. It takes .*memory_limit"):
        AutoAccumCallback(memory="1GB")
