"""Picks the device, and under `torchrun` joins the other ranks and wraps the model."""

import atexit
import os
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from autoaccum.memory.devices import device_of
from autoaccum.parallel.detect import is_parallel, spread
from autoaccum.planning.optimizers import parameters_of


def _launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ


def choose_device(request: str | torch.device, model: nn.Module) -> torch.device:
    current = device_of(model)
    if request in ("auto", "gpu"):
        # A script's `model.cuda()` puts every rank's model on the first card.
        crowded = current.type == "cuda" and _launched() and not dist.is_initialized()
        on_a_card = current.type not in ("cpu", "meta") and not crowded
        if on_a_card or (request == "auto" and is_parallel(model)):
            return current
        if torch.cuda.is_available():
            request = "cuda"
        elif torch.backends.mps.is_available() and not _launched():
            request = "mps"
        elif request == "auto":
            request = "cpu"
        else:
            raise ValueError('device="gpu", but torch finds no GPU. Use device="auto" or "cpu".')
    try:
        device = torch.device(request)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'device={request!r} is unknown. Give "auto", "gpu", "cpu", "mps" or "cuda:1".'
        ) from None
    if device.type == "cpu":
        return torch.device("cpu")
    backend = getattr(torch, device.type, None)
    found = backend.device_count() if backend is not None and backend.is_available() else 0
    if device.index is None and device.type == "cuda" and found:
        local_rank = os.environ.get("LOCAL_RANK") if found > 1 else None
        device = torch.device("cuda", int(local_rank or torch.cuda.current_device()))
    if (device.index or 0) >= found:
        raise ValueError(
            f'device="{device}", but torch finds {found} {device.type} device(s). '
            'Use device="auto", or start fewer processes.'
        )
    return device


def place(model: nn.Module, device: torch.device, optimizers: Iterable[Optimizer]) -> nn.Module:
    """Moves the model and its optimizers' state, and gives the model as the ranks will share it."""
    optimizers = list(optimizers)
    if device_of(model) != device and not is_parallel(model):
        model.to(device)
        for optimizer in optimizers:
            if any(isinstance(v, Tensor) for s in optimizer.state.values() for v in s.values()):
                optimizer.load_state_dict(optimizer.state_dict())  # Moves it to the parameters.
    if not dist.is_available():
        return model
    if _launched() and device.type == "cuda":
        torch.cuda.set_device(device)
    if _launched() and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return model
    return spread(model, [p for optimizer in optimizers for p in parameters_of(optimizer)])


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
