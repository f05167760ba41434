"""Splits the calls that a trainer makes of a model outside its loss, such as `generate`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from autoaccum.accumulator import Accumulator
from autoaccum.batch.containers import leaves_in, moved, on_host, tensors_in
from autoaccum.integrations.common import replaced
from autoaccum.memory.tracker import uncounted
from autoaccum.types import Auto, BatchDoesNotFitError

# Any other argument of `generate`, such as a streamer or a cache, may know rows by their places.
_PLAIN = (Tensor, transformers.GenerationConfig, int, float, str, type(None))


class TrainersAccumulator(Accumulator):
    # The usual advice is to return a `Loss`, which the Trainer's evaluation cannot take.
    _HOW_TO_DECLARE = (
        'If it is only a mean over samples, pass `accumulator_kwargs={"reduction": "mean"}`. If '
        'they do not lie along the first dimension, put "split_batch" there.'
    )


@contextlib.contextmanager
def in_the_trainers_terms() -> Iterator[None]:
    """The Accumulator advises `precision=`, which is the Trainer's to set."""
    try:
        yield
    except BatchDoesNotFitError as error:
        text = str(error).replace('`precision="bf16"`', "`bf16=True` in the TrainingArguments")
        error.args = (text,)
        raise


class ModelStandIn:
    """Is the model, except that a call with only keywords goes to `call(model, keywords)`."""

    def __init__(self, module: nn.Module, call: Callable[[nn.Module, Any], Any]) -> None:
        self.module, self._call = module, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        return self.module(*args, **inputs) if args else self._call(self.module, inputs)


class _Sequences:
    """A micro-batch's tokens. The Accumulator only lists these, since it cannot pad them."""

    def __init__(self, tokens: Tensor) -> None:
        self.tokens = on_host(tokens)


class Inference:
    """Each use of each model has an Accumulator, and so learns a split, of its own."""

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        self._trainer = trainer
        self._options = {name: value for name, value in options.items() if name != "compute_loss"}
        self._accumulators: dict[Any, Accumulator] = {}
        self._is_paused = False

    def forget(self) -> None:
        self._accumulators = {}

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a loss. Its calls get a micro-batch already."""
        return replaced(self, _is_paused=True)

    def outputs(self, model: nn.Module, inputs: Any) -> Any:
        """What the model gives for a loader's batch, on the host."""
        return self._predict(self._accumulator("outputs", model), model, inputs, _forward)

    def scorer(self, model: nn.Module) -> Any:
        """The model, for TRL to take log-probabilities from."""

        def score(model: nn.Module, inputs: Any) -> Any:
            if torch.is_grad_enabled():
                return model(**inputs)
            accumulator = self._accumulator("scores", model, split_batch=None)
            outputs = self._predict(accumulator, model, inputs, _forward)
            return moved(outputs, self._trainer.args.device)

        return model if self._is_paused else ModelStandIn(model, score)

    def loss(self, smoother: Any, model: nn.Module, inputs: Any) -> dict[str, Tensor]:
        """The loss that `Seq2SeqTrainer` takes after generating, without `compute_loss`."""

        def compute_loss(model: nn.Module, batch: Any) -> Tensor:
            outputs = model(**batch)
            if smoother is not None:
                return smoother(outputs, batch["labels"])
            return outputs["loss" if isinstance(outputs, dict) else 0]

        accumulator = self._accumulator("loss", model, compute_loss=compute_loss)
        return {"loss": accumulator.evaluate([inputs]).loss}

    def generating(self, model: Any) -> contextlib.AbstractContextManager[None]:
        """Inside, `model.generate` is split."""
        if not hasattr(model, "generate"):
            return contextlib.nullcontext()
        return replaced(model, generate=partial(self._generate, model, model.generate))

    def _generate(self, model: Any, real: Callable[..., Any], /, *args: Any, **given: Any) -> Any:
        if self._is_paused or len(args) > 1:
            return real(*args, **given)
        setting = partial(_setting, model, given)
        inputs = {name: value for name, value in given.items() if list(tensors_in(value))}
        prompts = next(tensors_in([args, inputs]), None)
        is_plain = all(isinstance(leaf, _PLAIN) for leaf in leaves_in(given))
        if prompts is None or not is_plain or setting("return_dict_in_generate"):
            return real(*args, **given)

        # A probe would generate three times over, and each takes a GPU as long as a whole batch.
        # A split that the user has chosen is one for training, which needs far more memory.
        options = {"grad_accum": Auto(probe=False), "split_batch": None}
        accumulator = self._accumulator("generation", model, **options)

        def generate(model: nn.Module, batch: Any) -> _Sequences:
            with _ending_by_vote(model, accumulator):
                return _Sequences(real(*batch["args"].values(), **given | batch["inputs"]))

        # The learned split goes by a row's elements, so the tokens to come have to count too.
        longest = setting("max_new_tokens") or setting("max_length") or 1
        to_come = prompts.new_zeros(len(prompts), longest, dtype=torch.bool)
        batch = {"args": dict(enumerate(args)), "inputs": inputs, "to come": to_come}
        parts = [part.tokens for part in self._predict(accumulator, model, batch, generate)]
        return _padded_to_longest(parts, setting).to(accumulator.budget.device)

    def _predict(
        self, accumulator: Accumulator, model: nn.Module, batch: Any, function: Callable[..., Any]
    ) -> Any:
        modes = [(module, module.training) for module in model.modules()]

        def in_own_mode(model: nn.Module, batch: Any) -> Any:
            for module, training in modes:  # GRPO samples in training mode, and so with dropout.
                module.training = training
            return function(model, batch)

        with self.paused(), in_the_trainers_terms():
            return accumulator.predict(batch, in_own_mode)

    def _accumulator(self, use: str, model: nn.Module, **options: Any) -> Accumulator:
        key = use, model, type(model)  # FSDP2 shards a model in place, and changes its type.
        if key not in self._accumulators:
            options = self._options | options | {"optimizers": self._trainer.optimizer}
            self._accumulators[key] = TrainersAccumulator(model, **options)
        return self._accumulators[key]


def without_cache(outputs: Any) -> Any:
    """A cache can be neither joined nor moved, and the Trainer leaves it out anyway."""
    if not isinstance(outputs, Mapping):
        return outputs
    kept = {k: v for k, v in outputs.items() if not isinstance(v, transformers.Cache)}
    return outputs if len(kept) == len(outputs) else type(outputs)(**kept)


def _forward(model: nn.Module, inputs: Any) -> Any:
    return without_cache(model(**inputs))


def _setting(model: Any, given: Mapping[str, Any], name: str) -> Any:
    """A setting of a call of `generate`, from the first of the places where that looks."""
    if name in given:
        return given[name]
    configs = given.get("generation_config"), getattr(model, "generation_config", None)
    values = (getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def _padded_to_longest(parts: list[Tensor], setting: Callable[[str], Any]) -> Tensor:
    """Joins sequences as one call would have, in which rows that end early are padded."""
    filler, ends = setting("pad_token_id"), setting("eos_token_id")
    is_beam_search = (setting("num_beams") or 1) > 1  # It takes a padding token of 0 for none.
    if ends is not None and (filler is None or (is_beam_search and filler == 0)):
        filler = int(torch.as_tensor(ends).flatten()[0])
    width = max(part.shape[-1] for part in parts)
    with uncounted():
        padded = [nn.functional.pad(p, (0, width - p.shape[-1]), value=filler) for p in parts]
        return torch.cat(padded)


@contextlib.contextmanager
def _ending_by_vote(model: nn.Module, accumulator: Accumulator) -> Iterator[None]:
    """Sharded ranks generate until all have finished. Transformers asks that with an all-reduce,
    in which the others would wait for ever for a rank that has run out of memory."""

    def has_unfinished(has_finished: Any, *_: Any, **__: Any) -> bool:
        return accumulator.strategy.any(not has_finished)

    with contextlib.ExitStack() as stack:
        for module in model.modules() if accumulator.strategy.is_sharded else ():
            if isinstance(module, transformers.GenerationMixin):
                stack.enter_context(replaced(module, _has_unfinished_sequences=has_unfinished))
        yield
