"""Transformers and Accelerate with FSDP2 on two cards, of which only the first runs short."""

import copy
import itertools
import os
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

pytest.importorskip("trl")

import accelerate
import transformers

from autoaccum import Accumulator
from tests.distributed.processes import on_ranks
from tests.distributed.support import needs_fsdp2
from tests.gpu.support import limit
from tests.gpu.test_nccl import exhaust_in
from tests.integrations import trainers
from tests.integrations.conftest import reset_accelerate
from tests.integrations.loops import logged_losses, training_arguments
from tests.integrations.support import RATE, batches_of, build, samples_of, text, trained
from tests.integrations.test_generation import ENDS, Generating
from tests.support import relative_error, weights

pytestmark = [pytest.mark.gpu, needs_fsdp2]

SHARDED = {"use_cpu": False, "fsdp": True}


def whole_weights(model):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return torch.cat([tensor.flatten().cpu() for tensor in state.values()])


def trainer_for(model, folder, options=None, other=transformers.Trainer, size=4, **settings):
    args = training_arguments(folder, size, per_device_eval_batch_size=size, **SHARDED | settings)
    return trainers.combined(other, options)(copy.deepcopy(model), args)


def trains_saves_and_resumes(rank, folder):
    model, samples = trainers.llama(), samples_of(text(32))
    settings = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    settings |= {"optim": "adamw_torch", "adam_epsilon": 1e-2}
    stock = trainer_for(model, folder, **settings)
    settings |= {"save_strategy": "steps", "save_steps": 1}
    unbroken, resumed = (trainer_for(model, folder, {}, **settings) for _ in range(2))
    stock.train_dataset = unbroken.train_dataset = resumed.train_dataset = samples
    exhaust_in(unbroken.model.model.layers[1].mlp, "backward", lambda n: n > 3 and rank == 0)
    assert logged_losses(unbroken) == pytest.approx(logged_losses(stock), rel=1e-4)
    resumed.train(f"{folder}/checkpoint-1")
    update = whole_weights(stock.model) - weights(model)
    for trainer in (unbroken, resumed):
        assert relative_error(whole_weights(trainer.model) - weights(model), update) <= 1e-4


def evaluates(rank, folder):
    model, samples = trainers.llama(), samples_of(text(8))
    expected, trainer = trainer_for(model, folder).predict(samples), trainer_for(model, folder, {})
    exhaust_in(trainer.model.lm_head, "forward", lambda n: n > 3 and rank == 0)
    got = trainer.predict(samples)
    torch.testing.assert_close(got[:2], expected[:2], rtol=1e-4, atol=1e-5)
    assert got.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


def generates(rank, folder):
    """The shortage comes after the last all-gather of a token, and not with the first token."""
    model, samples, calls = trainers.llama(), samples_of(text(8)), itertools.count()
    stock, trainer = (trainer_for(model, folder, own, Generating) for own in (None, {}))
    stock.settings = trainer.settings = {"max_new_tokens": 6, "eos_token_id": ENDS[:3]}
    exhaust_in(trainer.model.lm_head, "forward", lambda n: next(calls) and n > 2 and rank == 0)
    torch.testing.assert_close(*(own.predict(samples).predictions for own in (trainer, stock)))


@mock.patch("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", 64)
@mock.patch("trl.trainer.utils._use_triton", lambda device: False)
@mock.patch("trl.kernels.chunked_logprob._use_triton", lambda device: False)
def calls_a_sharded_reference_model(rank, folder):
    """The other rank goes on to the reference model's all-gather, which must not hang."""
    stock, split = (trainers.dpo(folder, own, 4, 8, **SHARDED) for own in (None, {}))
    exhaust_in(split.model.model.norm, "forward", lambda n: n > 6 and rank == 0)
    before = weights(stock.model).cpu()
    outcomes = []
    for trainer in (split, stock):
        trainer.train()
        trainer.evaluate()
        outcomes.append((whole_weights(trainer.model) - before, trainers.logs_of(trainer)))
    trainers.assert_same(*outcomes)


def trains_what_accelerate_has_prepared(rank, folder):
    model, data = build("LlamaForCausalLM", vocab_size=2**13).float(), text(32, 64)
    update, losses = trained(model, [data])
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    before, optimizer = weights(model), torch.optim.SGD(model.parameters(), RATE)
    model, optimizer = accelerate.Accelerator(fsdp_plugin=plugin).prepare(model, optimizer)
    accumulator = Accumulator(model, optimizers=optimizer, memory_limit=None if rank else limit(80))
    report = accumulator.backward(batches_of(data, 16)[rank])
    optimizer.step()
    assert report.retries
    assert report.loss.item() == pytest.approx(losses[0], rel=1e-5)
    assert relative_error(whole_weights(model) - before, update) <= 1e-3


def refuses_fsdp1(rank, folder):
    with pytest.raises(ValueError, match="FSDP1"):
        trainer_for(trainers.llama(), folder, {}, fsdp_config={"version": 1})


@on_ranks(2, backend="nccl")
def test_one_ranks_shortage_hangs_nobody_and_changes_no_result(rank, size, tmp_path):
    """These share one test, since each new process takes seconds to import the libraries."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    for scenario in (
        trains_saves_and_resumes,
        evaluates,
        generates,
        calls_a_sharded_reference_model,
        trains_what_accelerate_has_prepared,
        refuses_fsdp1,
    ):
        reset_accelerate()
        torch.manual_seed(0)
        scenario(rank, str(tmp_path))
