"""Evaluates loaders with no effect on the training, and follows a result from one to the next."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum.accumulator import Accumulator
from autoaccum.batch.containers import moved, on_host, tensors_in
from autoaccum.batch.merge import joined
from autoaccum.distributed.strategy import Strategy
from autoaccum.rollback.rng import RNGState
from autoaccum.trainer.clock import Interrupts
from autoaccum.trainer.data import DataIterator
from autoaccum.trainer.sharding import generators_restored
from autoaccum.types import as_list

Loaders = Iterable[Any] | Mapping[str, Iterable[Any]]

CLASHING = "losses/"  # Goes before a named loss whose name a metric has too.

_FALLING = {"loss", "error", "err", "perplexity", "ppl", "mse", "rmse", "mae", "nll", "wer", "cer"}
_RISING = {"accuracy", "acc", "f1", "precision", "recall", "auc", "auroc", "iou", "miou", "bleu"}


class MetricNeedsTensors(ValueError):
    """Every rank raises it at the same point, so the run can still be saved."""


class Evaluator:
    def __init__(
        self, accumulator: Accumulator, loaders: Loaders | None, metrics: Any, share: bool | None
    ) -> None:
        self._accumulator, self._share = accumulator, share
        # By the prefix of their results: "near/", or "" for a loader that came alone.
        self.data = {} if loaders is None else self._iterators_of(loaders, "eval_dataloader")
        self.metrics = Metrics(metrics, accumulator.strategy)
        given = loaders.values() if isinstance(loaders, Mapping) else [loaders]
        self.is_one_shot = any(isinstance(loader, Iterator) for loader in given)

    def evaluate(
        self, loaders: Loaders | None = None, interrupts: Interrupts | None = None
    ) -> dict[str, Any]:
        with self._accumulator.strategy.sharing_errors():
            named = self.data if loaders is None else self._iterators_of(loaders, "dataloader")
            if not named:
                raise ValueError(
                    "There is nothing to evaluate. Pass a loader, or `eval_dataloader=`."
                )
            return {
                f"{prefix}{name}": value
                for prefix, data in named.items()
                for name, value in self._results_of(data, interrupts).items()
            }

    def _results_of(self, data: DataIterator, interrupts: Interrupts | None) -> dict[str, Any]:
        accumulator, metrics = self._accumulator, self.metrics
        rng = RNGState(accumulator.budget.devices)
        try:
            metrics.reset()
            with generators_restored(data.loader):  # The training loader may share one.
                report = accumulator.evaluate(
                    interrupts.until_signal(data) if interrupts else iter(data),
                    metrics.update if metrics.by_name else None,
                )
            # ReduceLROnPlateau follows the first result, or with mode="max" the second.
            results = {"loss": float(report.loss)} | metrics.compute()
        finally:
            rng.restore()
        return results | {
            CLASHING + name if name in results else name: float(value)
            for name, value in report.losses.items()
            if name != "loss"
        }

    def _iterators_of(self, loaders: Loaders, argument: str) -> dict[str, DataIterator]:
        if not isinstance(loaders, Mapping):
            return {"": DataIterator(loaders, argument, self._accumulator, self._share)}
        if not loaders or not all(isinstance(name, str) and name for name in loaders):
            raise ValueError(
                f"`{argument}` is a dict with the keys {list(loaders)}. Give each loader a name, "
                'as in `{"near": loader, "far": other}`.'
            )
        if any(isinstance(loader, Tensor) for loader in loaders.values()):
            raise TypeError(
                f"`{argument}` is a dict of tensors, not of loaders. If it is one batch, put it in "
                "a list."
            )
        return {
            f"{name}/": DataIterator(
                loader, f"{argument}[{name!r}]", self._accumulator, self._share
            )
            for name, loader in loaders.items()
        }


class Metrics:
    def __init__(self, metrics: Any, strategy: Strategy) -> None:
        if hasattr(metrics, "items"):
            named = list(metrics.items())
        else:
            listed = [metrics] if callable(metrics) else as_list(metrics)
            named = [(getattr(m, "__name__", type(m).__name__), m) for m in listed]
        self.by_name: dict[str, Any] = dict(named)
        usable = all((callable(m) or _is_stateful(m)) and not isinstance(m, type) for _, m in named)
        if not usable or len(self.by_name) < len(named) or "loss" in self.by_name:
            raise ValueError(
                '`metrics` must map distinct names, other than "loss", to torchmetrics objects or '
                "to functions of (outputs, targets)."
            )
        self._stateful = {name: metric for name, metric in named if _is_stateful(metric)}
        self._strategy = strategy
        self._batches: list[tuple[Any, Any]] = []

    def reset(self) -> None:
        self._batches = []
        for metric in self._stateful.values():
            metric.reset()

    def update(self, outputs: Any, targets: Any) -> None:
        # One object under two names must still see each batch once.
        for metric in {id(metric): metric for metric in self._stateful.values()}.values():
            # The metric stays on its device: a whole batch's outputs may not fit on the model's.
            device = getattr(metric, "device", torch.device("cpu"))
            metric.update(*moved((outputs, targets), device))
        if len(self._stateful) < len(self.by_name):
            self._batches.append((outputs, on_host(targets)))

    def compute(self) -> dict[str, Any]:
        batches = [batch for part in self._strategy.gather(self._batches) for batch in part]
        results: dict[str, Any] = {}
        for name, metric in self.by_name.items():
            value = (
                self._compute(metric) if name in self._stateful else _apply(name, metric, batches)
            )
            if isinstance(value, Mapping):
                results |= {f"{name}/{key}": _plain(part) for key, part in value.items()}
            else:
                results[name] = _plain(value)
        self.reset()
        return results

    def _compute(self, metric: Any) -> Any:
        """Replaces torchmetrics' all-gather, which fails for CPU state or a rank without data."""
        parts = (
            metric.modules() if isinstance(metric, nn.Module) and self._strategy.size > 1 else ()
        )
        own = {part: part.dist_sync_fn for part in parts if hasattr(part, "dist_sync_fn")}
        try:
            for part in own:
                vars(part)["dist_sync_fn"] = self._gather
            return metric.compute()
        finally:
            for part, function in own.items():
                vars(part)["dist_sync_fn"] = function

    def _gather(self, state: Tensor, group: Any = None) -> list[Tensor]:
        parts = self._strategy.gather(state.cpu())
        return [part.to(state.device) for part in parts if part.numel()] or [state]


def _apply(name: str, function: Any, batches: list[tuple[Any, Any]]) -> Any:
    """A plain function sees all samples at once, so that it need not be a mean."""
    sizes = [len(next(tensors_in(batch[::-1]), [None])) for batch in batches]
    outputs, targets = joined(batches, sizes)
    try:
        return function(outputs, targets)
    except Exception as error:
        shapes = {tuple(tensor.shape[1:] for tensor in tensors_in(batch)) for batch in batches}
        if len(shapes) == 1:
            raise
        raise MetricNeedsTensors(
            f"Metric {name!r} raised {type(error).__name__}: {error}. The batches differ in shape, "
            "so it was given a list of rows in place of a tensor. Let it take such lists, use a "
            "torchmetrics object, or give it a row for each token by returning "
            "`loss, (logits.flatten(0, 1), labels.flatten())` from `compute_loss`."
        ) from error


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return float(value) if isinstance(value, int) else value


def _is_stateful(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


class Watch:
    """A result to follow, such as "loss", "accuracy", "min:drift" or "max:reward"."""

    def __init__(self, spec: str) -> None:
        if not isinstance(spec, str):
            raise TypeError(f'{spec!r} does not name a result. Give a name such as "loss".')
        direction, _, name = spec.partition(":")
        self._stated = direction in ("min", "max") and bool(name)
        self.name = name if self._stated else spec
        self.named_loss: str | None = None  # Set if the name is no metric's.
        self._higher_is_better = direction == "max" if self._stated else _higher_is_better(spec)

    def resolve(
        self, metrics: dict[str, Any], prefixes: list[str], may_be_named: bool, user: str
    ) -> None:
        """Learns which way is better. Raises now, not after hours, if there will be no result."""
        if not prefixes:
            raise ValueError(f"{user} follows evaluation results. Pass `eval_dataloader=`.")
        names = ["loss", *metrics]
        prefix = max(filter(self.name.startswith, prefixes), key=len, default=None)
        own = self.name.removeprefix(prefix or "")
        is_known = any(own == name or own.startswith(f"{name}/") for name in names)
        self.named_loss = None if is_known else own
        higher = getattr(metrics.get(own), "higher_is_better", None)
        if not self._stated:
            self._higher_is_better = _higher_is_better(own) if higher is None else higher
        given = [f"{start}{name}" for start in prefixes for name in names]
        missing = f"{user} follows {self.name!r}, but evaluation gives only {given}"
        if prefix is None or not (is_known or may_be_named):
            raise ValueError(f"{missing}. Name one of them.")
        if self._higher_is_better is None and not is_known:
            raise ValueError(
                f'{missing} and any named losses. For one of those, write "min:{self.name}" or '
                f'"max:{self.name}".'
            )
        if self._higher_is_better is None:
            raise ValueError(
                f"{user} cannot tell whether {self.name!r} should rise or fall. Write "
                f'"max:{self.name}" or "min:{self.name}".'
            )

    def score(self, results: Mapping[str, Any]) -> float:
        """The result, with its sign turned so that lower is better."""
        if not isinstance(results.get(self.name), float):
            numbers = [name for name, value in results.items() if isinstance(value, float)]
            raise ValueError(
                f"Evaluation gives no number called {self.name!r}. Choose from {numbers}."
            )
        return -results[self.name] if self._higher_is_better else results[self.name]

    def __str__(self) -> str:
        return f"{'max' if self._higher_is_better else 'min'}:{self.name}"


def _higher_is_better(name: str) -> bool | None:
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    return False if words & _FALLING else True if words & _RISING else None
