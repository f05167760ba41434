import contextlib
import gc
import os
import signal

import pytest
import torch

from tests.emulator.selection import Selection

# The suite runs one worker per core, and so do the processes that it starts.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
torch.set_num_threads(1)

# A progress bar would leave a thread behind, and beside another thread every first step is watched
# for random draws. Later tests would then take twice as long, and depend on their order.
with contextlib.suppress(ImportError):
    import tqdm

    tqdm.tqdm.monitor_interval = 0


def pytest_addoption(parser):
    # Not `-m`, so that `make test ARGS="-m ..."` narrows both of its runs.
    parser.addoption("--part", choices=["cpu", "gpu"], help="run only the CPU or the `gpu` tests")


def pytest_configure(config):
    config.pluginmanager.register(Selection.for_this_process(config.getoption("part", None)))


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_is_heard():
    """A suite that a script starts in the background inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def no_word_of_delays(monkeypatch):
    """On a busy machine it would turn up in the logs that tests read."""
    monkeypatch.setattr("autoaccum.messages._NOTICEABLE", float("inf"))


@pytest.fixture
def small_overhead(monkeypatch):
    """A tiny model's padding is not worth a micro-batch. With this, it is trimmed all the same."""
    monkeypatch.setattr("autoaccum.search.Search.overhead", lambda *_: 16.0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quick_collections():
    """Each of thousands of OOMs collects garbage, and would go through all that is imported."""
    gc.collect()
    gc.freeze()
