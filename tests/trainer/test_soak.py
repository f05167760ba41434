import json
import subprocess
import sys
from pathlib import Path


def test_a_run_killed_twice_among_ooms_ends_like_a_plain_loop():
    command = [sys.executable, "-m", "benchmarks.soak", "--kills", "2"]
    root = Path(__file__).parents[2]
    output = subprocess.check_output(command, cwd=root, text=True, timeout=300)
    result = json.loads(output.splitlines()[-1])
    assert result["steps"] == 80
    assert result["ooms_in_kept_steps"] > 0
    assert result["relative_error"] <= 1e-9
