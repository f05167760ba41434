"""A folder belongs to one run at a time."""

import errno
import multiprocessing
import os
import signal

import pytest

from autoaccum import Checkpoints
from autoaccum.trainer.checkpoints import locked
from tests.trainer.runs import AtStep, noisy_run

fcntl = pytest.importorskip("fcntl")


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_refused(folder):
    before = files(folder)
    for resume in (False, True):
        with pytest.raises(FileExistsError, match=r"still going.*another folder"):
            noisy_run(checkpoints=Checkpoints(folder, "1ba", keep=1)).fit(resume)
    assert files(folder) == before


@pytest.mark.parametrize("step", [1, 4], ids=["before a save", "after one"])
def test_a_second_trainer_is_refused_until_the_first_has_finished(tmp_path, step):
    folder, link = tmp_path / "run", tmp_path / "link"
    link.symlink_to(folder)
    intrude = AtStep(step, lambda: assert_refused(link))
    first = noisy_run(checkpoints=Checkpoints(folder), callbacks=intrude)
    first.fit()
    assert sorted(files(folder)) == [".lock", "step-00000003.pt", "step-00000006.pt"]
    assert len(noisy_run(checkpoints=Checkpoints(folder), max_duration=3).fit(True).steps) == 9


def test_a_run_that_raised_holds_nothing_though_its_traceback_lives(tmp_path):
    with pytest.raises(ZeroDivisionError) as _traceback:
        noisy_run(checkpoints=Checkpoints(tmp_path), callbacks=AtStep(4, lambda: 1 / 0)).fit()
    noisy_run(checkpoints=Checkpoints(tmp_path)).fit(resume=True)


def hold_with_a_worker(folder, pipe, other_end):
    other_end.close()
    with locked(folder):
        if not os.fork():  # A worker that lives until the test closes the pipe.
            pipe.send("ready")
        pipe.poll(120)
        os._exit(0)


def test_a_live_process_holds_its_folder_and_a_killed_ones_workers_do_not(tmp_path):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=hold_with_a_worker, args=(tmp_path, theirs, ours))
    process.start()
    theirs.close()
    with ours:
        try:
            assert ours.recv() == "ready"
            assert_refused(tmp_path)
        finally:
            process.kill()
            process.join()
        assert process.exitcode == -signal.SIGKILL and ".lock" in files(tmp_path)
        assert len(noisy_run(checkpoints=Checkpoints(tmp_path)).fit(resume=True).steps) == 6
        assert not ours.poll()  # The worker is still there.


def test_a_file_system_without_locks_trains_and_says_so(tmp_path, monkeypatch, caplog):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    noisy_run(checkpoints=Checkpoints(tmp_path)).fit()
    assert caplog.text.count("Cannot lock") == 1
    noisy_run(checkpoints=Checkpoints(tmp_path)).fit(resume=True)
