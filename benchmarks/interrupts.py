"""Presses Ctrl-C at random moments of a step, and counts the times that anything is left behind.

A moment is a call of a Python function or a return from one in C, which is where Python handles
signals. The signal is real. Moments are counted and not timed, so a seed gives the same ones.
"""

import copy
import logging
import random
import signal
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch._dynamo  # Its stance is one of the marks.
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from autoaccum import Accumulator, Auto
from benchmarks.reporting import Row, benchmark, verdict

INTERRUPTS = 2000
SAMPLES = 12


def mean(model: nn.Module, batch: Any) -> Tensor:
    return functional.cross_entropy(model(batch[0]), batch[1])


def contrastive(model: nn.Module, batch: Any) -> Tensor:
    with torch.no_grad():
        targets = model(batch[0].flip(1))
    return (model(batch[0]) @ targets.T).logsumexp(1).mean()


@dataclass(frozen=True)
class Case:
    loss: Callable[..., Tensor]
    call: Callable[[Accumulator, Any], Any] = Accumulator.backward
    batchnorm_group: int | None = None
    precision: str = "fp32"
    is_compiled: bool = False  # Then whole-batch mode runs the model as an opaque node.


CASES = {
    "one pass": Case(mean, batchnorm_group=2, precision="bf16"),
    "stream": Case(mean, lambda own, batch: own.backward_all(iter([batch, batch])), 2),
    "whole batch, lazy rows": Case(contrastive),
    "whole batch, opaque nodes": Case(contrastive, batchnorm_group=2, is_compiled=True),
    "evaluation": Case(mean, lambda own, batch: own.evaluate([batch, batch])),
}


def marks(model: nn.Module, device: torch.device) -> dict[str, Any]:
    """What a step switches in the process and in the model."""
    modules = list(model.modules())
    return {
        "function modes": _get_current_function_mode_stack(),
        "dispatch modes": _get_current_dispatch_mode_stack(),
        "dispatch keys": (
            str(torch._C._dispatch_tls_local_include_set()),
            str(torch._C._dispatch_tls_local_exclude_set()),
            torch._C._is_torch_function_all_disabled(),
        ),
        "saved-tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": torch.is_autocast_enabled(device.type),
        "nn.Module": dict(vars(nn.Module)),
        "wrapped forwards": ["forward" in vars(module) for module in modules],
        "compile stance": id(torch._dynamo.eval_frame._stance),
        "memory fraction": device.type == "cuda" and torch.cuda.get_per_process_memory_fraction(),
        "train and eval flags": [module.training for module in modules],
        "signal handler": signal.getsignal(signal.SIGINT),
    }


def values(model: nn.Module) -> list[Any]:
    """What a finished step changes."""
    tensors = [*(p.grad for p in model.parameters()), *model.buffers(), torch.get_rng_state()]
    lists = [None if tensor is None else tensor.tolist() for tensor in tensors]
    return [*lists, random.getstate(), np.random.get_state()[1].tolist()]


def press_at(moment: int, step: Callable[[], Any]) -> tuple[int, bool]:
    """Runs `step`, with a SIGINT at that moment. Gives the moments seen, and whether it raised."""
    seen = 0

    def count(_: Any, event: str, __: Any) -> None:
        nonlocal seen
        if event in ("call", "c_return") and (seen := seen + 1) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(count)
        step()
    except KeyboardInterrupt:
        return seen, True
    finally:
        sys.setprofile(None)
    return seen, False


class Trials:
    """Each begins from the same weights, earlier gradients, buffers and random state."""

    def __init__(self, case: Case, is_first: bool, device: torch.device) -> None:
        torch.manual_seed(0)
        layers = nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(0.1), nn.Linear(64, 3)
        self._case, self._is_first, self._device = case, is_first, device
        self._model = model = nn.Sequential(*layers).to(device)
        if case.is_compiled:  # Without the compiler, whose calls would be most of the moments.
            model._compiled_call_impl = model._call_impl
        self._batch = torch.randn(SAMPLES, 4), torch.randint(3, (SAMPLES,))
        self._state = copy.deepcopy(model.state_dict())
        self._accumulator: Accumulator | None = None
        for _ in range(2):  # The first run fills torch's caches.
            self._reset()
            self._step()
        self._reset()
        self._before = values(model)
        self.moments = press_at(0, self._step)[0]
        self._after = values(model)

    def left_behind(self, moment: int) -> list[str] | None:
        """None if the step was over before that moment."""
        self._reset()
        before = marks(self._model, self._device)
        seen, has_raised = press_at(moment, self._step)
        if seen < moment:
            return None
        left = [
            name for name, now in marks(self._model, self._device).items() if now != before[name]
        ]
        left += ["a lost interrupt"] * (not has_raised)
        # A signal in the last moments is raised after the step, as one just after it would be.
        if values(self._model) not in (self._before, self._after):
            left.append("gradients, buffers or random state")
        self._restore()
        self._step()
        return left + ["a wrong next step"] * (values(self._model) != self._after)

    def _step(self) -> None:
        assert self._accumulator is not None
        self._case.call(self._accumulator, self._batch)

    def _reset(self) -> None:
        if self._is_first or self._accumulator is None:
            self._accumulator = Accumulator(
                self._model,
                self._case.loss,
                grad_accum=Auto(max_microbatch_size=4),
                memory_limit="1GiB",
                batchnorm_group=self._case.batchnorm_group,
                precision=self._case.precision,
            )
        self._restore()

    def _restore(self) -> None:
        self._model.load_state_dict(self._state)
        for parameter in self._model.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.manual_seed(1)


def row_of(name: str, is_first: bool, interrupts: int, device: torch.device) -> Row:
    trials, choice = Trials(CASES[name], is_first, device), random.Random(0)
    outcomes: list[list[str]] = []
    while len(outcomes) < interrupts:
        if (left := trials.left_behind(choice.randint(1, trials.moments))) is not None:
            outcomes.append(left)
    kinds = Counter(kind for left in outcomes for kind in left)
    return {
        "case": name,
        "step": "first" if is_first else "steady",
        "moments": trials.moments,
        "interrupts": interrupts,
        "left anything": sum(map(bool, outcomes)),
        "what": ", ".join(f"{kind} ({count})" for kind, count in kinds.items()),
        "target": verdict(not kinds),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("interrupts", __doc__, arguments, cases=CASES) as run:
        each = 3 if run.quick else INTERRUPTS // (2 * len(CASES))
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # It may be ignored.
        logging.disable(logging.WARNING)  # Each first step announces its split.
        try:
            rows = [
                row_of(name, is_first, each, run.device)
                for name in run.cases
                for is_first in (True, False)
            ]
        finally:
            logging.disable(logging.NOTSET)
            signal.signal(signal.SIGINT, handler)
        run.show("Interrupts that leave anything behind (target: 0)", rows)
        run.save(rows=rows)


if __name__ == "__main__":
    main()
