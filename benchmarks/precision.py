"""How far a split step is from the exact one under TF32 and bf16, beside an unsplit step."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from autoaccum import Accumulator
from benchmarks.models import GPT, cross_entropy
from benchmarks.reporting import Row, Run, benchmark
from benchmarks.whole_batch import cases
from benchmarks.whole_batch.cases import Job

PARTS = 4
ALLOWED = 5  # Times the error that rounding gives the unsplit step.


def jobs(run: Run) -> Iterator[tuple[str, Job]]:
    samples = 8 if run.quick else 64
    tokens = torch.randint(512, (samples, 65))
    labels = tokens[:, 1:].masked_fill(torch.rand(samples, 64) < 0.3, -100)
    model = GPT(512, 64, width=32 if run.quick else 256, depth=2)
    yield (
        "GPT, masked labels",
        Job(model, (tokens[:, :-1], labels), lambda m, b: cross_entropy(m(b[0]), b[1])),
    )
    yield "Contrastive pairs", cases.pairs(16 * samples)
    yield "U-Net with BatchNorm and Dice", cases.unet(samples // 2)


@contextlib.contextmanager
def tf32(is_on: bool) -> Iterator[None]:
    backends = torch.backends.cuda.matmul, torch.backends.cudnn
    before = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = is_on
        yield
    finally:
        for backend, value in zip(backends, before, strict=True):
            backend.allow_tf32 = value


def gradient_of(model: torch.nn.Module) -> Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double()


def measure(run: Run, name: str, job: Job) -> Iterator[Row]:
    model, device = job.model.to(run.device), run.device
    batch = tree_map_only(Tensor, lambda tensor: tensor.to(device), job.batch)
    wide = copy.deepcopy(model).double()
    job.loss(
        wide, tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, batch)
    ).backward()
    exact = gradient_of(wide)
    for precision in ("float32", "TF32", "bf16"):
        plain, split, is_half = copy.deepcopy(model), copy.deepcopy(model), precision == "bf16"
        with tf32(precision == "TF32"):
            with torch.autocast(device.type, torch.bfloat16, enabled=is_half):
                loss = job.loss(plain, batch)
            loss.backward()
            options = {"grad_accum": PARTS, "precision": "bf16" if is_half else "fp32"}
            report = Accumulator(split, job.loss, **options).backward(job.batch)
        errors = [float((gradient_of(own) - exact).norm() / exact.norm()) for own in (split, plain)]
        yield {
            "job": name,
            "precision": precision,
            "mode": "whole batch" if report.whole_loss else "one pass",
            "split error": f"{errors[0]:.1e}",
            "unsplit error": f"{errors[1]:.1e}",
            "exact": errors[0] <= ALLOWED * errors[1],
        }


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("precision", __doc__, arguments) as run:
        rows = [row for name, job in jobs(run) for row in measure(run, name, job)]
        run.show(f"Relative error of the gradient in {PARTS} micro-batches, against float64", rows)
        run.save(rows=rows)
        if not all(row["exact"] for row in rows):
            raise SystemExit(f"A split step's error is over {ALLOWED} times the unsplit step's.")


if __name__ == "__main__":
    main()
