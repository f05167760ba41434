"""`torchrun` needs no change to the script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from autoaccum.trainer import sharding
from tests.distributed import script
from tests.distributed.processes import LOOPBACK, TIMEOUT
from tests.distributed.support import assert_same_weights, plain_training
from tests.support import cross_entropy, mlp


def torchrun(*arguments):
    """Each rank's output. The last argument is a folder, which also takes the logs."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["--redirects=3", f"--log-dir={arguments[-1]}", *map(str, arguments)]
    process = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | LOOPBACK)
    try:
        process.wait(2 * TIMEOUT)
    finally:
        process.terminate()  # It then stops its ranks.
    logs = [sorted(arguments[-1].glob(f"**/{rank}/std*.log")) for rank in range(2)]
    outputs = ["".join(path.read_text() for path in paths) for paths in logs]
    assert process.returncode == 0, outputs
    return outputs


def test_an_unchanged_script_ends_with_one_processs_weights(tmp_path):
    outputs = torchrun("-m", script.__name__, tmp_path)
    assert ["100%" in output for output in outputs] == [True, False]
    plain, loader = script.set_up()
    plain_training(plain, loader, epochs=3)
    for rank in range(2):
        results, model = torch.load(tmp_path / f"rank-{rank}.pt"), mlp(hidden=64)
        model.load_state_dict(results["weights"])
        assert_same_weights(model, plain)
        assert results["split"] > 1
        loss = cross_entropy(plain, loader.dataset[:]).item()
        assert results["loss"] == pytest.approx(loss, rel=1e-9)


@pytest.mark.parametrize("start", ["cpu", "cuda:0"])
@pytest.mark.parametrize(("cards", "expected"), [(4, "cuda:2"), (1, "cuda:0"), (2, None)])
def test_each_rank_picks_its_own_card(monkeypatch, start, cards, expected):
    for name, value in {"WORLD_SIZE": "4", "LOCAL_RANK": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(sharding, "device_of", lambda model: torch.device(start))
    if expected is None:
        with pytest.raises(ValueError, match="start fewer processes"):
            sharding.choose_device("auto", nn.Identity())
    else:
        assert sharding.choose_device("auto", nn.Identity()) == torch.device(expected)
