"""The README's first screen tells the truth: the loop dies, the changed one trains and logs so."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parameters_to_vector

README = (Path(__file__).parents[1] / "README.md").read_text()
PLAIN, DIFF, LOG = re.findall(r"^```\w+\n(.*?)^```", README, re.MULTILINE | re.DOTALL)[:3]


def changed():
    lines = DIFF.splitlines(keepends=True)
    before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert before in PLAIN
    return PLAIN.replace(before, after)


def weights_after(code):
    torch.manual_seed(0)
    exec(code, namespace := {})
    return parameters_to_vector(namespace["model"].parameters())


def test_the_plain_loop_dies():
    with pytest.raises(torch.OutOfMemoryError):
        weights_after(PLAIN)


def test_the_changed_loop_outlasts_a_shortage_with_the_same_steps_and_the_log_shown(caplog):
    mib = int(re.search(r"something else takes (\d+) MiB", README)[1])
    shortage = f"        if x is loader[2][0]: taken = torch.empty({mib} << 20, dtype=torch.uint8)"
    weights = weights_after(changed() + shortage)
    assert " ".join(caplog.messages).split() == LOG.split()
    expected = weights_after(re.sub(r'"\d+MiB"', '"1GiB"', PLAIN))
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)
