"""Everything that changes during a run, and so everything that a checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from autoaccum.accumulator import Accumulator
from autoaccum.batch.containers import on_host
from autoaccum.parallel.strategy import Strategy
from autoaccum.rollback.rng import RNGState
from autoaccum.training.checkpoint import callback_states, state
from autoaccum.training.checkpoint.storage import storable
from autoaccum.training.data.feed import Feed
from autoaccum.training.duration import Clock
from autoaccum.training.reporting.callbacks import Callback
from autoaccum.training.reporting.history import Record
from autoaccum.training.update import Update


@dataclass
class Run:
    model: nn.Module
    accumulator: Accumulator
    update: Update
    feed: Feed
    clock: Clock
    callbacks: list[Callback]
    record: Record = field(default_factory=Record)
    _seeded_alike: bool = False

    @property
    def strategy(self) -> Strategy:
        return self.accumulator.strategy

    def begin(self, saved: dict[str, Any] | None) -> None:
        """Goes on from a checkpoint, or else counts from zero with the weights as they are."""
        if self.update.torn and saved is None:
            raise RuntimeError(
                "An optimizer step failed halfway, so the model may be half updated. Resume from a "
                "checkpoint, or build the model and its optimizers again."
            )
        states = self.strategy.gather(torch.get_rng_state().numpy().tobytes())
        self._seeded_alike = len(states) > 1 and len(set(states)) == 1
        self.clock.reset()
        self.record = Record()
        if saved:
            self._load_state_dict(saved)
        self.update.torn = False
        # With one seed, every rank would draw the same dropout masks and noise.
        if (rank := self.strategy.rank) >= (len(saved["ranks"]) if saved else 1):
            torch.manual_seed(int(torch.randint(2**62, ())) + rank)

    def end(self) -> None:
        """Ranks that came with one seed leave with one, for the rest of the user's script."""
        if self._seeded_alike:
            torch.manual_seed(self.strategy.gather(int(torch.randint(2**62, ())))[0])

    def state_dict(self) -> dict[str, Any]:
        own = {
            "random": RNGState(self.accumulator.budget.devices).state,
            "device": self.accumulator.budget.device.type,
            "feed": self.feed.state_dict(),
            "accumulator": self.accumulator.state_dict(),
            "callbacks": callback_states.save(self.callbacks),
        }
        return state.collect(self.model, self.update) | {
            "position": self.clock.state_dict(),
            "history": self.record.state_dict(),
            "ranks": self.strategy.gather(on_host(storable(own))),
        }

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        own = saved["ranks"][self.strategy.rank % len(saved["ranks"])]
        if saved["position"]["epoch_step"]:
            self.feed.require_same_epoch(own["feed"])
        state.restore(self.model, self.update, saved)
        self.clock.load_state_dict(saved["position"])
        self.record.load_state_dict(saved["history"])
        self.accumulator.load_state_dict(own["accumulator"])
        callback_states.load(self.callbacks, own["callbacks"], saved["version"])
        devices = (
            self.accumulator.budget.devices
            if own["device"] == self.accumulator.budget.device.type
            else ()
        )
        RNGState.of(own["random"], devices).restore()
        self.feed.load_state_dict(own["feed"])
