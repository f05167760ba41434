"""What a step leaves behind, compared with Lightning's own unsplit run."""

from collections import Counter, UserList

import pytest
import torch

from autoaccum import Auto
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
    assert_same(fit(split, {"grad_accum": Auto(max_microbatch_size=5)}), fit(Counting()))
    assert (split.steps, split.phase, split.samples, split.tally) == (3, 1, 30, {"steps": 3})


def cool(module, loss, logits, y):
    module.temp *= 0.9


def log_a_part_of_the_loss(module, loss, logits, y):
    module.log("part", loss)
    loss += logits.mean() / 10


def collect_negatives(module, loss, logits, y):
    loss += sum(keys.std() for keys in module.kept[-2:]) * logits[:, 0].mean() / 10
    module.kept.append(logits[:, 0].detach())


def feed_and_read_a_metric(module, loss, logits, y):
    module.mean.update(loss, len(y))
    module.log("percent", 100 * module.mean.compute())


ONE_PASS = {
    "count": lambda m, loss, logits, y: m.log("tokens", (y >= 0).sum().float()),
    "sizes": lambda m, loss, logits, y: m.log_dict({"a": loss.item(), "n": y.numel(), "lr": 0.5}),
    "subset": lambda m, loss, logits, y: m.log("mean", logits[y >= 0].mean()),
    "perplexity": lambda m, loss, logits, y: m.log("ppl", loss.exp()),
    "largest": lambda m, loss, logits, y: m.log("largest", logits.abs().max()),
    "part": log_a_part_of_the_loss,
    "outputs": lambda m, loss, logits, y: m.kept.append({"y": y, "loss": loss.detach()}),
}
ONCE = {
    "two entries": lambda m, loss, logits, y: m.kept.extend([loss.item(), logits.mean().item()]),
    "temperature": cool,
    "scheduler": lambda m, *_: m.lr_schedulers().step(),
    "rate": lambda m, *_: (g := m.optimizers().param_groups[0]).update(lr=0.9 * g["lr"]),
    "f1": lambda m, loss, logits, y: m.log("f1", multiclass_f1_score(logits[:, 0], y[:, 0], 3)),
    "in Python": lambda m, loss, logits, y: m.log("root", (y >= 0).sum().item() ** 0.5),
    "largest mean": lambda m, loss, logits, y: m.log("largest", logits.mean(0).max()),
    "classes": lambda m, loss, logits, y: m.kept.append(logits.detach().sum((0, 1))),
    "tokens": lambda m, loss, logits, y: m.kept.extend(y[y >= 0].tolist()),
    "negatives": collect_negatives,
    "running": feed_and_read_a_metric,
}


@pytest.mark.parametrize("name", ONE_PASS | ONCE)
def test_a_training_step_leaves_what_it_would_unsplit(name):
    class Effective(Tagger):
        def __init__(self):
            super().__init__()
            self.temp, self.kept, self.mean, self.sizes = 1.0, [], MeanMetric(), UserList()

        def training_step(self, batch, batch_idx):
            self.sizes.append(len(batch[0]))
            loss, logits = self.entropy((batch[0] / self.temp, batch[1]))
            self.effect(self, loss, logits, batch[1])
            return loss

    plain, split, loaders = Effective(), Effective(), [loader(tagged(36))]
    plain.effect = split.effect = (ONE_PASS | ONCE)[name]
    assert_same(fit(split, {"grad_accum": 3}, loaders), fit(plain, None, loaders))
    torch.testing.assert_close([split.temp, split.kept], [plain.temp, plain.kept])
    assert name in ONCE or split.sizes[-6:] == [4] * 6
