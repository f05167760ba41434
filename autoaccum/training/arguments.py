"""Refuses the Trainer's wrong arguments, with cause and cure, before any weight changes."""

import difflib
import inspect
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autoaccum.planning.optimizers import parameters_of
from autoaccum.training.data.feed import Feed
from autoaccum.training.duration import Duration
from autoaccum.training.evaluator import Evaluator
from autoaccum.training.reporting.callbacks import EarlyStopping
from autoaccum.training.reporting.metrics import Watch
from autoaccum.training.run import Run
from autoaccum.training.saver import Saver


def check_options(options: dict[str, Any], *takers: type) -> None:
    known = {name for taker in takers for name in inspect.signature(taker).parameters} - {"options"}
    if unknown := sorted(options.keys() - known):
        close = difflib.get_close_matches(unknown[0], known, n=1)
        cure = f"Did you mean `{close[0]}`?" if close else f"It has {', '.join(sorted(known))}."
        raise TypeError(f"The Trainer has no argument `{unknown[0]}`. {cure}")


def checked_optimizers(optimizers: list[Any], model: torch.nn.Module) -> list[Optimizer]:
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise TypeError(
            "`optimizers` must be a torch optimizer or a list of them, such as "
            "`torch.optim.AdamW(model.parameters())`."
        )
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
        raise ValueError(
            "LBFGS runs its own closure. Call `Accumulator.backward` from that closure instead of "
            "using the Trainer."
        )
    trained = {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    own = set(map(id, model.parameters()))
    if own and not own & trained:
        raise ValueError(
            "`optimizers` holds none of the model's parameters. Build it from "
            "`model.parameters()`, after any `fully_shard`."
        )
    return optimizers


def checked_schedulers(schedulers: list[Any], optimizers: list[Optimizer]) -> list[Any]:
    for scheduler in schedulers:
        name, owner = type(scheduler).__name__, getattr(scheduler, "optimizer", optimizers[0])
        if (
            not hasattr(scheduler, "step")
            or isinstance(scheduler, Optimizer | type)
            or owner not in optimizers
        ):
            raise ValueError(
                f"{name} is not a scheduler of any of `optimizers`. Build it from an optimizer "
                "that the Trainer is given."
            )
        if not isinstance(scheduler, ReduceLROnPlateau):
            try:
                inspect.signature(scheduler.step).bind()
            except TypeError:
                raise ValueError(
                    f"{name}.step needs arguments, which the Trainer cannot know. Call it from a "
                    "`Callback` instead."
                ) from None
    return schedulers


def check_rereading(
    feed: Feed, duration: Duration, evaluator: Evaluator, eval_every: Duration
) -> None:
    if duration.in_epochs and duration.amount > 1:
        feed.require_rereading()
    # An epoch of unknown length counts as one step, which compares with other epochs only.
    comparable = feed.epoch_steps or duration.in_epochs == eval_every.in_epochs
    total, interval = (d.steps(feed.epoch_steps or 1) or 0 for d in (duration, eval_every))
    if comparable and total > interval:
        for eval_feed in evaluator.feeds.values():
            eval_feed.require_rereading()


def may_name_losses(compute_loss: Any, criterion: Any) -> bool:
    is_torchs = criterion is None or getattr(criterion, "__module__", "").startswith("torch.nn.")
    return compute_loss is not None or not is_torchs


def checked_watches(
    run: Run, evaluator: Evaluator, saver: Saver | None, may_be_named: bool
) -> list[Watch]:
    """Whatever follows an evaluation result must be able to find it."""
    metrics, prefixes = evaluator.metrics, list(evaluator.feeds)
    users = [(saver.watch, "`Checkpoints(best=...)`")] if saver and saver.watch else []
    users += [(c.watch, "EarlyStopping") for c in run.callbacks if isinstance(c, EarlyStopping)]
    for watch, user in users:
        watch.aim(metrics, prefixes, may_be_named, user)
    maximising = any(scheduler.mode == "max" for scheduler in run.update.plateaus)
    if maximising and not (prefixes and metrics.by_name):
        raise ValueError(
            'ReduceLROnPlateau(mode="max") follows the first metric. Pass `eval_dataloader=` '
            'and `metrics=`, or use mode="min" to follow the loss.'
        )
    return [watch for watch, _ in users]
