"""A run's folder of checkpoints, and how its model, optimizers and callbacks are restored."""

import contextlib
import inspect
import logging
import math
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from autoaccum.distributed.strategy import Strategy
from autoaccum.memory.budget import parameters_of
from autoaccum.trainer import storage
from autoaccum.trainer.callbacks import Callback, EarlyStopping
from autoaccum.trainer.clock import Duration, Interval
from autoaccum.trainer.evaluation import Watch
from autoaccum.trainer.storage import storable
from autoaccum.trainer.update import Update
from autoaccum.types import as_python, is_count

logger = logging.getLogger("autoaccum")

BEST = "best.pt"


class Checkpoints:
    """Saves a run so that `fit(resume=True)` can go on exactly where it stopped.

    Args:
        folder: One run's own folder, which every rank can see.
        every: How often to save. The end of the run and an interrupt always are.
        keep: How many of the newest to keep; None for all.
        best: An evaluation result, such as "loss" or "max:accuracy", whose best checkpoint is
            kept as `best.pt`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        every: str | int = "1ep",
        keep: int | None = 2,
        best: str | None = None,
    ) -> None:
        if keep is not None and not is_count(keep):
            raise ValueError(
                f"keep={keep!r} would keep nothing. Give an int of 1 or more, or None."
            )
        Duration.parse(every, "every")
        if best is not None:
            Watch(best)
        self.folder = Path(folder).expanduser()
        self.every, self.keep, self.best = as_python(every), as_python(keep), best

    def load_best(self, model: nn.Module) -> None:
        """Gives `model` the weights that had the best evaluation result."""
        path = self.folder / BEST
        if not path.exists():
            raise FileNotFoundError(f"There is no {path}. Train with `best=` set first.")
        try:
            _load_weights(model, storage.read(path))
        except storage.Damaged as error:
            raise ValueError(f"{path} is damaged ({error}). Use a step's checkpoint.") from None


class Saver:
    """Looks after a run's folder. Every rank makes the same calls, and rank 0 changes the files."""

    def __init__(self, options: Checkpoints, strategy: Strategy, epoch_steps: int | None) -> None:
        if not isinstance(options, Checkpoints):
            raise TypeError(f"`checkpoints` must be `Checkpoints(folder)`, not {options!r}.")
        self.interval = Interval(Duration.parse(options.every, "every"), epoch_steps)
        self.watch = None if options.best is None else Watch(options.best)
        self._path, self._keep, self._strategy = options.folder, options.keep, strategy
        self._best_score = math.inf

    def claim(self) -> contextlib.AbstractContextManager[None]:
        """Raises now, not after an epoch, if the run cannot write here or another is doing so."""
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path).close()
        except OSError as error:
            raise OSError(
                f"Cannot write checkpoints in {self._path}: {error.strerror}. Give `Checkpoints` "
                "a folder that you can write to."
            ) from error
        return locked(self._path) if self._strategy.rank == 0 else contextlib.nullcontext()

    def read(self, resume: bool) -> dict[str, Any] | None:
        """The newest checkpoint that is not damaged, if there is any."""
        names = tuple(path.name for path in (*self._steps(), *self._path.glob(BEST)))
        if len(set(self._strategy.gather(names))) > 1:
            raise ValueError(f"The ranks see different files in {self._path}. Use a shared folder.")
        if names and not resume:
            raise FileExistsError(
                f"{self._path} holds another run's checkpoints. Go on with `fit(resume=True)`, or "
                "give `Checkpoints` a new folder."
            )
        # The best score comes from its own file, which may be newer than the step to resume from.
        best = _read_or_warn(self._path / BEST) if self.watch and BEST in names else None
        self._best_score = (best or {}).get("best", {}).get(str(self.watch), math.inf)
        damaged = []
        for path in reversed(self._steps()):
            if (state := _read_or_warn(path)) is None:
                damaged.append(path)
                continue
            self._strategy.vote()  # No rank is still reading what rank 0 renames.
            # Otherwise a damaged file would count among those to keep.
            for unusable in damaged if self._strategy.rank == 0 else ():
                unusable.replace(unusable.with_suffix(".damaged"))
            return state
        if damaged:
            raise ValueError(
                f"Every checkpoint in {self._path} is damaged. Restore one, or use a new folder."
            )
        return None

    def save(self, collect: Callable[[], dict[str, Any]], step: int) -> None:
        self._strategy.prepare_to_save()
        storage.write(self._path / f"step-{step:08d}.pt", collect(), self._strategy)
        if self._strategy.rank == 0:
            surplus = self._steps()[: -self._keep] if self._keep else []
            for path in (*surplus, *self._path.glob("step-*.pt.partial")):
                storage.remove(path)

    def save_if_best(self, results: dict[str, Any], collect: Callable[[], dict[str, Any]]) -> None:
        if self.watch is None:
            return
        score = self.watch.score(results)
        if self._strategy.any(score < self._best_score):
            self._strategy.prepare_to_save()
            state = collect() | {"best": {str(self.watch): score}}
            storage.write(self._path / BEST, state, self._strategy)
            self._best_score = score

    def _steps(self) -> list[Path]:
        found = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in self._path.iterdir())
        return [self._path / m[0] for m in sorted(filter(None, found), key=lambda m: int(m[1]))]


def _read_or_warn(path: Path) -> dict[str, Any] | None:
    try:
        return storage.read(path)
    except storage.Damaged as error:
        warnings.warn(f"Skipping the damaged checkpoint {path}: {error}", stacklevel=4)
        return None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second run out of `folder` for as long as this process is alive."""
    # A soft lock would outlive a killed run, and keep it from resuming on another machine.
    lock = filelock.FileLock(folder / ".lock", blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(
            f"{folder} is in use by a run that is still going. Let that run end or stop it, or "
            "give `Checkpoints` another folder."
        ) from None
    except OSError as error:
        logger.warning("Cannot lock %s (%s), so start no second run there.", folder, error.strerror)
    try:
        yield
    finally:
        lock.release()


def _bare(model: nn.Module) -> nn.Module:
    """The model inside DDP and torch.compile, so that a checkpoint does not depend on either."""
    if isinstance(model, DistributedDataParallel):
        return _bare(model.module)
    return _bare(model._modules["_orig_mod"] or model) if "_orig_mod" in model._modules else model


def training_state(model: nn.Module, update: Update) -> dict[str, Any]:
    for scheduler in update.schedulers:
        if not hasattr(scheduler, "state_dict"):
            raise TypeError(
                f"Cannot checkpoint a {type(scheduler).__name__}. Give it `state_dict` and "
                "`load_state_dict` methods."
            )
    bare, parameters = _bare(model), _named_parameters(model, update)
    weights, names = bare.state_dict(), {id(p): name for name, p in parameters.items()}
    return {
        "model": weights,
        "other_buffers": {  # The non-persistent ones.
            name: buffer
            for name, buffer in bare.named_buffers()
            if name not in weights and type(buffer) is Tensor
        },
        "requires_grad": {name: p.requires_grad for name, p in parameters.items()},
        "training": {name: module.training for name, module in bare.named_modules()},
        "parameter_names": [[names[id(p)] for p in parameters_of(o)] for o in update.optimizers],
        "outside_model": [p.detach() for p in _outside(model, update)],
        "optimizers": [optimizer.state_dict() for optimizer in update.optimizers],
        "kinds": _kinds(update),
        "schedulers": [_without_functions(s.state_dict()) for s in update.schedulers],
        "scaler": update.scaler.state_dict() if update.scaler else None,
    }


def _load_weights(model: nn.Module, state: dict[str, Any]) -> None:
    model, saved = _bare(model), state["model"]
    own = model.state_dict()
    if odd := sorted(own.keys() ^ saved.keys()):
        raise _mismatch(f"only one of them has `{odd[0]}`")
    loaded = storage.load_shards([(saved[name], own[name]) for name in saved], state["shards"])
    parameters = dict(model.named_parameters())  # A buffer may grow, and load its own shape.
    for name, value in zip(list(saved), loaded, strict=True):
        shape, expected = (getattr(item, "shape", None) for item in (value, own[name]))
        if shape != expected and name in parameters:
            raise _mismatch(f"`{name}` has shape {shape} there and {expected} here")
        saved[name] = value
    model.load_state_dict(saved)


def load_training_state(model: nn.Module, update: Update, state: dict[str, Any]) -> None:
    outside = _outside(model, update)
    if _kinds(update) != state["kinds"]:
        raise _mismatch(
            f"it has {', '.join(state['kinds'])}, and this run {', '.join(_kinds(update))}"
        )
    if [p.shape for p in outside] != [value.shape for value in state["outside_model"]]:
        raise _mismatch("it trains other parameters beside the model's")
    added = [
        (optimizer, group)
        for index, optimizer in enumerate(update.optimizers)
        for group in _added_groups(optimizer, _named_parameters(model, update), state, index)
    ]
    _load_weights(model, state)
    _load_buffers(_bare(model), state.get("other_buffers", {}))
    for optimizer, group in added:
        optimizer.add_param_group({"params": group})
    for parameter, value in zip(outside, state["outside_model"], strict=True):
        parameter.detach().copy_(value)
    same_dtypes = _dtypes(state["model"]) == _dtypes(_bare(model).state_dict())
    for optimizer, saved in zip(update.optimizers, state["optimizers"], strict=True):
        _load_optimizer(optimizer, saved, state["shards"], same_dtypes)
    for scheduler, saved in zip(update.schedulers, state["schedulers"], strict=True):
        scheduler.load_state_dict(saved)
    if update.scaler and state["scaler"]:
        update.scaler.load_state_dict(state["scaler"])


def _added_groups(
    optimizer: Optimizer, parameters: dict[str, Any], state: dict[str, Any], index: int
) -> list[list[Any]]:
    """Those that the saved run added as it went, as a callback does that unfreezes a layer."""
    own, saved = optimizer.param_groups, state["optimizers"][index]["param_groups"]
    names = state["parameter_names"][index] if "parameter_names" in state else []
    added = [group["params"] for group in saved[len(own) :]]
    is_known = all(names and names[place] in parameters for group in added for place in group)
    if _outline(own) != _outline(saved[: len(own)]) or not is_known:
        raise _mismatch(f"its {type(optimizer).__name__} has other groups of parameters")
    if "param_names" in own[0]:  # Then torch wants names for every group.
        return [[(names[place], parameters[names[place]]) for place in group] for group in added]
    return [[parameters[names[place]] for place in group] for group in added]


def _load_buffers(model: nn.Module, saved: dict[str, Tensor]) -> None:
    """One that has changed its shape is a cache, which the model builds again by itself."""
    for name, buffer in model.named_buffers():
        if name in saved and saved[name].shape == buffer.shape and not buffer.is_inference():
            buffer.detach().copy_(saved[name])


def load_flags(model: nn.Module, update: Update, state: dict[str, Any]) -> None:
    """Which weights are frozen, and which modules are in eval mode. Files have held these since
    version 3."""
    changed = []
    for name, parameter in _named_parameters(model, update).items():
        if state.get("requires_grad", {}).get(name) is (not parameter.requires_grad):
            parameter.requires_grad_(not parameter.requires_grad)
            changed.append(name)
    for name, module in _bare(model).named_modules():
        module.training = state.get("training", {}).get(name, module.training)
    if changed:  # The script may have been edited to train other layers, which has no effect.
        text = "Resuming freezes or unfreezes %d parameter(s) as they were saved, such as %r"
        logger.warning(text, len(changed), changed[0])


def _load_optimizer(
    optimizer: Optimizer, saved: dict[str, Any], folder: Path | None, same_dtypes: bool
) -> None:
    parameters = parameters_of(optimizer)
    pairs = [(values, parameters[index]) for index, values in saved["state"].items()]
    loaded = dict(zip(saved["state"], storage.load_shards(pairs, folder), strict=True))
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
    return [p for p in update.parameters() if id(p) not in inside]


def _named_parameters(model: nn.Module, update: Update) -> dict[str, Any]:
    outside = {f"outside the model, {i}": p for i, p in enumerate(_outside(model, update))}
    return dict(_bare(model).named_parameters()) | outside


def _mismatch(detail: str) -> ValueError:
    return ValueError(
        f"The checkpoint is of another set-up: {detail}. Build the run as before, or give "
        "`Checkpoints` a new folder."
    )


def callback_states(callbacks: list[Callback]) -> list[dict[str, Any]]:
    return [
        {"kind": _kind_of(c), "state": storable(c.state_dict(), f"{type(c).__name__}.state_dict()")}
        for c in callbacks
    ]


def load_callback_states(callbacks: list[Callback], saved: Any, version: int) -> None:
    """Matches by class and order, since a resumed run may have a logger more or less."""
    if version == 1:  # A dict from the name of each class to its states.
        saved = [{"kind": kind, "state": s} for kind, states in saved.items() for s in states]
    left = list(saved)

    def load_first(callback: Callback, matches: list[bool]) -> bool:
        if any(matches):
            callback.load_state_dict(left.pop(matches.index(True))["state"])
        return any(matches)

    unmatched = []
    for callback in callbacks:
        names = {_kind_of(callback), type(callback).__name__ if version == 1 else None}
        if not load_first(callback, [entry["kind"] in names for entry in left]):
            unmatched.append(callback)
    # A class that was renamed is known by the keys of its state.
    kinds = set(map(_kind_of, callbacks))
    left = [entry for entry in left if entry["state"] and entry["kind"] not in kinds]
    for callback in unmatched if left else ():
        keys = callback.state_dict().keys()
        load_first(callback, [entry["state"].keys() == keys for entry in left])


def _kind_of(callback: Callback) -> str:
    """Our own class has a name that a user's `EarlyStopping` cannot be taken for."""
    return "early stopping" if type(callback) is EarlyStopping else type(callback).__name__
