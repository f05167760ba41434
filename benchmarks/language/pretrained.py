"""Real distilgpt2 in `AutoAccumTrainer`, and in Transformers' own Trainer with accumulation."""

import copy
import itertools
import tempfile
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from benchmarks.by_hand import hand_peak, metered
from benchmarks.language import data
from benchmarks.language.data import BATCH_SIZE, LOADER_SIZE
from benchmarks.language.llama import llama
from benchmarks.reporting import Run, benchmark, require, verdict
from benchmarks.timing import now
from benchmarks.workloads import Workload

TARGET = 0.7
STEPS, CHECKED = 7, 3  # The first few steps have checks, which are rare later.


def step_seconds(
    run: Run, model: Any, rows: list[Tensor], limit: int, is_ours: bool
) -> list[float]:
    import transformers

    from autoaccum.integrations.transformers import AutoAccumTrainer

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            marks.append(now(run.device))

        on_step_end = on_train_begin

    marks: list[float] = []
    size, model = BATCH_SIZE if is_ours else LOADER_SIZE, copy.deepcopy(model).to(run.device)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=BATCH_SIZE // size,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            use_cpu=run.device.type == "cpu",
            save_strategy="no",
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        kind = AutoAccumTrainer if is_ours else transformers.Trainer
        options = {"accumulator_kwargs": {"memory_limit": limit}} if is_ours else {}
        trainer = kind(model, arguments, data.padded, rows, callbacks=[Clock()], **options)
        with metered(model, run.device):  # So that both pay for the CPU's meter.
            trainer.train()
    return [after - before for before, after in itertools.pairwise(marks)]


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("language.pretrained", __doc__, arguments) as run:
        require("transformers", "accelerate")
        from transformers import AutoModelForCausalLM

        name = "distilbert/distilgpt2"
        model: Any = llama(run) if run.quick else AutoModelForCausalLM.from_pretrained(name)
        model.config.use_cache = False
        rows = data.documents(STEPS * BATCH_SIZE, 8 if run.quick else 50, model.config.vocab_size)
        longest = data.padded([max(rows, key=len)] * 2 * LOADER_SIZE)
        limit = hand_peak(Workload(name, model.train(), longest, "AdamW", run.device), parts=2)
        theirs, ours = (step_seconds(run, model, rows, limit, way) for way in (False, True))
        results = []
        for label, steps in (("with checks", slice(CHECKED)), ("later", slice(CHECKED, STEPS))):
            ratio = sum(ours[steps]) / sum(theirs[steps])
            results.append(
                {
                    "steps": f"{len(ours[steps])} {label}",
                    "transformers.Trainer, s": sum(theirs[steps]),
                    "AutoAccumTrainer, s": sum(ours[steps]),
                    "ratio": ratio,
                    "target": verdict(ratio <= TARGET),
                }
            )
        run.show(f"distilgpt2 at batch {BATCH_SIZE} (target: at most {TARGET})", results)
        run.save(rows=results, seconds={"theirs": theirs, "ours": ours})


if __name__ == "__main__":
    main()
