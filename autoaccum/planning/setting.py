"""What the user can say about the split."""

from dataclasses import dataclass

from autoaccum.arguments import as_python, is_count


@dataclass(frozen=True)
class Auto:
    """`grad_accum="auto"` with its settings spelled out.

    Attributes:
        probe: Whether to measure a starting split, or to start whole and double.
        headroom: The share of the memory free for activations that the probe leaves unused.
        max_microbatch_size: The most samples in a micro-batch, whatever the memory.
        trim_padding: Whether to group padded rows by length, and trim each micro-batch.
    """

    probe: bool = True
    headroom: float = 0.1
    max_microbatch_size: int | None = None
    trim_padding: bool = True

    def __post_init__(self) -> None:
        vars(self).update({name: as_python(value) for name, value in vars(self).items()})
        if not isinstance(self.trim_padding, bool):
            raise ValueError(
                f"trim_padding={self.trim_padding!r} is no switch. Give True or False."
            )
        if not isinstance(self.headroom, int | float) or not 0 <= self.headroom < 1:
            raise ValueError(
                f"headroom={self.headroom!r} is not a share of the free memory. "
                "Give a number from 0 up to 1, such as 0.1."
            )
        if self.max_microbatch_size is not None and not is_count(self.max_microbatch_size):
            raise ValueError(
                f"max_microbatch_size={self.max_microbatch_size!r} is not a number of samples. "
                "Give an int of 1 or more, or None."
            )


def parse_grad_accum(grad_accum: object) -> Auto | int:
    if isinstance(grad_accum, str) and grad_accum == "auto":
        return Auto()
    if isinstance(grad_accum, Auto) or is_count(grad_accum):
        return as_python(grad_accum)
    raise ValueError(
        f'grad_accum={grad_accum!r} is not a number of micro-batches. Give "auto", an int of 1 '
        "or more, or Auto(...)."
    )
