"""Runs a test's body on every rank of a new process group.

The ranks are forked from a server that has imported torch already, so a group starts quickly and
no test inherits another's state.
"""

import datetime
import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing import connection

import pytest
import torch
import torch.distributed as dist

from autoaccum import SplitWarning
from tests import emulator

TIMEOUT = 180  # Seconds after which a group counts as hung.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

_PRELOADED = [
    *("pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"),
    *("torchmetrics", "autoaccum"),
]


def on_ranks(*sizes, backend="gloo"):
    """Turns `body(rank, size, ...)` into a test for each of these numbers of ranks."""

    def decorate(body):
        @functools.wraps(body)
        def test(size, **arguments):
            if backend == "nccl" and torch.cuda.device_count() < size:
                pytest.skip(f"needs {size} CUDA devices")
            run_ranks(size, body, backend=backend, **arguments)

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


def run_ranks(size, body, backend="gloo", **arguments):
    """What `body(rank, size, **arguments)` returns on each rank."""
    # A real driver does not survive a fork, and an import in the server may have started it.
    on_real_cards = backend == "nccl" and not emulator.is_active()
    context = multiprocessing.get_context("spawn" if on_real_cards else "forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        task = (body.__module__, body.__name__, arguments, backend, f"file://{folder}/store")
        processes, waiting, results = [], {}, [None] * size
        try:
            for rank in range(size):
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(rank, size, sender, *task))
                process.start()
                sender.close()
                processes.append(process)
                waiting[receiver] = rank
            deadline = time.monotonic() + TIMEOUT
            while waiting:
                ready = connection.wait(waiting, max(0, deadline - time.monotonic()))
                assert ready, f"Ranks {sorted(waiting.values())} hang."
                rank = waiting.pop(ready[0])
                failure, results[rank] = ready[0].recv()
                if failure:
                    pytest.fail(f"On rank {rank}:\n{failure}", pytrace=False)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return results


def _serve(rank, size, sender, module, name, arguments, backend, address):
    try:
        body = inspect.unwrap(getattr(importlib.import_module(module), name))
        gc.freeze()  # Keeps the collection after each OOM short.
        os.environ.update(LOOPBACK, LOCAL_RANK=str(rank), NCCL_SOCKET_IFNAME="lo")
        multiprocessing.set_start_method("fork", force=True)  # For a DataLoader's workers.
        warnings.simplefilter("error", SplitWarning)
        torch.set_num_threads(1)
        if backend == "nccl":
            torch.cuda.set_device(rank)
        timeout = datetime.timedelta(seconds=TIMEOUT)
        dist.init_process_group(backend, address, timeout, size, rank)
        torch.manual_seed(0)
        sender.send((None, body(rank, size, **arguments)))
    except BaseException:
        sender.send((traceback.format_exc(), None))
    time.sleep(TIMEOUT)  # Leaving would cut off the ranks that are still receiving.
