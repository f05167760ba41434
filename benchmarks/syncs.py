"""The host-device synchronisations that the Trainer adds per micro-batch. Needs a CUDA device."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from autoaccum import Auto
from benchmarks.by_hand import hand_step
from benchmarks.models import compute_loss
from benchmarks.reporting import Row, benchmark, verdict
from benchmarks.workloads import Workload, resnet_and_gpt2

FEW, MANY = 2, 8
STEPS = 8  # Steps 9 to 20 are counted, in which no check falls.


class Syncs(NamedTuple):
    per_step: float
    per_run: float  # Besides.


def count(run: Callable[[], object]) -> int:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def syncs(run: Callable[[], object], batches: list[Any]) -> Syncs:
    """`run` takes a step for each of `batches`. Runs of two lengths tell the two figures apart."""
    run()  # The probe and the first checks of the loss wait for the device.
    long, half = count(run), STEPS // 2
    del batches[half:]
    short = count(run)
    batches *= 2
    return Syncs((long - short) / half, 2 * short - long)


def added(work: Workload, parts: int) -> tuple[float, float, float]:
    """What the Trainer adds to the hand-written loop's step, what reading each loss would add, and
    what the Trainer adds to a run."""
    model, optimizer = work.build()
    batches = [{key: tensor.pin_memory() for key, tensor in work.batch.items()}] * STEPS

    def by_hand() -> None:
        for batch in batches:
            hand_step(model, optimizer, batch, parts, work.device)

    def read_loss(module: object, inputs: object, outputs: dict[str, torch.Tensor]) -> None:
        outputs["loss"].item()

    same_split = Auto(max_microbatch_size=work.samples // parts)
    baseline = syncs(by_hand, batches).per_step
    ours = syncs(work.trainer(model, optimizer, batches, grad_accum=same_split).fit, batches)
    with model.register_forward_hook(read_loss):
        return ours.per_step - baseline, syncs(by_hand, batches).per_step - baseline, ours.per_run


def measure(work: Workload) -> Row:
    few, many = added(work, FEW), added(work, MANY)
    ours, control, _ = ((high - low) / (MANY - FEW) for low, high in zip(few, many, strict=True))
    fp16 = added_per_fp16_step(work)
    return {
        "model": work.name,
        "added per micro-batch": ours,
        "added per step besides": few[0] - FEW * ours,
        "added per fp16 step": fp16,
        "added per run": few[2],
        "control: .item() on each loss": control,
        "target": verdict(max(ours, fp16) <= 0) if control == 1 else "unresolved",
    }


def added_per_fp16_step(work: Workload) -> float:
    """With a fused optimizer and no scheduler, a plain loop with a GradScaler never waits."""
    model = work.build()[0]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    batches = [{key: tensor.to(work.device) for key, tensor in work.batch.items()}] * STEPS
    scaler = torch.amp.GradScaler()

    def by_hand() -> None:
        for batch in batches:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = compute_loss(model, batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    trainer = work.trainer(model, optimizer, batches, precision="fp16")
    return syncs(trainer.fit, batches).per_step - syncs(by_hand, batches).per_step


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("syncs", __doc__, arguments) as run:
        if run.device.type == "cuda":
            rows = [measure(work) for work in resnet_and_gpt2(run)]
        else:
            rows = [{"target": "not run", "reason": "it needs a CUDA device"}]
        run.show("Synchronisations (target: 0)", rows)
        run.save(rows=rows)


if __name__ == "__main__":
    main()
