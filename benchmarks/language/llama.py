"""A small Llama: the Trainer on each step's rows, and hand-written loops on the same."""

import contextlib
import itertools
import operator
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum import Auto, Trainer, memory_limit
from benchmarks.by_hand import hand_peak
from benchmarks.language import data
from benchmarks.language.data import BATCH_SIZE, LOADER_SIZE
from benchmarks.models import Batch, compute_loss
from benchmarks.reporting import Row, Run
from benchmarks.timing import Race
from benchmarks.workloads import Workload

ORDINARY, OURS, GROUPED = f"batches of {LOADER_SIZE}", "autoaccum", "length-grouped sampler"
LOOPS: dict[str, tuple[int, Callable[[list[Tensor]], Batch]]] = {
    ORDINARY: (LOADER_SIZE, data.padded),
    "control": (LOADER_SIZE, data.padded),
    **{f"batches of {size}": (size, data.padded) for size in (4, 2, 1)},
    GROUPED: (LOADER_SIZE, data.padded),
    "padding-free collator": (LOADER_SIZE, data.flattened),
}
_STEPS = 200  # So many that the sampler sorts 50 steps at a time, as on a real data set.


def llama(run: Run) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    size = 4 if run.device.type == "cuda" else 1  # Or a GPU would only wait for its launches.
    width, vocabulary = (16, 64) if run.quick else (128 * size, 2048 * size)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
    return LlamaForCausalLM(
        LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4, use_cache=False)
    )


def hand_step(model: nn.Module, optimizer: Any, batches: list[Batch], device: torch.device) -> None:
    """Each batch is weighted by its labels, which gives the update of their joined batch."""
    optimizer.zero_grad()
    counts = [int((batch["labels"][:, 1:] >= 0).sum()) for batch in batches]
    for batch, count in zip(batches, counts, strict=True):
        loss = compute_loss(model, {key: value.to(device) for key, value in batch.items()})
        (loss * (count / sum(counts))).backward()
    optimizer.step()


def measure(run: Run, median: int, sigma: float = data.SIGMA) -> list[Row]:
    """With equal lengths there is only the ordinary loop.

    On the CPU autoaccum gets the memory that the ordinary loop needs. On a GPU it gets that loop's
    number of rows instead, since a limit would empty the cache that the other loops have filled.
    """
    template: Any = llama(run)
    rows = data.documents(_STEPS * BATCH_SIZE, median, template.config.vocab_size, sigma)
    names = [*LOOPS, OURS] if sigma else [ORDINARY, "control", OURS]
    steps = dict.fromkeys(names, data.in_groups(rows, BATCH_SIZE))
    steps[GROUPED] = data.grouped_by_length(rows)
    work = Workload("Llama", template, {}, "AdamW", run.device)
    has_limit = sigma and run.device.type == "cpu"
    options = _limit(work, max(rows, key=len)) if has_limit else _same_split()
    model, optimizer = work.build()
    race, turn = Race(run, names), ""
    computed, real = ({name: list[int]() for name in names} for _ in range(2))

    def add_tokens(grad: Tensor) -> None:
        computed[turn][-1] += grad.shape[:2].numel()

    def count_tokens(_: Any, inputs: Any, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(add_tokens)

    def loader() -> Iterator[Batch]:
        """Runs the others' steps between the Trainer's, all within one `fit()`."""
        nonlocal turn
        sources = {name: itertools.cycle(steps[name]) for name in names}
        for turn in race.turns():
            own = next(sources[turn])
            real[turn].append(sum(map(len, own)))
            computed[turn].append(0)
            if turn == OURS:
                yield data.padded(own)
                continue
            size, collate = LOOPS[turn]
            # These batches have fixed sizes, so the limit is only there to charge for its meter.
            with memory_limit(1.0, model) if has_limit else contextlib.nullcontext():
                hand_step(model, optimizer, [*map(collate, data.in_groups(own, size))], run.device)

    model.get_input_embeddings().register_forward_hook(count_tokens)  # type: ignore[operator]
    trainer: Trainer = work.trainer(model, optimizer, loader(), **options)
    trainer.fit()

    def per_token(name: str) -> float:
        return sum(race.times[name]) / sum(real[name][-race.rounds :])

    return [
        {
            "lengths": f"median {median}" if sigma else f"all {median}",
            "loop": name,
            "steps": race.rounds,
            "ms": race.milliseconds(name),
            "median step ÷ ordinary": None if name == GROUPED else race.ratio(name, ORDINARY),
            "all steps ÷ ordinary": per_token(name) / per_token(ORDINARY),
            "tokens ÷ real": statistics.median(map(operator.truediv, computed[name], real[name])),
        }
        for name in names
    ]


def _limit(work: Workload, longest: Tensor) -> dict[str, Any]:
    batch = data.padded([longest] * (2 * LOADER_SIZE - 1) + [longest[:-1]])
    return {"memory_limit": hand_peak(Workload(**vars(work) | {"batch": batch}), parts=2)}


def _same_split() -> dict[str, Any]:
    return {"grad_accum": Auto(max_microbatch_size=LOADER_SIZE)}
