import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

for library in ("accelerate", "lightning", "sentence_transformers", "trl"):
    pytest.importorskip(library)


def test_each_librarys_ddp_gives_the_joined_update_when_only_one_rank_splits(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    group |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.integrations.two_ranks", tmp_path],
            env=os.environ | group | {"RANK": rank, "LOCAL_RANK": rank},
            cwd=Path(__file__).parents[2],
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=480) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    for rank in range(2):
        results = torch.load(tmp_path / f"{rank}.pt")
        assert len(results) == 3
        for loop, result in results.items():
            assert result["split"] == (rank == 1), loop
            assert result["update"] <= 1e-9, loop
            assert result["loss"] <= 1e-6, loop  # Two of them log in float32.
