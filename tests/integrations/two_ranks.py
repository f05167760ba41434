"""Run by two processes: each library's own DDP, with a memory limit on one rank only."""

import sys
import warnings
from functools import partial

import accelerate
import pytest
import torch
import torch.distributed as dist
import tqdm
import transformers

from autoaccum import Auto, SplitWarning
from autoaccum.integrations.transformers import AutoAccumTrainer
from tests.integrations import loops, trainers
from tests.integrations.support import (
    RETRIED,
    batches_of,
    build,
    samples_of,
    spy_on_sizes,
    text,
    tight_limit,
    trained,
)
from tests.support import NO_PROBE, relative_error, weights


def with_accelerate(model, samples, folder, **options):
    return loops.with_accelerate(accelerate.Accelerator(cpu=True), model, samples, 12, **options)


def with_transformers(model, samples, folder, **options):
    args = loops.training_arguments(folder, 6, gradient_accumulation_steps=2, ddp_backend="gloo")
    trainer = AutoAccumTrainer(model, args, train_dataset=samples, accumulator_kwargs=options)
    return loops.logged_losses(trainer)


def with_lightning(model, samples, folder, **options):
    # Its own sampler would shuffle.
    settings = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    share = samples[dist.get_rank() :: 2]
    return loops.with_lightning(model, share, 12, settings=settings, **options)


def run(loop, folder, rank):
    torch.manual_seed(0)
    model, data = build("BertForMaskedLM"), text(72)
    batches, before = batches_of(data, 24), weights(model)
    update, losses = trained(model, batches)
    limit = tight_limit(model, batches_of(data, 6)[0]) if rank else None
    sizes = spy_on_sizes(model)
    logged = loop(model, samples_of(data), folder, grad_accum=RETRIED, memory_limit=limit)
    return {
        "update": relative_error(weights(model) - before, update),
        "loss": relative_error(logged, losses),
        "split": max(sizes) < 6,
    }


def with_other_trainers(folder, rank):
    """Two ranks that gather their metrics, and make different numbers of calls to do so."""
    settings = {"batch_size": 6, "ddp_backend": "gloo"}
    for make, rows in (trainers.sft, 12), (trainers.dpo, 12), (trainers.grpo, 3):
        expected, peak = trainers.measured(make(folder, rows=rows, **settings))
        options = {"grad_accum": NO_PROBE, "memory_limit": int(0.7 * peak) if rank else None}
        got = trainers.outcome(make(folder, options, rows=rows, **settings))
        trainers.assert_same(got, expected)


def with_negatives_from_both_ranks(folder, rank):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    settings = {"batch_size": 6, "rows": 12, "width": 32, "ddp_backend": "gloo"}
    gathering = partial(MultipleNegativesRankingLoss, gather_across_devices=True)
    with pytest.raises(ValueError, match="gather_across_devices"):
        trainers.embedder(folder, {}, loss=gathering, **settings)
    expected = trainers.outcome(trainers.embedder(folder, loss=gathering, **settings))
    options = {"grad_accum": Auto(max_microbatch_size=2 if rank else None)}
    update, logs = trainers.outcome(trainers.embedder(folder, options, **settings))
    trainers.assert_same((update, logs[:-1]), (expected[0], expected[1][:-1]))


def with_evaluation(folder, rank):
    """The ranks count different numbers of tokens."""
    torch.manual_seed(0)
    model, samples = build("LlamaForCausalLM"), samples_of(text(12))
    args = loops.training_arguments(folder, 6, per_device_eval_batch_size=6, ddp_backend="gloo")
    expected = transformers.Trainer(model, args).predict(samples)
    options = {"grad_accum": Auto(max_microbatch_size=2 if rank else None)}
    got = AutoAccumTrainer(model, args, accumulator_kwargs=options).predict(samples)
    torch.testing.assert_close(got[:2], expected[:2])
    assert got.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


def with_the_callback(folder, rank):
    """Only one rank splits, and the reference is one process with both ranks' samples."""
    from lightning.pytorch.strategies import DDPStrategy

    from tests.integrations.lightning_modules import Busy, Coupled, Tagger, fit, loader, tagged

    class Gathering(Tagger):
        def training_step(self, batch, batch_idx):
            return self.all_gather(self.entropy(batch)[0], sync_grads=True).mean()

    class GatheringInValidation(Tagger):
        def validation_step(self, batch, batch_idx):
            self.log("ranks", float(len(self.all_gather(batch[1]))))

    class Logging(Tagger):
        def training_step(self, batch, batch_idx):
            self.log("own", self.figure(batch[1]).float())
            return self.entropy(batch)[0]

    def on_two_ranks(module, **settings):
        strategy = DDPStrategy(gradient_as_bucket_view=True)
        settings |= {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
        return fit(module, options, [loader(own, 6)] * 2, **settings)

    data, options = tagged(48), {"grad_accum": Auto(max_microbatch_size=2 if rank else None)}
    own = [field.unflatten(0, (4, 2, 6))[:, rank].flatten(0, 1) for field in data]
    for kind in Busy, Coupled:
        plain, settings = Tagger(), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
        plain.entropy = partial(kind.entropy, plain)
        update, seen = on_two_ranks(module := kind(), **settings)
        assert relative_error(update, fit(plain, None, [loader(data)], **settings)[0]) <= 1e-9
        assert module.labels["fit"] == own[1][:, 0].tolist()
        tokens = (data[1] >= 0).sum()
        assert module.meters["fit"]["running"].compute() == tokens
        assert kind is Coupled or seen[-1][1]["fit tokens_epoch"] == tokens
    for figure in torch.sum, lambda labels: labels.double().std():
        (module := Logging()).figure = figure
        update, seen = on_two_ranks(module)
        assert relative_error(update, fit(Tagger(), None, [loader(data)])[0]) <= 1e-9
        assert seen[3][1]["own"] == pytest.approx(figure(own[1][-6:]).item())
    with pytest.warns(UserWarning, match="not split, since it talks"):
        assert on_two_ranks(GatheringInValidation())[1][-1][1]["ranks"] == 2
    with pytest.raises(ValueError, match="talks to the other ranks"):
        on_two_ranks(Gathering())


if __name__ == "__main__":
    warnings.simplefilter("error", SplitWarning)
    tqdm.tqdm.monitor_interval = 0  # As in conftest.py.
    folder, rank = sys.argv[1], accelerate.PartialState(cpu=True).process_index
    for compare in with_other_trainers, with_negatives_from_both_ranks, with_evaluation:
        compare(folder, rank)
    everything = with_accelerate, with_transformers, with_lightning
    results = {loop.__name__: run(loop, folder, rank) for loop in everything}
    with_the_callback(folder, rank)
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()
