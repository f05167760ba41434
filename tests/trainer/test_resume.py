import shutil
import signal

import pytest
import torch
from torch.optim import lr_scheduler as schedules
from torch.optim.swa_utils import SWALR
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler

from autoaccum import Callback, Checkpoints, EarlyStopping
from tests.support import NO_PROBE, cap, cross_entropy, mlp, relative_error, weights
from tests.trainer.runs import (
    AtStep,
    Augmented,
    Stream,
    batches_of,
    noisy_run,
    outcome,
    plain_loop,
    seed_all,
    trainer_of,
)

pytestmark = pytest.mark.filterwarnings("error:Detected call of")


def assert_resumes_from_every_step(tmp_path, build, steps=None):
    """Each checkpoint of an unbroken run, alone in a folder, must lead to the same end."""
    kept = {}

    class Keeper(Callback):  # A step's file is written again when its epoch ends.
        def on_step(self, trainer, report):
            kept.update({path.read_bytes(): path.name for path in tmp_path.glob("whole/step-*")})

        def on_epoch_end(self, trainer):
            self.on_step(trainer, None)

        on_fit_end = on_epoch_end

    whole = build(checkpoints=Checkpoints(tmp_path / "whole", "1ba"), callbacks=[Keeper()])
    whole.fit()
    assert len(set(kept.values())) == whole.step
    for index, (content, name) in enumerate(kept.items()):
        if steps is None or int(name[5:-3]) in steps:
            folder = tmp_path / str(index)
            folder.mkdir()
            (folder / name).write_bytes(content)
            resumed = build(checkpoints=Checkpoints(folder, "99ep"), callbacks=[], seed=7)
            resumed.fit(resume=True)
            assert outcome(resumed) == outcome(whole), name
    return whole


def own():
    return torch.Generator().manual_seed(torch.initial_seed())


LOADERS = {
    "shuffled": None,
    "own generator": lambda data: DataLoader(Augmented(*data), 8, shuffle=True, generator=own()),
    "weighted": lambda data: DataLoader(
        Augmented(*data), 8, sampler=WeightedRandomSampler(range(1, 23), 22, generator=own())
    ),
    "set_epoch": lambda data: DataLoader(
        Augmented(*data), 8, sampler=DistributedSampler(data[0], num_replicas=1, rank=0)
    ),
    "no length": lambda data: Stream(DataLoader(Augmented(*data), 8, shuffle=True)),
}


@pytest.mark.parametrize("duration", ["2ep", "6ba"])
@pytest.mark.parametrize("loader", LOADERS)
def test_a_resumed_run_is_bit_identical(tmp_path, loader, duration):
    options = {"loader": LOADERS[loader], "max_duration": duration}
    assert_resumes_from_every_step(tmp_path, lambda **more: noisy_run(**options, **more))


@pytest.mark.parametrize(
    "options",
    [
        {"batches_per_step": 2},
        {"batches_per_step": "all"},
        {"eval_interval": "2ba"},
        {"max_duration": "1.5ep", "eval_interval": "0.5ep"},
        {"memory_limit": "3600B"},
        {"memory_limit": "3600B", "grad_accum": "auto"},
    ],
    ids=str,
)
def test_a_resumed_run_is_bit_identical_with(tmp_path, options):
    whole = assert_resumes_from_every_step(tmp_path, lambda **more: noisy_run(**options, **more))
    assert (max(outcome(whole)["splits"]) > 1) == ("memory_limit" in options)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_resumed_run_is_bit_identical_with_workers(tmp_path, persistent):
    def loader(data):
        dataset = (TensorDataset if persistent else Augmented)(*data)
        workers = {"num_workers": 1, "multiprocessing_context": "fork"}
        return DataLoader(dataset, 8, shuffle=True, persistent_workers=persistent, **workers)

    assert_resumes_from_every_step(tmp_path, lambda **more: noisy_run(loader, **more), (2, 3, 4))


def test_a_generator_is_read_again_up_to_the_step(tmp_path):
    def loader(data):
        return ((data[0][i : i + 4], data[1][i : i + 4]) for i in range(9))

    assert_resumes_from_every_step(
        tmp_path, lambda **more: noisy_run(loader, max_duration="4ba", **more)
    )


def test_a_generator_shared_by_the_loader_and_the_loss_is_restored(tmp_path):
    def build(**more):
        generator = torch.Generator().manual_seed(more.get("seed", 0))
        return noisy_run(
            lambda data: DataLoader(TensorDataset(*data), 8, shuffle=True, generator=generator),
            compute_loss=lambda m, b: cross_entropy(
                m, (b[0] + torch.rand(4, generator=generator), b[1])
            ),
            eval_dataloader=None,
            **more,
        )

    assert_resumes_from_every_step(tmp_path, build)


SCHEDULERS = {
    "lambda": lambda o: schedules.LambdaLR(o, lambda step: 0.9**step),
    "milestones": lambda o: schedules.MultiStepLR(o, [1, 4]),
    "one cycle": lambda o: schedules.OneCycleLR(o, 0.1, total_steps=7),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", gamma=0.9),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.CosineAnnealingLR(o, 4)], [3]
    ),
    "chained": lambda o: schedules.ChainedScheduler(
        [schedules.StepLR(o, 2), schedules.ConstantLR(o)]
    ),
    "averaging": lambda o: SWALR(o, 0.01, anneal_epochs=4),
    "two": lambda o: [
        schedules.ExponentialLR(o, 0.9),
        schedules.ReduceLROnPlateau(o, patience=0, threshold=0.5),
    ],
}


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_schedulers_resume_exactly(tmp_path, scheduler, interval):
    options = {"scheduler": SCHEDULERS[scheduler], "scheduler_interval": interval}
    assert_resumes_from_every_step(tmp_path, lambda **more: noisy_run(**options, **more), (3, 4))


@pytest.mark.parametrize(
    "name", ["SGD", "NAdam", "ASGD", "RMSprop", "Adagrad", "Adafactor", "Rprop"]
)
def test_optimizers_resume_exactly(tmp_path, name):
    optimizer = getattr(torch.optim, name)
    assert_resumes_from_every_step(
        tmp_path, lambda **more: noisy_run(optimizer=optimizer, **more), (2,)
    )


def test_the_loss_scale_resumes(tmp_path):
    scalers = []

    def build(**more):
        scalers.append(torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2))
        return noisy_run(scaler=scalers[-1], **more)

    assert_resumes_from_every_step(tmp_path, build)
    assert {scaler.get_scale() for scaler in scalers} == {32}


def test_early_stopping_resumes_its_count(tmp_path):
    def build(callbacks, **more):
        stopping = EarlyStopping(patience=3, min_delta=10)
        return noisy_run(callbacks=[*callbacks, stopping], eval_interval="1ba", **more)

    assert assert_resumes_from_every_step(tmp_path, build).step == 4


def test_a_callback_that_seeds_at_the_start_does_not_disturb_a_resumed_run(tmp_path):
    class Seeder(Callback):
        def on_fit_start(self, trainer):
            seed_all(3)

    assert_resumes_from_every_step(
        tmp_path, lambda callbacks, **more: noisy_run(callbacks=[*callbacks, Seeder()], **more)
    )


@pytest.mark.parametrize("loader", ["shuffled", "own generator"])
@pytest.mark.parametrize("options", [{}, {"eval_interval": "2ba"}, {"eval_interval": 5}], ids=str)
def test_ctrl_c_at_any_step_loses_nothing(tmp_path, loader, options):
    def plateau(optimizer):
        return schedules.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)

    options = options | {"loader": LOADERS[loader], "scheduler": plateau}
    whole = noisy_run(**options)
    whole.fit()
    for step in range(1, 7):
        ctrl_c = AtStep(step, lambda: signal.raise_signal(signal.SIGINT))
        trainer = noisy_run(
            checkpoints=Checkpoints(tmp_path), callbacks=ctrl_c, seed=step - 1, **options
        )
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(resume=True)
        assert trainer.step == step
    trainer.fit(resume=True)
    assert outcome(trainer) == outcome(whole)


@pytest.mark.parametrize("first", ["1ep", "2ba", "3ba"])
def test_a_finished_run_can_be_extended(tmp_path, first):
    whole = noisy_run(LOADERS["own generator"])
    whole.fit()
    for duration in (first, "2ep"):
        parts = noisy_run(
            LOADERS["own generator"], checkpoints=Checkpoints(tmp_path), max_duration=duration
        )
        parts.fit(resume=True)
    assert torch.equal(weights(parts.model), weights(whole.model))


def test_a_run_saved_at_step_four_takes_six_more_at_the_split_it_learned(tmp_path):
    model, data = mlp(), batches_of(*[8] * 10)
    expected, _ = plain_loop(model, data)
    for duration, learner in (("4ba", model), ("10ba", mlp())):
        cap(learner[0], 2)
        reports = []
        options = {"checkpoints": Checkpoints(tmp_path), "callbacks": reports.append}
        trainer_of(learner, data, max_duration=duration, **options).fit(resume=True)
    assert [(report.grad_accum, report.retries) for report in reports] == [(4, 0)] * 6
    assert relative_error(weights(learner), weights(expected)) < 1e-9


@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE])
def test_a_run_resumed_with_more_or_less_memory_finds_its_own_split(tmp_path, grad_accum):
    model, data = mlp(hidden=64), batches_of(512, 512, 512)
    expected, _ = plain_loop(model, data)
    for steps, limit in enumerate(("400KiB", "100KiB", "10MiB"), start=1):
        options = {"memory_limit": limit, "grad_accum": grad_accum, "max_duration": f"{steps}ba"}
        history = trainer_of(model, data, checkpoints=Checkpoints(tmp_path), **options).fit(True)
    some, less, more = (step.grad_accum for step in history.steps)
    assert less > some > more == 1
    assert relative_error(weights(model), weights(expected)) < 1e-9


def test_a_folder_can_be_moved(tmp_path):
    noisy_run(checkpoints=Checkpoints(tmp_path / "a"), max_duration=1).fit()
    shutil.move(tmp_path / "a", tmp_path / "ünï [b] *")
    reports = []
    noisy_run(checkpoints=Checkpoints(tmp_path / "ünï [b] *"), callbacks=reports.append).fit(True)
    assert len(reports) == 3


class Unfreezer(Callback):
    """Starts with a frozen first layer and without dropout, and changes both after step 2."""

    def __init__(self, adds_group):
        self.adds_group = adds_group

    def on_fit_start(self, trainer):
        trainer.model[0].requires_grad_(False)
        trainer.model[1].eval()

    def on_step(self, trainer, report):
        if trainer.step == 2:
            trainer.model[0].requires_grad_(True)
            trainer.model[1].train()
            trainer.model[-1].bias.requires_grad_(False)
            if self.adds_group:
                layer = [*trainer.model[0].parameters()]
                trainer.optimizers[0].add_param_group({"params": layer, "lr": 0.2})


@pytest.mark.parametrize("adds_group", [False, True])
def test_frozen_weights_modes_and_added_groups_resume(tmp_path, adds_group):
    def optimizer(parameters, lr):
        return torch.optim.AdamW([*parameters][2 if adds_group else 0 :], lr)

    def build(callbacks, **more):
        return noisy_run(None, optimizer, callbacks=[*callbacks, Unfreezer(adds_group)], **more)

    assert_resumes_from_every_step(tmp_path, build, (1, 2, 4))


def test_a_buffer_that_is_not_persistent_resumes(tmp_path):
    def loss(model, batch):
        model.calls += model.training
        return cross_entropy(model, batch) / model.calls.item()

    def build(**more):
        trainer = noisy_run(compute_loss=loss, **more)
        trainer.model.register_buffer("calls", torch.zeros(()), persistent=False)
        return trainer

    assert_resumes_from_every_step(tmp_path, build, (2,))


def test_a_stream_that_goes_on_by_itself_loses_no_batch(tmp_path, caplog):
    model, data = mlp(), batches_of(*[4] * 7)
    expected, queue = plain_loop(model, data)[0], iter(data)
    for duration in ("2ba", "4ba", "7ba"):
        options = {"max_duration": duration, "checkpoints": Checkpoints(tmp_path)}
        trainer_of(model, Stream(queue), **options).fit(resume=True)
    assert torch.equal(weights(model), weights(expected))
    assert "skips none" in caplog.text


def test_a_stream_that_augments_in_its_own_way_goes_on_at_the_same_sample(tmp_path):
    data, seen = batches_of(*[8] * 4), []
    for steps in (2, 4):
        trainer_of(
            mlp(),
            ((x + steps, y) for x, y in data),
            max_duration=f"{steps}ba",
            compute_loss=lambda model, batch: (cross_entropy(model, batch), batch[1]),
            callbacks=lambda report: seen.append(report.outputs.tolist()),
            checkpoints=Checkpoints(tmp_path),
        ).fit(resume=True)
    assert seen == [y.tolist() for _, y in data]
