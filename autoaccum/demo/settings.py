"""What a demo run can be told, and what it does when it is told nothing."""

import dataclasses
from dataclasses import dataclass
from typing import Any


class DemoError(Exception):
    """Something that the user can put right. It is shown without a traceback."""


@dataclass(frozen=True)
class Settings:
    data: str = "digits"
    download_to: str = "data"
    test_images: int | None = None
    depth: int = 20
    image_size: int = 32
    batch_size: int = 2048
    batchnorm_group: int | str = 32
    duration: str | int = "1ep"
    learning_rate: float = 0.1
    seed: int = 42
    device: str = "auto"
    memory_limit: str | float | None = None
    probe: bool = True


DIGITS = Settings(image_size=16, batch_size=256, batchnorm_group=16, duration="8ep")
DIGITS_LIMIT = "24MiB"

# The limit suits this one job, and on a GPU the libraries' workspaces alone would exceed it.
_LIMITED = dataclasses.replace(DIGITS, device="cpu", memory_limit=DIGITS_LIMIT)
_DECIDE_THE_MEMORY = ("data", "depth", "image_size", "batch_size", "device")


def settings_for(**given: Any) -> Settings:
    """The recipe for the data, with what the user has given on top."""
    if all(given[name] == getattr(_LIMITED, name) for name in _DECIDE_THE_MEMORY if name in given):
        recipe = _LIMITED
    else:
        recipe = DIGITS if given.get("data", "digits") == "digits" else Settings()
    return dataclasses.replace(recipe, **given)
