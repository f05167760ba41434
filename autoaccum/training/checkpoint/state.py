"""Collects and restores the state of a model, its optimizers and its schedulers."""

import inspect
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from autoaccum.planning.optimizers import parameters_of
from autoaccum.training.checkpoint import shards


class Update(Protocol):
    optimizers: list[Optimizer]
    schedulers: list[Any]
    scaler: Any


def _bare(model: nn.Module) -> nn.Module:
    """The model inside DDP and torch.compile, so that a checkpoint does not depend on either."""
    if isinstance(model, DistributedDataParallel):
        return _bare(model.module)
    return _bare(model._modules["_orig_mod"] or model) if "_orig_mod" in model._modules else model


def collect(model: nn.Module, update: Update) -> dict[str, Any]:
    for scheduler in update.schedulers:
        if not hasattr(scheduler, "state_dict"):
            raise TypeError(
                f"Cannot checkpoint a {type(scheduler).__name__}. Give it `state_dict` and "
                "`load_state_dict` methods."
            )
    return {
        "model": _bare(model).state_dict(),
        "outside_model": [p.detach() for p in _outside(model, update)],
        "optimizers": [optimizer.state_dict() for optimizer in update.optimizers],
        "kinds": _kinds(update),
        "schedulers": [_without_functions(s.state_dict()) for s in update.schedulers],
        "scaler": update.scaler.state_dict() if update.scaler else None,
    }


def load_weights(model: nn.Module, state: dict[str, Any]) -> None:
    model, saved = _bare(model), state["model"]
    own = model.state_dict()
    if odd := sorted(own.keys() ^ saved.keys()):
        raise _mismatch(f"only one of them has `{odd[0]}`")
    loaded = shards.put_back([(saved[name], own[name]) for name in saved], state["shards"])
    parameters = dict(model.named_parameters())  # A buffer may grow, and load its own shape.
    for name, value in zip(list(saved), loaded, strict=True):
        shape, expected = (getattr(item, "shape", None) for item in (value, own[name]))
        if shape != expected and name in parameters:
            raise _mismatch(f"`{name}` has shape {shape} there and {expected} here")
        saved[name] = value
    model.load_state_dict(saved)


def restore(model: nn.Module, update: Update, state: dict[str, Any]) -> None:
    outside = _outside(model, update)
    if _kinds(update) != state["kinds"]:
        raise _mismatch(
            f"it has {', '.join(state['kinds'])}, and this run {', '.join(_kinds(update))}"
        )
    if [p.shape for p in outside] != [value.shape for value in state["outside_model"]]:
        raise _mismatch("it trains other parameters beside the model's")
    for optimizer, saved in zip(update.optimizers, state["optimizers"], strict=True):
        if _outline(optimizer.param_groups) != _outline(saved["param_groups"]):
            raise _mismatch(f"its {type(optimizer).__name__} has other groups of parameters")
    load_weights(model, state)
    for parameter, value in zip(outside, state["outside_model"], strict=True):
        parameter.detach().copy_(value)
    same_dtypes = _dtypes(state["model"]) == _dtypes(_bare(model).state_dict())
    for optimizer, saved in zip(update.optimizers, state["optimizers"], strict=True):
        _load_optimizer(optimizer, saved, state["shards"], same_dtypes)
    for scheduler, saved in zip(update.schedulers, state["schedulers"], strict=True):
        scheduler.load_state_dict(saved)
    if update.scaler and state["scaler"]:
        update.scaler.load_state_dict(state["scaler"])


def _load_optimizer(
    optimizer: Optimizer, saved: dict[str, Any], folder: Path | None, same_dtypes: bool
) -> None:
    parameters = parameters_of(optimizer)
    pairs = [(values, parameters[index]) for index, values in saved["state"].items()]
    loaded = dict(zip(saved["state"], shards.put_back(pairs, folder), strict=True))
    optimizer.load_state_dict(saved | {"state": loaded})
    vars(optimizer)["_opt_called"] = True  # Or a scheduler that steps next warns about the order.
    # torch casts all state to its parameter's dtype, which changes NAdam's and ASGD's counters.
    for index, values in loaded.items() if same_dtypes else ():
        own = optimizer.state[parameters[index]]
        for name, dtype in _dtypes(values).items():
            if isinstance(own.get(name), Tensor) and own[name].dtype != dtype:
                own[name] = values[name].to(own[name].device)


def _without_functions(state: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's state is its attributes, and its constructor sets the functions among them."""
    return {name: value for name, value in state.items() if not inspect.isroutine(value)}


def _dtypes(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value.dtype for name, value in values.items() if isinstance(value, Tensor)}


def _kinds(update: Update) -> list[str]:
    return [type(part).__name__ for part in (*update.optimizers, *update.schedulers)]


def _outline(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _outside(model: nn.Module, update: Update) -> list[Any]:
    """What is trained beside the model, such as the parameters of a criterion."""
    inside = set(map(id, model.parameters()))
    return [p for o in update.optimizers for p in parameters_of(o) if id(p) not in inside]


def _mismatch(detail: str) -> ValueError:
    return ValueError(
        f"The checkpoint is of another set-up: {detail}. Build the run as before, or give "
        "`Checkpoints` a new folder."
    )
