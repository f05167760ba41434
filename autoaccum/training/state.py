"""Collects and restores the state of a model, its optimizers and its schedulers."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autoaccum.training import shards
from autoaccum.training.update import Update


def _bare(model: nn.Module) -> nn.Module:
    """The model inside DDP and torch.compile, so that a checkpoint does not depend on either."""
    if isinstance(model, DistributedDataParallel):
        return _bare(model.module)
    return _bare(model._modules["_orig_mod"] or model) if "_orig_mod" in model._modules else model


def collect(model: nn.Module, update: Update) -> dict[str, Any]:

    return {
        "model": _bare(model).state_dict(),
        "outside_model": [p.detach() for p in _outside(model, update)],
        "optimizers": [optimizer.state_dict() for optimizer in update.optimizers],
        "schedulers": [scheduler.state_dict() for scheduler in update.schedulers],
        "scaler": update.scaler.state_dict() if update.scaler else None,
    }


def load_weights(model: nn.Module, state: dict[str, Any]) -> None:
    model, saved = _bare(model), state["model"]
    own = model.state_dict()
    if odd := sorted(own.keys() ^ saved.keys()):
        raise _mismatch(f"only one of them has `{odd[0]}`")
    loaded = shards.put_back([(saved[name], own[name]) for name in saved], state["shards"])
    for name, value in zip(list(saved), loaded, strict=True):
        shape, expected = (getattr(item, "shape", None) for item in (value, own[name]))
        if shape != expected and isinstance(dict(model.named_parameters()).get(name), nn.Parameter):
            raise _mismatch(f"`{name}` has shape {shape} there and {expected} here")
        saved[name] = value
    model.load_state_dict(saved)


def restore(model: nn.Module, update: Update, state: dict[str, Any]) -> None:
    outside = _outside(model, update)
    for name, own in (
        ("optimizers", update.optimizers),
        ("schedulers", update.schedulers),
        ("outside_model", outside),
    ):
        if len(own) != len(state[name]):
            raise _mismatch(f"it has {len(state[name])} {name}, and this run {len(own)}")
    load_weights(model, state)
    for parameter, value in zip(outside, state["outside_model"], strict=True):
        parameter.detach().copy_(value)
    for optimizer, saved in zip(update.optimizers, state["optimizers"], strict=True):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        pairs = [(values, parameters[index]) for index, values in saved["state"].items()]
        loaded = dict(zip(saved["state"], shards.put_back(pairs, state["shards"]), strict=True))
        optimizer.load_state_dict(saved | {"state": loaded})
    for scheduler, saved in zip(update.schedulers, state["schedulers"], strict=True):
        scheduler.load_state_dict(saved)
    if update.scaler and state["scaler"]:
        update.scaler.load_state_dict(state["scaler"])


def _outside(model: nn.Module, update: Update) -> list[Any]:
    """What is trained beside the model, such as the parameters of a criterion."""
    inside = set(map(id, model.parameters()))
    return [parameter for parameter in update.parameters() if id(parameter) not in inside]


def _mismatch(detail: str) -> ValueError:
    return ValueError(
        f"The checkpoint is of another set-up: {detail}. Build the run as before, or give "
        "`Checkpoints` a new folder."
    )
