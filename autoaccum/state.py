"""The format of `Accumulator.state_dict()`. Every stored name is spelled out here, so that the
classes can change without it."""

import copy
import math
from typing import Any

from autoaccum.batch.split import BatchReader
from autoaccum.checks.way import KnownLoss
from autoaccum.layers.savings import ALL_BLOCKS
from autoaccum.loss.terms import Role, Rule
from autoaccum.loss.trust import Trust
from autoaccum.planning.planner import Experience, Planner
from autoaccum.planning.policy import Policy
from autoaccum.planning.probe import Costs

VERSION = 2

State = dict[str, Any]


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


# Each maps stored names to attributes. When an attribute is renamed, its stored name stays.
_PLANNER = _same("room", "batches", "occupants")
_POLICY = _same("good", "bad", "wait", "relieved", "best", "savings")
_COSTS = _same("by_size", "failed_from", "rough")
_RULE = _same("reduction", "opened", "constant", "named")
_ROLE = _same("kind", "inverted", "offset", "floor", "mask", "untested", "unit")
_TRIMMING = _same("steps", "widest", "refused", "tries") | {"output_counts": "allowed"}
_TRUST = _same("doubt", "suspicion", "samples", "rechecks")
_TRUST_SETS = _same("confirmed", "structures", "graphs")


def save(planners: dict[str, Planner], losses: dict[str, KnownLoss], reader: BatchReader) -> State:
    return {
        "version": VERSION,
        "cuts_documents": reader.cuts_documents,
        "memory": {name: _save_memory(planner) for name, planner in planners.items()},
        "loss": {name: _save_loss(known) for name, known in losses.items()},
    }


def load(
    state: State, planners: dict[str, Planner], losses: dict[str, KnownLoss], reader: BatchReader
) -> None:
    if state.get("version") == 1:
        state = _from_version_1(state)
    if state.get("version") != VERSION:
        raise ValueError("This is not an Accumulator's state, or a newer release wrote it.")
    reader.cuts_documents &= state.get("cuts_documents", True)
    for name, planner in planners.items():
        _load_memory(planner, state["memory"][name])
    for name, known in losses.items():
        _load_loss(known, state["loss"][name])


def _stored(value: object, names: dict[str, str]) -> State:
    return {stored: copy.copy(getattr(value, name)) for stored, name in names.items()}


def _fields(state: State, names: dict[str, str]) -> State:
    """What is missing from an older state keeps its default."""
    return {name: copy.copy(state[stored]) for stored, name in names.items() if stored in state}


def _save_memory(planner: Planner) -> State:
    known = planner.known
    return _stored(known, _PLANNER) | {
        "capacity": planner.budget.memory.capacity(),
        "policy": _stored(known.policy, _POLICY),
        "costs": _stored(known.costs, _COSTS),
    }


def _load_memory(planner: Planner, state: State) -> None:
    """Takes up a learned split, unless it was learned with more or less memory."""
    if math.isclose(state["capacity"] or 0, planner.budget.memory.capacity() or 0, rel_tol=0.01):
        policy = Policy(**_fields(state["policy"], _POLICY))
        if (size := state["policy"].get("recompute_from", math.inf)) < math.inf:
            policy.savings = {size: ALL_BLOCKS}  # A state without levels had only this one.
        costs = Costs(**_fields(state["costs"], _COSTS))
        planner.resume(Experience(policy, costs, **_fields(state, _PLANNER)))


def _save_loss(known: KnownLoss) -> State:
    objective, whole = known.objective, known.whole
    sets = {name: sorted(keys) for name, keys in _stored(objective.trust, _TRUST_SETS).items()}
    checks = {
        "steps": objective.steps,
        "breaks_in_parts": objective.breaks_in_parts,
        "too_large": whole.too_large,
        "differs_by_rank": whole.differs_by_rank,
        "rule": _stored(objective.rule, _RULE),
        "roles": {key: _stored(role, _ROLE) for key, role in objective.rule.roles.items()},
        "trust": _stored(objective.trust, _TRUST) | sets,
    }
    return {
        "counts_first": objective.counts_first,
        "replays_all": whole.replays_all,
        "trimming": _stored(known.trimming, _TRIMMING),
        "checks": None if objective.is_declared else checks,
    }


def _load_loss(known: KnownLoss, state: State) -> None:
    objective, whole, checks = known.objective, known.whole, state["checks"]
    objective.counts_first, whole.replays_all = state["counts_first"], state["replays_all"]
    vars(known.trimming).update(_fields(state.get("trimming", {}), _TRIMMING))
    if checks is None or objective.is_declared:
        return
    objective.steps, objective.breaks_in_parts = checks["steps"], checks["breaks_in_parts"]
    whole.too_large, whole.differs_by_rank = checks["too_large"], checks["differs_by_rank"]
    roles = {key: Role(**_fields(role, _ROLE)) for key, role in checks["roles"].items()}
    objective.rule = Rule(roles=roles, **_fields(checks["rule"], _RULE))
    stored = checks["trust"]
    sets: State = {name: frozenset(keys) for name, keys in _fields(stored, _TRUST_SETS).items()}
    trust = Trust(**_fields(stored, _TRUST), **sets)
    # The loss may have been mended since, so a doubt has to be proved again.
    objective.trust = Trust(suspicion=trust.doubt) if trust.doubt else trust


def _from_version_1(state: State) -> State:
    """It had a list of three planners and two losses."""
    parts = state["parts"]
    return {
        "version": 2,
        "memory": dict(zip(("training", "evaluation", "prediction"), parts[:3], strict=True)),
        "loss": {
            name: _loss_from_version_1(part)
            for name, part in zip(("training", "evaluation"), parts[3:], strict=True)
        },
    }


def _loss_from_version_1(part: State) -> State:
    """No gradient confirmed the "rule" of a part without "checked", so checks start anew."""
    if checks := part.get("checked"):
        obstacles = ("too_large", "breaks_in_parts", "differs_by_rank")
        rule = dict(zip(("reduction", "opened", "constant"), checks["reading"], strict=True))
        checks = checks | dict(zip(obstacles, checks["obstacles"], strict=True)) | {"rule": rule}
    return {"replays_all": False} | part | {"checks": checks}
