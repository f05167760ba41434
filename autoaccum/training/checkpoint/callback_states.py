"""Finds each callback's state again, though a resumed run may have a logger more or less."""

from typing import Any

from autoaccum.training.checkpoint.storage import storable
from autoaccum.training.reporting.callbacks import Callback, EarlyStopping

Entry = dict[str, Any]

_KINDS: dict[type, str] = {EarlyStopping: "early stopping"}  # Ours that have a state.
_KINDS_IN_VERSION_1 = {"EarlyStopping": "early stopping"}


def _kind_of(callback: Callback) -> str:
    return _KINDS.get(type(callback), type(callback).__name__)


def save(callbacks: list[Callback]) -> list[Entry]:
    return [
        {"kind": _kind_of(c), "state": storable(c.state_dict(), f"{type(c).__name__}.state_dict()")}
        for c in callbacks
    ]


def load(callbacks: list[Callback], saved: Any, version: int) -> None:
    """By kind and order. A class that was renamed is known by the keys of its state."""
    kinds = set(map(_kind_of, callbacks))
    left, new = _from_version_1(saved) if version == 1 else list(saved), []
    for callback in callbacks:
        kind = _kind_of(callback)
        # Version 1 did not tell our classes from a user's of the same name.
        names = (kind, _KINDS_IN_VERSION_1.get(kind))
        if not _give(callback, left, [entry["kind"] in names for entry in left]):
            new.append(callback)
    left = [entry for entry in left if entry["state"] and entry["kind"] not in kinds]
    for callback in new if left else ():
        keys = callback.state_dict().keys()
        _give(callback, left, [entry["state"].keys() == keys for entry in left])


def _from_version_1(by_class: dict[str, list[Any]]) -> list[Entry]:
    return [
        {"kind": _KINDS_IN_VERSION_1.get(name, name), "state": state}
        for name, states in by_class.items()
        for state in states
    ]


def _give(callback: Callback, entries: list[Entry], matches: list[bool]) -> bool:
    if any(matches):
        callback.load_state_dict(entries.pop(matches.index(True))["state"])
    return any(matches)
