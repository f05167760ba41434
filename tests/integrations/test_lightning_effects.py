"""What a step leaves behind, compared with Lightning's own unsplit run."""

from collections import Counter

import pytest
import torch

from autoaccum import SplitWarning
from tests.support import NO_PROBE, cap, cpu_only, each_device

lightning = pytest.importorskip("lightning")

from torchmetrics import CatMetric, MaxMetric, MeanMetric  # noqa: E402
from torchmetrics.functional.classification import multiclass_f1_score  # noqa: E402

from tests.integrations.lightning_modules import (  # noqa: E402
    Coupled,
    Tagger,
    assert_same,
    fit,
    loader,
    tagged,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torchmetrics")
device = each_device()


class Validated(Tagger):
    def __init__(self, report):
        super().__init__()
        self.report, self.kept, self.mean = report, [], MeanMetric()

    def validation_step(self, batch, batch_idx):
        self.report(self, self.entropy(batch)[0], Coupled.entropy(self, batch)[0])

    def on_validation_epoch_end(self):
        if self.kept:
            self.log("kept", torch.stack([item["value"] for item in self.kept]).mean())


REPORTS = {
    "second": lambda m, padded, coupled: m.log_dict({"a_loss": padded, "b_loss": coupled}),
    "item": lambda m, padded, coupled: m.log("val_loss", coupled.item()),
    "item beside": lambda m, padded, coupled: m.log_dict({"a": padded, "loss": padded.item()}),
    "unnamed": lambda m, padded, coupled: m.log("nce", coupled),
    "padded": lambda m, padded, coupled: m.log("entropy", padded),
    "perplexity": lambda m, padded, coupled: m.log_dict({"loss": padded, "ppl": padded.exp()}),
    "list": lambda m, padded, coupled: m.kept.append({"value": padded}),
    "metric": lambda m, padded, coupled: m.mean.update(coupled) or m.log("val", m.mean),
}


@pytest.mark.parametrize("name", REPORTS)
def test_validation_reports_the_whole_batchs_losses_under_any_name(name):
    loaders, split = [loader(tagged(12)), loader(tagged(20))], Validated(REPORTS[name])
    cap(split.net, 5)
    expected = fit(Validated(REPORTS[name]), None, loaders, num_sanity_val_steps=0)
    assert_same(fit(split, {"grad_accum": NO_PROBE}, loaders, num_sanity_val_steps=0), expected)


@pytest.mark.parametrize("average", ["micro", "macro"])
def test_validation_reports_a_functional_metric_of_the_whole_batch(average):
    class Scored(Tagger):
        def validation_step(self, batch, batch_idx):
            loss, logits = self.entropy(batch)
            score = multiclass_f1_score(logits[:, 0], batch[1][:, 0], 3, average)
            self.log_dict({"val_loss": loss, "f1": score})

    loaders, split = [loader(tagged(12)), loader(tagged(20))], Scored()
    cap(split.net, 5)
    assert_same(fit(split, {"grad_accum": NO_PROBE}, loaders), fit(Scored(), None, loaders))


def test_the_loss_is_logged_exactly_by_any_reduction_and_with_an_empty_part():
    class Logging(Tagger):
        def __init__(self):
            super().__init__()
            self.worst, self.all = MaxMetric(), CatMetric()

        def training_step(self, batch, batch_idx):
            loss = self.entropy(batch)[0]
            for reduction in "mean", "sum", "max":
                self.log(reduction, loss, reduce_fx=reduction, on_epoch=True)
            self.log("item", loss.item())
            self.log("worst", self.worst(loss))
            self.all.update(loss)
            return loss

    x, y = tagged(24)
    y[:4] = -100
    plain, split, loaders = Logging(), Logging(), [loader((x, y))]
    assert_same(fit(split, {"grad_accum": 3}, loaders), fit(plain, None, loaders))
    torch.testing.assert_close(split.all.compute(), plain.all.compute())


@cpu_only
def test_a_batch_size_is_a_count_also_where_all_parts_are_equal():
    class Sized(Tagger):
        def training_step(self, batch, batch_idx):
            loss = self(batch[0]).square().mean()
            self.log("loss", loss, on_epoch=True, batch_size=len(batch[0]))
            return loss

    assert_same(fit(Sized(), {"grad_accum": 3, "reduction": "mean"}), fit(Sized()))


@cpu_only
def test_a_counter_of_steps_rises_once_and_one_of_samples_adds_up():
    class Counting(Tagger):
        def __init__(self):
            super().__init__()
            self.steps, self.phase, self.samples, self.tally = 0, 0, 0, Counter()

        def training_step(self, batch, batch_idx):
            self.steps, self.phase = self.steps + 1, (self.phase + 1) % 2
            self.samples += len(batch[0])
            self.tally["steps"] += 1
            self.optimizers().param_groups[0]["lr"] = 0.01 * self.steps
            return self.entropy(batch)[0] * (self.tally["steps"] + self.phase)

    split = Counting()
    cap(split.net, 5)
    assert_same(fit(split, {"grad_accum": NO_PROBE}), fit(Counting()))
    assert (split.steps, split.phase, split.samples, split.tally) == (3, 1, 30, {"steps": 3})


@cpu_only
def test_a_scheduler_inside_the_step_warns():
    class Stepping(Tagger):
        def training_step(self, batch, batch_idx):
            self.optimizers().param_groups[0]["lr"] *= 0.9
            return self.entropy(batch)[0]

    with pytest.warns(SplitWarning, match="learning rate each time"):
        fit(Stepping(), {"grad_accum": 3})
