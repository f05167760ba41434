"""The host-device synchronisations that the Trainer adds per micro-batch. Needs a CUDA device."""

import warnings
from collections.abc import Callable, Sequence

import torch

from autoaccum import Auto
from benchmarks.by_hand import hand_step
from benchmarks.models import compute_loss
from benchmarks.reporting import Row, benchmark, verdict
from benchmarks.workloads import Workload, resnet_and_gpt2

FEW, MANY = 2, 8
STEPS = 8  # Steps 9 to 16 are counted, in which no check falls.


def syncs_per_step(steps: Callable[[], object]) -> float:
    steps()  # The probe and the first checks of the loss wait for the device.
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            steps()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return sum("called a synchronizing" in str(warning.message) for warning in caught) / STEPS


def added_per_step(work: Workload, parts: int) -> tuple[float, float]:
    """What the Trainer adds to the hand-written loop, and what reading each loss would add."""
    model, optimizer = work.build()
    batches = [{key: tensor.pin_memory() for key, tensor in work.batch.items()}] * STEPS

    def by_hand() -> None:
        for batch in batches:
            hand_step(model, optimizer, batch, parts, work.device)

    def read_loss(module: object, inputs: object, outputs: dict[str, torch.Tensor]) -> None:
        outputs["loss"].item()

    same_split = Auto(max_microbatch_size=work.samples // parts)
    baseline = syncs_per_step(by_hand)
    ours = syncs_per_step(work.trainer(model, optimizer, batches, grad_accum=same_split).fit)
    with model.register_forward_hook(read_loss):
        return ours - baseline, syncs_per_step(by_hand) - baseline


def measure(work: Workload) -> Row:
    few, many = added_per_step(work, FEW), added_per_step(work, MANY)
    ours, control = ((high - low) / (MANY - FEW) for low, high in zip(few, many, strict=True))
    fp16 = added_per_fp16_step(work)
    return {
        "model": work.name,
        "added per micro-batch": ours,
        "added per step besides": few[0] - FEW * ours,
        "added per fp16 step": fp16,
        "control: .item() on each loss": control,
        "target": verdict(max(ours, fp16) <= 0) if control == 1 else "unresolved",
    }


def added_per_fp16_step(work: Workload) -> float:
    """With a fused optimizer and no scheduler, a plain loop with a GradScaler never waits."""
    model = work.build()[0]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    batch = {key: tensor.to(work.device) for key, tensor in work.batch.items()}
    scaler = torch.amp.GradScaler()

    def by_hand() -> None:
        for _ in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = compute_loss(model, batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    trainer = work.trainer(model, optimizer, [batch] * STEPS, precision="fp16")
    return syncs_per_step(trainer.fit) - syncs_per_step(by_hand)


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
