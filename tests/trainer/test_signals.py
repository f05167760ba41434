"""Real signals, to a child and its whole group, as a terminal or a scheduler sends them."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from autoaccum import Checkpoints
from tests.trainer.runs import AtStep, noisy_run, outcome

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs process groups")


class Tripwire(TensorDataset):
    """Calls `action` when the `count`-th sample is read, in a worker if there is one."""

    count, action = 0, None

    def __getitem__(self, index):
        self.count -= 1
        if self.count == 0:
            self.action()
        return super().__getitem__(index)


def loader_of(data, workers, count=0, action=None):
    dataset = Tripwire(*data)
    dataset.count, dataset.action = count, action
    context = {"multiprocessing_context": "fork"} if workers else {}
    own = torch.Generator().manual_seed(0)
    return DataLoader(dataset, 4, shuffle=True, generator=own, num_workers=workers, **context)


def run_of(place, workers, action=None, **options):
    """A run that calls `action` at `place`."""
    test = (torch.ones(12, 4).double(), torch.arange(12) % 3)
    count = {"first batch": 1, "late batch": 19}.get(place, 0) if action else 0
    return noisy_run(
        lambda data: loader_of(data, workers, count, action),
        eval_dataloader=loader_of(
            test, workers, 5 * bool(place == "evaluation" and action), action
        ),
        callbacks=AtStep(2, action) if place == "step" and action else None,
        **options,
    )


def child(folder, number, place, workers, options):
    os.setsid()  # From here on, the group holds only this process and its workers.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1  # How soon a dead worker is noticed.
    group = os.getpid()
    checkpoints = Checkpoints(folder, "1ba" if number == signal.SIGKILL else "9ep")
    run = run_of(
        place, workers, lambda: os.killpg(group, number), checkpoints=checkpoints, **options
    )
    try:
        run.fit()
    except KeyboardInterrupt:
        raise SystemExit(130) from None


@pytest.mark.parametrize(
    ("name", "place", "workers", "options"),
    [
        ("SIGINT", "step", 0, {}),
        ("SIGTERM", "late batch", 0, {}),
        ("SIGTERM", "evaluation", 0, {}),
        ("SIGKILL", "late batch", 0, {}),
        ("SIGINT", "late batch", 1, {}),
        ("SIGTERM", "step", 1, {}),
        ("SIGTERM", "late batch", 1, {}),
        ("SIGTERM", "late batch", 1, {"batches_per_step": 2}),
        ("SIGTERM", "evaluation", 1, {}),
    ],
    ids=str,
)
def test_a_signalled_run_saves_exits_and_resumes_exactly(tmp_path, name, place, workers, options):
    number, context = getattr(signal, name), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["autoaccum", "pytest", "torch._dynamo"])
    process = context.Process(target=child, args=(tmp_path, number, place, workers, options))
    process.start()
    try:
        process.join(120)
        assert process.exitcode == (-number if name == "SIGKILL" else 128 + number)
    finally:
        process.kill()
    assert list(tmp_path.glob("step-*.pt"))
    whole = run_of(place, workers, **options)
    whole.fit()
    resumed = run_of(place, workers, checkpoints=Checkpoints(tmp_path), seed=1, **options)
    resumed.fit(resume=True)
    assert outcome(resumed) == outcome(whole)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def test_a_step_over_all_batches_is_rolled_back_instead_of_waited_for(tmp_path):
    options = {"batches_per_step": "all", "checkpoints": Checkpoints(tmp_path, "9ep")}
    trainer = noisy_run(lambda data: loader_of(data, 0, 22 + 9, ctrl_c), **options)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    assert trainer.step == 1
    trainer.fit(resume=True)
    whole = noisy_run(lambda data: loader_of(data, 0), batches_per_step="all")
    whole.fit()
    assert outcome(trainer) == outcome(whole)


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    def twice():
        ctrl_c()
        time.sleep(0.55)  # Sooner, it counts as the same one.
        ctrl_c()

    with pytest.raises(KeyboardInterrupt):
        noisy_run(checkpoints=Checkpoints(tmp_path), callbacks=AtStep(1, twice)).fit()
    assert not list(tmp_path.glob("step-*"))


def test_the_users_handler_runs_after_the_save_and_is_put_back(tmp_path):
    seen = []

    def handler(number, frame):
        seen.append(len(list(tmp_path.glob("step-*"))))

    terminate = AtStep(1, lambda: signal.raise_signal(signal.SIGTERM))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, handler))
        before = {number: signal.getsignal(number) for number in signal.Signals}
        with pytest.raises(SystemExit, match="143"):
            noisy_run(checkpoints=Checkpoints(tmp_path), callbacks=terminate).fit()
        assert {number: signal.getsignal(number) for number in signal.Signals} == before
    assert seen == [1]


def test_a_process_that_a_callback_forks_can_still_be_terminated():
    codes = []

    def fork():
        process = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[15])
        process.start()
        process.join(60)
        codes.append(process.exitcode)

    noisy_run(callbacks=AtStep(1, fork)).fit()
    assert codes == [-signal.SIGTERM]


def test_fit_works_outside_the_main_thread():
    trainer = noisy_run()
    thread = threading.Thread(target=trainer.fit)
    thread.start()
    thread.join()
    assert trainer.step == 6
