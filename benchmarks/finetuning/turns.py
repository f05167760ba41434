"""Times a job's steps under the stock trainer and under ours.

Each runs in a new process, and so pays all that a first step costs. They take turns step by step,
so that the machine's drift falls on both alike.
"""

import multiprocessing
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.finetuning.jobs import Job
from benchmarks.reporting import Run
from benchmarks.timing import now


def step_seconds(run: Run, job: Job) -> tuple[list[float], list[float]]:
    """The stock trainer's, and ours. The first includes the start of `train()`."""
    context = multiprocessing.get_context("forkserver")
    # Imports take longer than many steps, so they are made once.
    trainers = [f"trl.trainer.{method}_trainer" for method in ("sft", "dpo", "grpo")]
    context.set_forkserver_preload([*trainers, "autoaccum.integrations.transformers", __name__])
    pipes, processes = [], []
    try:
        for options in (None, dict[str, Any]()):
            own, theirs = context.Pipe()
            processes.append(context.Process(target=_train, args=(run, job, options, theirs)))
            processes[-1].start()
            theirs.close()  # So that reading raises if the process dies.
            pipes.append(own)
        for pipe in pipes:
            pipe.recv()
        seconds: tuple[list[float], list[float]] = [], []
        for step in range(job.steps):
            for turn in (step % 2, 1 - step % 2):
                pipes[turn].send("go")
                seconds[turn].append(pipes[turn].recv())
        for pipe, process in zip(pipes, processes, strict=True):
            pipe.send("end")
            process.join()
        return seconds
    finally:
        for process in processes:
            process.terminate()


def _train(run: Run, job: Job, options: dict[str, Any] | None, pipe: Connection) -> None:
    import transformers

    def clock() -> float:
        """On one thread, the process's own time leaves out what other programs take."""
        is_serial = run.device.type == "cpu" and torch.get_num_threads() == 1
        return time.process_time() if is_serial else now(run.device)

    def wait_for_turn(seconds: float) -> float:
        pipe.send(seconds)
        pipe.recv()
        return clock()

    class Turns(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            nonlocal start
            start = wait_for_turn(clock() - start)

    # A model that has lost most of its layers gives probabilities so small that they slow a CPU.
    torch.set_flush_denormal(True)
    trainer = job.trainer(run, str(run.folder / "trainer"), options)
    trainer.add_callback(Turns())
    trainer.remove_callback(transformers.PrinterCallback)
    start = wait_for_turn(0.0)
    trainer.train()
