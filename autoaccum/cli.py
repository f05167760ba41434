"""The command line: arguments only."""

import argparse
from collections.abc import Callable, Sequence

from autoaccum.demo.settings import DIGITS, DIGITS_LIMIT, Settings, settings_for

_LARGEST_FLOAT32 = 3.4e38


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        if int(text) >= 2**63:
            raise argparse.ArgumentTypeError(f"{text} is too large")
        return int(text)

    return parse


def _group(text: str) -> int | str:
    return text if text == "batch" else _at_least(0)(text)


def _learning_rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = 0.0
    if rate > _LARGEST_FLOAT32:
        raise argparse.ArgumentTypeError(
            f"{text!r} is too large for float32 weights; give a rate such as 0.05"
        )
    if rate > 0:
        return rate
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number, such as 0.05")


def _duration(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _memory_limit(text: str) -> float | str | None:
    if text.lower() == "none":
        return None
    try:
        number = float(text)
    except ValueError:
        return text
    # A bare 512 is hardly meant as bytes. As text, it is refused with a list of the forms.
    return number if number <= 1 or number >= 2**20 else text


def _default(name: str) -> str:
    usual, digits = getattr(Settings(), name), getattr(DIGITS, name)
    return f"(default: {usual})" if usual == digits else f"(default: {usual}; digits: {digits})"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autoaccum", description="PyTorch training that fits in whatever memory there is."
    )
    demo = parser.add_subparsers(dest="command", required=True).add_parser(
        "demo",
        help="train a ResNet on a batch that does not fit in memory",
        description="Trains a ResNet in as many micro-batches as the memory needs. With no flags "
        f"it learns handwritten digits on the CPU under a limit of {DIGITS_LIMIT}. Other data, or "
        "another depth, image size, batch size or device, has no limit unless you give one.",
        argument_default=argparse.SUPPRESS,
    )
    flags: list[tuple[str, str, Callable[[str], object], str]] = [
        ("data", "DATA", str, '"digits", "cifar10", or a folder with a folder of images per class'),
        ("download_to", "FOLDER", str, "where CIFAR-10 is kept"),
        ("depth", "N", _at_least(8), "the ResNet's layers: 20, 32, 44, 56 or another 6n + 2"),
        ("image_size", "PIXELS", _at_least(8), "the side that images are resized to"),
        ("batch_size", "N", _at_least(1), "images per optimizer step, on all devices together"),
        ("batchnorm_group", "N", _group, 'images normalised together, or "batch"; 0 for a part'),
        ("duration", "LENGTH", _duration, 'epochs, as "3ep", or optimizer steps, as "50ba"'),
        ("learning_rate", "RATE", _learning_rate, "the highest rate of the schedule"),
        ("seed", "N", _at_least(0), "for the weights and the order of the images"),
        ("device", "DEVICE", str, '"auto", "gpu", "cpu", "mps" or "cuda:1"'),
    ]
    for name, metavar, kind, text in flags:
        flag = f"--{name.replace('_', '-')}"
        demo.add_argument(flag, metavar=metavar, type=kind, help=f"{text} {_default(name)}")
    demo.add_argument(
        "--memory-limit",
        metavar="SIZE",
        type=_memory_limit,
        help='such as "512MiB" or "6GB", a fraction of the device such as 0.5, or "none"',
    )
    demo.add_argument(
        "--no-probe",
        dest="probe",
        action="store_false",
        help="start with the whole batch, and double the split each time memory runs out",
    )
    demo.add_argument(
        "--test-images",
        metavar="N",
        type=_at_least(0),
        help="evaluate on at most this many test images; 0 skips evaluation (default: all)",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    given = vars(_parser().parse_args(arguments))
    del given["command"]
    try:
        from autoaccum.demo.run import run  # Here, so that --help does not wait for torchvision.

        return run(settings_for(**given))
    except KeyboardInterrupt:
        return 130
