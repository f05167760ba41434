import copy
import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from autoaccum import Auto, Callback, Checkpoints, EarlyStopping
from tests.support import mlp, relative_error, weights
from tests.trainer import format_fixture
from tests.trainer.runs import AtStep, batches_of, noisy_run, outcome, plain_loop, trainer_of


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


@pytest.fixture(scope="module")
def whole():
    trainer = noisy_run()
    trainer.fit()
    return outcome(trainer)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [3, 6]),
        ({"every": "4ba"}, [4, 6]),
        ({"keep": 1}, [6]),
        ({"every": "0.5ep", "keep": None}, [2, 3, 5, 6]),
    ],
)
def test_the_newest_checkpoints_are_kept_and_other_files_left(tmp_path, options, steps):
    (tmp_path / "notes.pt").touch()
    noisy_run(checkpoints=Checkpoints(tmp_path, **options)).fit()
    assert names(tmp_path) == ["notes.pt", *(f"step-{step:08d}.pt" for step in steps)]


def test_a_fresh_fit_never_overwrites_another_run(tmp_path):
    noisy_run(checkpoints=Checkpoints(tmp_path)).fit()
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="resume=True"):
        noisy_run(checkpoints=Checkpoints(tmp_path)).fit()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_a_folder_that_cannot_be_made_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    trainer = noisy_run(checkpoints=Checkpoints(tmp_path / "file"))
    with pytest.raises(OSError, match="Cannot write checkpoints"):
        trainer.fit()
    assert trainer.step == 0


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 0x10]) + data[index + 1 :]


TEARS = {
    "empty": lambda data: b"",
    "cut in half": lambda data: data[: len(data) // 2],
    "last byte missing": lambda data: data[:-1],
    "zeros": lambda data: bytes(len(data)),
    "a hole": lambda data: data[:4096] + bytes(4096) + data[8192:],
    "one bit": lambda data: flipped(data, 500),
    "compression method": lambda data: flipped(data, data.rindex(b"PK\1\2") + 10),
    "attributes": lambda data: flipped(data, data.rindex(b"PK\1\2") + 38),
    "a web page": lambda data: b"<html>Not found</html>",
}


@pytest.mark.parametrize("tear", TEARS)
def test_a_torn_newest_checkpoint_falls_back_with_a_warning(tmp_path, whole, tear):
    noisy_run(checkpoints=Checkpoints(tmp_path, "2ba"), max_duration="4ba").fit()
    newest, reports = tmp_path / "step-00000004.pt", []
    newest.write_bytes(TEARS[tear](newest.read_bytes()))
    trainer = noisy_run(checkpoints=Checkpoints(tmp_path), callbacks=reports.append, seed=1)
    with pytest.warns(UserWarning, match="damaged checkpoint.*step-00000004"):
        trainer.fit(resume=True)
    assert len(reports) == 4
    assert outcome(trainer) == whole
    assert names(tmp_path) == ["step-00000003.pt", "step-00000004.damaged", "step-00000006.pt"]


def test_a_run_does_not_start_afresh_over_damaged_checkpoints(tmp_path):
    (tmp_path / "step-00000003.pt").write_bytes(b"PK")
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="Every checkpoint"):
        noisy_run(checkpoints=Checkpoints(tmp_path)).fit(resume=True)


def test_a_half_written_file_is_ignored_and_cleared_away(tmp_path):
    (tmp_path / "step-00000005.pt.partial").write_bytes(b"PK")
    noisy_run(checkpoints=Checkpoints(tmp_path, keep=1)).fit(resume=True)
    assert names(tmp_path) == ["step-00000006.pt"]


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (torch.distributed.DistBackendError("NCCL error: Failed to CUDA calloc"), "Memory ran out"),
        (torch.OutOfMemoryError("CUDA out of memory."), "Memory ran out"),
        (OSError("on rank 1, NCCL error in: remote process exited"), "could not communicate"),
    ],
)
def test_a_failed_save_that_is_not_the_disks_fault_names_its_cause(
    tmp_path, monkeypatch, error, cure
):
    def fail(*args):
        raise error

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(OSError, match=cure) as caught:
        noisy_run(checkpoints=Checkpoints(tmp_path)).fit()
    assert str(error) in str(caught.value) and "Make room" not in str(caught.value)


@pytest.mark.parametrize("failure", ["write", "fsync"])
def test_a_full_disk_loses_no_earlier_checkpoint(tmp_path, monkeypatch, whole, failure):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill():
        if failure == "write":
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        else:
            monkeypatch.setattr(os, "fsync", no_space)

    trainer = noisy_run(checkpoints=Checkpoints(tmp_path, keep=1), callbacks=AtStep(4, fill))
    try:
        with pytest.raises(OSError, match=r"(too large|No space).*Earlier checkpoints are intact"):
            trainer.fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        monkeypatch.undo()
    assert names(tmp_path) == ["step-00000003.pt"]
    trainer = noisy_run(checkpoints=Checkpoints(tmp_path), seed=1)
    trainer.fit(resume=True)
    assert outcome(trainer) == whole


def test_checkpoints_stay_readable_when_torchs_checksums_are_switched_off(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        noisy_run(checkpoints=Checkpoints(tmp_path)).fit()
        assert not torch.serialization.get_crc32_options()
    finally:
        torch.serialization.set_crc32_options(True)
    assert len(noisy_run(checkpoints=Checkpoints(tmp_path)).fit(resume=True).steps) == 6


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_code_is_not_run(tmp_path):
    torch.save({"version": 1, "model": MakesFolder(tmp_path / "ran")}, tmp_path / "step-1.pt")
    with pytest.raises(ValueError, match="pickled code"):
        noisy_run(checkpoints=Checkpoints(tmp_path)).fit(resume=True)
    assert not (tmp_path / "ran").exists()


def test_state_that_needs_pickled_code_is_refused_before_the_first_step(tmp_path):
    class Keeper(Callback):
        def state_dict(self):
            return {"where": tmp_path}

    trainer = noisy_run(checkpoints=Checkpoints(tmp_path), callbacks=Keeper())
    with pytest.raises(TypeError, match=r"Keeper.*where.*plain Python values"):
        trainer.fit()
    assert trainer.step == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": 99}, "Upgrade.*another program"),
        ({"w": 1}, "not an autoaccum checkpoint"),
        ({"version": 1, "model": {}}, "not an autoaccum checkpoint.*load them into the model"),
        ({"version": "2.1.0"}, "not an autoaccum checkpoint"),
    ],
)
def test_a_file_of_another_format_is_named(tmp_path, content, message):
    torch.save(content, tmp_path / "step-00000001.pt")
    with pytest.raises(ValueError, match=message):
        noisy_run(checkpoints=Checkpoints(tmp_path)).fit(resume=True)


@pytest.mark.parametrize("change", ["shape", "layers", "optimizer", "groups"])
def test_a_checkpoint_of_another_set_up_is_refused_with_the_weights_intact(tmp_path, change):
    data = batches_of(2)
    trainer_of(mlp(), data, checkpoints=Checkpoints(tmp_path)).fit()
    model = mlp(hidden=8 + (change == "shape"), between=[torch.nn.ReLU()] * (change == "layers"))
    kind = torch.optim.Adam if change == "optimizer" else torch.optim.SGD
    optimizer, before = (
        kind((model[0] if change == "groups" else model).parameters()),
        weights(model),
    )
    with pytest.raises(ValueError, match="another set-up"):
        trainer_of(model, data, optimizers=optimizer, checkpoints=Checkpoints(tmp_path)).fit(True)
    assert torch.equal(weights(model), before)


def scored_run(folder, scores, **options):
    metrics = {"score": lambda outputs, targets: scores[trainer.step - 1]}
    checkpoints = Checkpoints(folder, best="max:score")
    trainer = noisy_run(checkpoints=checkpoints, metrics=metrics, eval_interval="1ba", **options)
    return trainer, checkpoints


def test_the_best_weights_are_kept(tmp_path):
    seen = []
    trainer, checkpoints = scored_run(
        tmp_path,
        [1, 5, 2, 5, torch.nan, 3],
        callbacks=lambda _: seen.append(weights(trainer.model)),
    )
    with pytest.raises(FileNotFoundError, match="best="):
        checkpoints.load_best(trainer.model)
    trainer.fit()
    checkpoints.load_best(trainer.model)
    assert torch.equal(weights(trainer.model), seen[1])


@pytest.mark.parametrize("crash", [3, 6])
def test_a_best_newer_than_the_checkpoint_survives_a_worse_rerun(tmp_path, crash):
    trainer, _ = scored_run(tmp_path, range(1, 7), callbacks=AtStep(crash, lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    best = (tmp_path / "best.pt").read_bytes()
    scored_run(tmp_path, [crash - 1.5] * 6)[0].fit(resume=True)
    assert (tmp_path / "best.pt").read_bytes() == best


class Counting(Callback):
    def __init__(self, key="count"):
        self.state = {key: 0}

    def on_step(self, trainer, report):
        self.state = {key: count + 1 for key, count in self.state.items()}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_renamed_callback_gets_its_state_and_an_unrelated_one_does_not(tmp_path):
    def run(duration, *callbacks):
        options = {"max_duration": duration, "checkpoints": Checkpoints(tmp_path)}
        trainer_of(mlp(), batches_of(2, 2), callbacks=callbacks, **options).fit(resume=True)

    run("1ep", Counting())
    unrelated, renamed = type("Other", (Counting,), {})("seen"), type("New", (Counting,), {})()
    run("2ep", unrelated, renamed)
    assert (unrelated.state, renamed.state) == ({"seen": 2}, {"count": 4})


@pytest.mark.parametrize("version", [1, 2, 3])
def test_early_stopping_gets_its_state_from_a_stored_checkpoint(tmp_path, version):
    shutil.copytree(Path(__file__).parent / "fixtures" / f"format-{version}", tmp_path / "run")
    trainer = format_fixture.trainer(tmp_path / "run", mlp(), "2ba", stopping := EarlyStopping())
    (results,) = trainer.fit(resume=True).evaluations.values()
    assert stopping.state_dict() == {"best": results["loss"], "misses": 0}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_checkpoint_keeps_loading_and_resuming(tmp_path, version):
    shutil.copytree(Path(__file__).parent / "fixtures" / f"format-{version}", tmp_path / "run")
    model, data = format_fixture.model_and_batches()
    expected, losses = plain_loop(copy.deepcopy(model), data * 2)
    reports = []
    history = format_fixture.trainer(tmp_path / "run", mlp(), "2ep", reports.append).fit(True)
    assert len(reports) == 4
    assert [float(step.loss) for step in history.steps] == pytest.approx(losses, rel=1e-9)
    Checkpoints(tmp_path / "run").load_best(model)
    assert relative_error(weights(model), weights(expected)) < 1e-9


def test_another_batch_size_is_refused_in_the_middle_of_an_epoch(tmp_path):
    def run(sizes, duration):
        options = {"max_duration": duration, "checkpoints": Checkpoints(tmp_path)}
        return trainer_of(mlp(), batches_of(*sizes), **options).fit(resume=True)

    run([2] * 4, "3ba")
    with pytest.raises(ValueError, match="middle of an epoch of 4 steps"):
        run([4] * 2, "2ep")
    run([2] * 4, "1ep")
    assert run([4] * 2, "2ep").steps[-1].samples == 4


@pytest.mark.parametrize("fixed", [True, False])
def test_numpy_numbers_are_taken_and_stored_as_pythons(tmp_path, fixed):
    def run(whole, real):
        auto = Auto(headroom=real(0.25), max_microbatch_size=whole(4), probe=False)
        trainer = noisy_run(
            grad_accum=whole(2) if fixed else auto,
            memory_limit=whole(2**24),
            batchnorm_group=whole(2),
            batches_per_step=whole(2),
            max_duration=whole(2),
            eval_interval=whole(1),
            clip_grad_norm=real(0.5),
            callbacks=EarlyStopping(patience=whole(3), min_delta=real(0.25)),
            checkpoints=Checkpoints(tmp_path / whole.__name__, whole(1), whole(1)),
        )
        trainer.fit()
        return repr(outcome(trainer))

    assert run(np.int64, np.float32) == run(int, float)
