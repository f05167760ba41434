"""The format of `Accumulator.state_dict()`: for each kind of work, the learned split, the mode, and
what padded rows are grouped by.

Every stored name is spelled out here, so that the classes can change without it.
"""

import math
from typing import Any

from autoaccum.facts import Facts
from autoaccum.layers.savings import ALL_BLOCKS, OFFLOAD
from autoaccum.memory.planner import LearnedSplit
from autoaccum.memory.probe import units_within
from autoaccum.step import Task

VERSION = 4

State = dict[str, Any]

_TASKS = ("training", "evaluation", "prediction")
_ONE_PASS, _SUMS_FIRST, _WHOLE_BATCH = "one pass", "sums first", "whole batch"
_LEVELS_OF_VERSION_2 = {10: ALL_BLOCKS, 11: OFFLOAD, 12: OFFLOAD}  # It could also nest its blocks.


def save(tasks: dict[str, Task]) -> State:
    return {"version": VERSION} | {name: _saved(task) for name, task in tasks.items()}


def load(state: State, tasks: dict[str, Task]) -> None:
    if state.get("version") == 1:
        state = _from_version_1(state)
    if state.get("version") == 2:
        state = _from_version_2(state)
    if state.get("version") == 3:  # It had nothing on grouping, which is then found anew.
        nothing: State = {"grouping": {"overheads": {}, "widest": {}}}
        state = {"version": 4} | {name: state[name] | nothing for name in _TASKS}
    if state.get("version") != VERSION:
        raise ValueError("This is not an Accumulator's state, or a newer release wrote it.")
    for name, task in tasks.items():
        _load(state[name], task)


def _saved(task: Task) -> State:
    split, facts = task.planner.learned, task.facts
    return {
        "split": {
            "memory": task.planner.budget.memory.capacity(),
            "free": split.free,
            "batches": split.batches,
            "capacities": dict(split.capacities),
            "fits": split.fits,
            "fails": split.fails,
            "wait": split.wait,
            "savings": dict(split.savings),
        },
        "mode": _mode(facts.whole_batch, facts.sums_first),
        "grouping": {"overheads": dict(facts.overheads), "widest": dict(facts.widest)},
    }


def _mode(whole_batch: object, sums_first: bool) -> str:
    return _WHOLE_BATCH if whole_batch else _SUMS_FIRST if sums_first else _ONE_PASS


def _load(state: State, task: Task) -> None:
    split, mode = state["split"], state["mode"]
    # A split that was learned with more or less memory is of no use.
    if math.isclose(split["memory"] or 0, task.planner.budget.memory.capacity() or 0, rel_tol=0.01):
        task.planner.resume(
            LearnedSplit(
                batches=split["batches"],
                free=split["free"],
                capacities=dict(split["capacities"]),
                fits=split["fits"],
                fails=split["fails"],
                wait=split["wait"],
                savings=dict(split["savings"]),
            )
        )
    is_whole = mode == _WHOLE_BATCH and task.objective and not task.objective.reduction
    reason = "it did so when its state was saved" if is_whole else None
    task.facts = Facts(
        whole_batch=reason,
        sums_first=mode == _SUMS_FIRST,
        overheads=dict(state["grouping"]["overheads"]),
        widest=dict(state["grouping"]["widest"]),
    )


def _from_version_2(state: State) -> State:
    """It also held what the checks had confirmed. They confirm that again."""
    migrated: State = {"version": 3}
    for name in _TASKS:
        memory, loss = state["memory"][name], state["loss"].get(name, {})
        policy, free = memory["policy"], memory["room"]
        trust = (loss.get("checks") or {}).get("trust", {})
        savings = policy.get("savings", {})
        if (size := policy.get("recompute_from", math.inf)) < math.inf:
            savings = {size: ALL_BLOCKS}  # A state without levels had only this one.
        savings = {size: _LEVELS_OF_VERSION_2.get(level, level) for size, level in savings.items()}
        costs = memory["costs"]["by_size"].items()
        split = {
            "memory": memory["capacity"],
            "free": free,
            "batches": memory["batches"],
            "capacities": {
                size: units_within(cost, free)
                for size, cost in costs
                if size not in memory["costs"]["rough"]  # That was only a bound.
            },
            "fits": policy["good"],
            "fails": policy["bad"],
            "wait": policy["wait"],
            "savings": savings,
        }
        whole_batch = trust.get("doubt") or trust.get("suspicion")
        migrated[name] = {"split": split, "mode": _mode(whole_batch, loss.get("counts_first"))}
    return migrated


def _from_version_1(state: State) -> State:
    """It had a list of three planners and two losses."""
    parts = state["parts"]
    losses = [part | {"checks": part.get("checked")} for part in parts[3:]]
    return {
        "version": 2,
        "memory": dict(zip(_TASKS, parts[:3], strict=True)),
        "loss": dict(zip(_TASKS[:2], losses, strict=True)),
    }
