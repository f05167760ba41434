"""`make test`: the CPU tests, then those marked `gpu`, on a real card or else on the emulator."""

import subprocess
import sys

from pytest import ExitCode

from tests.emulator import why_unavailable

PYTEST = ["-m", "pytest"]
IN_PARALLEL = ["-n", "2", "--dist", "loadgroup"]
EMULATOR = ["-m", "tests.emulator", "--cards", "2", "--mib", "4096"]


def main(arguments: list[str]) -> int:
    cpu = _python(*PYTEST, *IN_PARALLEL, "--part=cpu", *arguments)
    if cpu in (ExitCode.INTERRUPTED, ExitCode.USAGE_ERROR):
        return cpu
    return combined(cpu, _python(*gpu_command(), "--part=gpu", *arguments))


def gpu_command() -> list[str]:
    # Tests fill a real card, so they take turns. With no card at all, they skip and say why.
    if _has_real_card() or why_unavailable():
        return PYTEST
    return [*EMULATOR, *PYTEST, *IN_PARALLEL]


def combined(*exit_codes: int) -> int:
    """The first failure. A run that selects nothing is one only if all of them do."""
    ran = [code for code in exit_codes if code != ExitCode.NO_TESTS_COLLECTED]
    return next(filter(None, ran), ExitCode.OK) if ran else ExitCode.NO_TESTS_COLLECTED


def _has_real_card() -> bool:
    return _python("-c", "import sys, torch; sys.exit(not torch.cuda.is_available())") == 0


def _python(*arguments: str) -> int:
    return subprocess.run([sys.executable, *arguments]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
