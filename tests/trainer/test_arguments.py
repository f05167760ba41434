import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, TensorDataset

from autoaccum import Checkpoints, EarlyStopping
from tests.support import classification, mlp, weights
from tests.trainer.runs import Stream, batches_of, sgd, trainer_of

DATA = batches_of(4, 4)


def per_sample(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")


WRONG = [
    ({"grad_accum": 0}, 'grad_accum=0.*Give "auto"'),
    ({"max_duration": "1epoch"}, "'1epoch' is not a duration.*3ep"),
    *(({"max_duration": value}, "not a duration") for value in (0, -1, 1.5, True, "0ba", "2.5ba")),
    ({"eval_interval": "often"}, "eval_interval='often'"),
    ({"device": "tpu0"}, "unknown. Give"),
    ({"precision": "half"}, "bf16"),
    ({"clip_grad_norm": 0}, "positive number"),
    ({"batches_per_step": 0}, '"all"'),
    ({"scheduler_interval": "batch"}, '"step" or "epoch"'),
    ({"memory_limit": "lots"}, "512MiB"),
    ({"compute_loss": per_sample}, "scalar"),
    ({"optimizers": torch.optim.SGD}, "must be a torch optimizer"),
    ({"optimizers": sgd(mlp())}, "none of the model's parameters"),
    ({"optimizers": torch.optim.LBFGS(mlp().parameters())}, "Accumulator.backward"),
    ({"schedulers": StepLR(sgd(mlp()), 1)}, "not a scheduler of any"),
    ({"schedulers": StepLR}, "not a scheduler of any"),
    ({"schedulers": types.SimpleNamespace(step=lambda epoch: None)}, "needs arguments.*Callback"),
    ({"callbacks": [EarlyStopping]}, "not a callback"),
    ({"callbacks": EarlyStopping()}, "Pass `eval_dataloader=`"),
    ({"callbacks": EarlyStopping("f1"), "eval_dataloader": DATA}, r"only \['loss'\]"),
    ({"metrics": {"loss": len}}, "distinct names"),
    ({"metrics": {"accuracy": nn.L1Loss}}, "torchmetrics objects"),
    ({"checkpoints": "runs"}, r"Checkpoints\(folder\)"),
    ({"checkpoints": Checkpoints("unused", best="loss")}, "Pass `eval_dataloader=`"),
    ({"eval_dataloader": []}, "`eval_dataloader` has no batches"),
    ({"eval_dataloader": (b for b in DATA), "max_duration": 2}, "`eval_dataloader` is a generator"),
    ({"eval_dataloader": {}}, "Give each loader a name"),
    ({"eval_dataloader": {0: DATA}}, "Give each loader a name"),
    ({"eval_dataloader": {"x": DATA[0][0]}}, "one batch, put it in a list"),
    ({"eval_dataloader": {"a": DATA, "b": []}}, r"`eval_dataloader\['b'\]` has no batches"),
    ({"eval_dataloader": {"a": DATA, "b": (b for b in DATA)}, "max_duration": 2}, "a generator"),
    ({"callbacks": EarlyStopping(), "eval_dataloader": {"a": DATA}}, r"only \['a/loss'\]"),
    ({"scaler": True}, r"must be a GradScaler.*GradScaler\(\)"),
    ({"criterion": nn.CrossEntropyLoss}, r"Pass an instance: `CrossEntropyLoss\(\)`"),
    ({"max_durations": 2}, "Trainer has no argument.*Did you mean `max_duration`"),
]


def assert_refused(message, loader, **options):
    model = mlp()
    before = weights(model)
    with pytest.raises((ValueError, TypeError), match=message):
        trainer_of(model, loader, **options).fit()
    assert torch.equal(weights(model), before)


@pytest.mark.parametrize(("options", "message"), WRONG, ids=[next(iter(o)) for o, _ in WRONG])
def test_a_wrong_argument_is_explained_before_any_weight_changes(options, message):
    assert_refused(message, DATA, **options)


@pytest.mark.skipif(
    torch.cuda.is_available() or torch.backends.mps.is_available(), reason="needs no GPU"
)
@pytest.mark.parametrize("device", ["gpu", "cuda", "mps"])
def test_a_missing_gpu_is_not_replaced_by_the_cpu(device):
    assert_refused('torch finds.*device="auto"', DATA, device=device)


def test_a_loader_that_cannot_serve_the_run_is_refused():
    too_few = DataLoader(TensorDataset(*classification(3)), 4, drop_last=True)
    assert_refused("no batches.*drop_last", too_few)
    assert_refused("no batches", Stream([]))
    assert_refused("iterable of batches", None)
    assert_refused("read only once", (batch for batch in DATA), max_duration="2ep")
    assert_refused("no length", Stream(DATA), max_duration="0.5ep")
    assert_refused("no length", Stream(DATA), eval_interval="0.5ep")


def test_numpy_numbers_do_what_pythons_do(tmp_path):
    def trained(count, number):
        torch.manual_seed(0)
        counts = ("max_duration", "eval_interval", "grad_accum", "batches_per_step")
        trainer = trainer_of(
            mlp(),
            DATA,
            eval_dataloader=DATA,
            clip_grad_norm=number(0.25),
            memory_limit=count(2**24),
            batchnorm_group=count(2),
            callbacks=EarlyStopping(patience=count(2), min_delta=number(0.5)),
            checkpoints=Checkpoints(tmp_path / count.__name__),
            **dict.fromkeys(counts, count(2)),
        )
        return trainer.fit().evaluations

    assert trained(np.int64, np.float32) == trained(int, float)


def test_a_maximising_plateau_scheduler_needs_a_metric():
    model = mlp()
    optimizer = sgd(model)
    with pytest.raises(ValueError, match="follows the first metric"):
        trainer_of(
            model, DATA, optimizers=optimizer, schedulers=ReduceLROnPlateau(optimizer, "max")
        )


def test_resuming_and_evaluating_say_what_they_lack():
    with pytest.raises(ValueError, match="needs `checkpoints="):
        trainer_of(mlp(), DATA).fit(resume=True)
    with pytest.raises(ValueError, match="nothing to evaluate"):
        trainer_of(mlp(), DATA).evaluate()


@pytest.mark.parametrize("options", [{"keep": 0}, {"every": "epoch"}, {"best": True}])
def test_checkpoints_checks_its_arguments(options):
    with pytest.raises((ValueError, TypeError), match="Give"):
        Checkpoints("unused", **options)
