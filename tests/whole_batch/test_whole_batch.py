"""A loss that runs once on the whole batch gives the unsplit gradient, whatever it does."""

import copy
import gc
import logging
import weakref
from collections import UserList

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from autoaccum import Accumulator, Auto, BatchDoesNotFitError, memory_limit
from autoaccum.whole_batch.runner import Runner
from tests.step.test_transaction import FailOnce
from tests.support import (
    KIB,
    NO_PROBE,
    RowsCapped,
    assert_matches,
    cpu_only,
    current_device,
    each_device,
    fail_in,
    gradient,
    mlp,
    on_device,
    oom,
    relative_error,
    scaled,
    scaled_limit,
    unsplit,
)

device = each_device()


@pytest.fixture(autouse=True, params=["operators", "opaque"])
def nodes(request, monkeypatch):
    """Each test also runs with every module as an opaque node, where it can be one."""
    if request.param == "opaque":
        monkeypatch.setattr(Runner, "_is_opaque", lambda self, _, __, module: True)
    return request.param


opaque_only = pytest.mark.parametrize("nodes", ["opaque"], indirect=True)
operators_only = pytest.mark.parametrize("nodes", ["operators"], indirect=True)


def rows(samples=12, width=4, dtype=torch.float64):
    return torch.randn(samples, width, dtype=dtype)


def spread(outputs):
    """Couples every sample with every other."""
    return (outputs - outputs.mean(0)).square().mean().sqrt() + outputs.logsumexp(0).mean()


def coupled(model, x):
    return spread(model(x))


def assert_exact(model, loss, x=None, steps=2, **options):
    x = rows() if x is None else x
    reference = copy.deepcopy(model)
    accumulator = Accumulator(model, loss, **{"grad_accum": 3} | options)
    for _ in range(steps):
        model.zero_grad()
        report = accumulator.backward(x)
        reference.zero_grad()
        expected = loss(reference, on_device(x))
        expected.backward()
        assert_matches(report, model, (expected, gradient(reference)))
    return report


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    outputs = model(x)
    (slopes,) = torch.autograd.grad(outputs.square().sum(), x, create_graph=True)
    return spread(outputs) + slopes.norm()


def adaptive_weight(model, x):
    outputs = model(x)
    losses = spread(outputs), outputs.square().mean()
    norms = [torch.autograd.grad(v, model[-1].weight, retain_graph=True)[0].norm() for v in losses]
    return losses[0] + norms[0] / norms[1] * losses[1]


def checkpointed(model, x):
    return spread(checkpoint(lambda x: model(x).tanh(), x, use_reentrant=False))


def checkpointed_reentrant(model, x):
    return spread(checkpoint(model, x.clone().requires_grad_(), use_reentrant=True))


def changed_in_place(model, x):
    outputs = model(x)
    outputs /= 2
    return spread(outputs)


IN_CHUNKS = [
    *(coupled, gradient_penalty, adaptive_weight),
    *(checkpointed, checkpointed_reentrant, changed_in_place),
]


@pytest.mark.parametrize("reduction", [None, "whole"])
@pytest.mark.parametrize("loss", IN_CHUNKS)
def test_the_model_never_gets_the_whole_batch(loss, reduction):
    model, x = mlp(), rows()
    expected = unsplit(model, loss, x)
    with RowsCapped(4):
        report = Accumulator(model, loss, grad_accum=3, reduction=reduction).backward(x)
    assert_matches(report, model, expected)


def hook_that_appends(model, x):
    features = []
    with model[1].register_forward_hook(lambda _, __, output: features.append(output)):
        return coupled(model, x) + sum(map(spread, features))


def hook_that_detaches(model, x):
    features = []
    with model[0].register_forward_hook(lambda _, __, output: features.append(output.detach())):
        return coupled(model, x) * features[0].std()


def hook_that_reduces(model, x):
    penalties = []
    with model[1].register_forward_hook(lambda _, __, output: penalties.append(output.std())):
        return coupled(model, x) + sum(penalties)


def hook_that_measures(model, x):
    scales = []
    with model[1].register_forward_hook(lambda _, __, y: scales.append(y.detach().std())):
        return coupled(model, x) / scales[-1]


def hook_that_steers(model, x):
    with model[0].register_forward_hook(lambda _, __, output: output * 1.0001):
        return coupled(model, x)


@pytest.mark.parametrize("reduction", [None, "whole"])
@pytest.mark.parametrize(
    "loss",
    [
        hook_that_appends,
        hook_that_detaches,
        hook_that_reduces,
        hook_that_measures,
        hook_that_steers,
    ],
)
def test_hooks_work_as_on_the_whole_batch(loss, reduction):
    assert_exact(mlp(), loss, reduction=reduction)


class Net(nn.Module):
    """`finish(net, features, outputs)` ends its forward pass."""

    def __init__(self, finish):
        super().__init__()
        self.body, self.head, self.finish, self.stored = mlp(), mlp(3), finish, None

    def forward(self, x):
        features = self.body(x)
        return self.finish(self, features, self.head(features))


@pytest.mark.parametrize("stored", [torch.std, torch.tanh, lambda x: x.detach().std()])
def test_what_a_module_stores_for_the_loss_is_of_the_whole_batch(stored):
    def finish(net, features, outputs):
        net.stored = stored(features)
        return outputs

    assert_exact(Net(finish), lambda m, x: coupled(m, x) * m.stored.sum())


def test_a_module_may_store_a_distribution():
    def finish(net, features, outputs):
        net.stored = Normal(features, 1.0)
        return outputs

    assert_exact(Net(finish), lambda m, x: spread(m(x) * m.stored.mean), reduction="whole")


def test_a_buffer_that_follows_the_data_is_updated_once():
    def finish(net, _, outputs):
        net.centre.lerp_(outputs.detach().mean(0), 0.5)
        return outputs

    model = Net(finish)
    model.register_buffer("centre", on_device(torch.zeros(3, dtype=torch.float64)))
    assert_exact(model, lambda m, x: spread(m(x) * m.centre.clone()))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_call_inside_jvp_keeps_its_tangent():
    def loss(model, x):
        with torch.no_grad():
            centre = model(x).mean(0)
            slopes = torch.func.jvp(model, (x,), (torch.ones_like(x),))[1]
        return spread(model(x) * slopes - centre)

    assert_exact(mlp(), loss, steps=1, reduction="whole")


def test_a_replay_uses_the_attention_kernel_that_the_loss_chose():
    def attend(_, features, outputs):
        tokens = torch.stack([features, outputs], 1)[:, None]
        return functional.scaled_dot_product_attention(tokens, tokens, tokens).sum((1, 2))

    assert_exact(Net(attend), sdpa_kernel(SDPBackend.MATH)(gradient_penalty), steps=1)


USES = [
    lambda policy: policy.entropy(),
    lambda policy: kl_divergence(policy, Normal(0, 1)),
    lambda policy: policy.mean if isinstance(policy, Normal) else 1,
]


@pytest.mark.parametrize("use", USES)
def test_a_module_may_return_a_distribution(use):
    def loss(model, x):
        policy, values = model(x)
        return spread(use(policy) * values)

    assert_exact(Net(lambda _, features, outputs: (Normal(outputs, outputs.exp()), features)), loss)


def saliency(features, outputs):
    total = spread(outputs) + features.square().mean()
    return total + torch.autograd.grad(total, features, create_graph=True)[0].norm()


def class_activation(features, outputs):
    return spread(features * torch.autograd.grad(outputs.sum(), features, retain_graph=True)[0])


def reversed_gradient(features, outputs):
    features.register_hook(torch.neg)
    return spread(outputs) + features.square().mean()


@pytest.mark.parametrize("loss", [saliency, class_activation, reversed_gradient])
def test_one_output_gets_the_gradient_of_another_that_is_made_from_it(loss):
    assert_exact(Net(lambda _, *both: both), lambda m, x: loss(*m(x)), reduction="whole")


def test_a_switch_around_one_call_holds_in_its_replay():
    def loss(model, x):
        model.eval()
        model.stored = 2.0
        first = model(x)
        model.train()
        model.stored = 1.0
        model.body.requires_grad_(False)
        second = model(x)
        model.body.requires_grad_(True)
        return spread(first * second)

    model = Net(lambda net, _, outputs: outputs * net.stored + net.training)
    assert_exact(model, loss)
    assert model.training and model.stored == 1.0


@pytest.mark.parametrize("loss", [coupled, gradient_penalty, checkpointed])
def test_dropout_and_batchnorm_groups_run_once_as_far_as_anyone_can_tell(loss):
    model, x = mlp(between=[nn.BatchNorm1d(8), nn.Dropout()]), rows()
    reference = copy.deepcopy(model)
    reference.forward = lambda x: torch.cat([nn.Sequential(*reference)(p) for p in x.split(4)])
    torch.manual_seed(1)
    expected = loss(reference, on_device(x))
    expected.backward()
    following = torch.rand(3, device=current_device())
    torch.manual_seed(1)
    report = Accumulator(model, loss, grad_accum=3, batchnorm_group=4).backward(x)
    assert_matches(report, model, (expected, gradient(reference)))
    assert torch.equal(torch.rand(3, device=current_device()), following)
    assert relative_error(model[1].running_var, reference[1].running_var) < 1e-9


@pytest.mark.parametrize("loss", [lambda m, x: (m(x) - m(-x)).square().mean(), gradient_penalty])
@pytest.mark.parametrize("norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_iterates_as_on_the_whole_batch(norm, loss):
    model = mlp()
    norm(model[0])
    assert_exact(model, loss)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_weight_that_is_computed_in_each_call_does_not_keep_the_model_whole(norm):
    model = mlp()
    norm(model[0])
    with RowsCapped(4):
        assert Accumulator(model, coupled, grad_accum=3).backward(rows()).whole_loss


def test_autocast_and_a_scaler_apply_to_the_replays():
    model, x = mlp().float(), rows(dtype=torch.float32)
    kind, scaler = current_device().type, torch.amp.GradScaler(current_device().type, 64.0)
    expected = unsplit(model, torch.autocast(kind, torch.float16)(coupled), x)
    accumulator = Accumulator(model, coupled, grad_accum=3, precision="fp16", scaler=scaler)
    accumulator.backward(x)
    assert relative_error(gradient(model) / 64, expected[1]) < 5e-3


class Prompted(nn.Linear):
    def forward(self, x, prompt):
        return super().forward(x) + prompt


def test_bf16_gradients_lose_nothing_in_many_parts():
    def loss(model, x):
        return model(x, model.bias * 2).to(torch.float64).sum(0).norm()

    model, x = on_device(Prompted(4, 3)).bfloat16(), (rows(256) / 8 + 1).bfloat16()
    exact = unsplit(copy.deepcopy(model).double(), loss, x.double())[1]
    Accumulator(model, loss, grad_accum=128, reduction="whole").backward(x)
    assert relative_error(gradient(model), exact) < 6e-3


@cpu_only
def test_a_compiled_model_stays_compiled_in_its_chunks():
    def backend(graph, inputs):
        return lambda *args: (runs.append(1), graph(*args))[1]

    model, x, runs = mlp(), rows(), []
    accumulator = Accumulator(torch.compile(model, backend=backend), coupled, grad_accum=3)
    assert_matches(accumulator.backward(x), model, unsplit(model, coupled, x))
    assert len(runs) == 3 + 2


@pytest.mark.parametrize("setting", ["auto", NO_PROBE], ids=["probe", "no probe"])
def test_a_real_limit_is_kept(setting):
    model, x = mlp(hidden=scaled(128)), rows(64)
    expected = unsplit(model, coupled, x)
    accumulator = Accumulator(
        model, coupled, grad_accum=setting, memory_limit=scaled_limit(64 * KIB)
    )
    report = accumulator.backward(x)
    assert report.grad_accum > 1
    assert_matches(report, model, expected)


@opaque_only
@pytest.mark.parametrize(("loss", "runs"), [(coupled, 3 + 2), (checkpointed, 3 + 3 + 3)])
def test_the_last_chunk_is_not_replayed_unless_the_loss_asks_to_keep_nothing(loss, runs):
    model, x, calls = mlp(), rows(), []
    accumulator = Accumulator(model, loss, grad_accum=3, reduction="whole")
    model[0].register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(4):
        calls.clear()
        model.zero_grad()
        report = accumulator.backward(x)
    assert len(calls) == runs
    assert_matches(report, model, unsplit(model, loss, x))


class Scaled(nn.Sequential):
    """Its forward pass sets what its backward pass needs."""

    scale = None

    def forward(self, x, scale, reentrant):
        self.scale = scale
        hidden = self[0].requires_grad_()(x)
        return checkpoint(
            lambda h: self[2](self[1](h * self.scale)), hidden, use_reentrant=reentrant
        )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("reduce", [spread, torch.mean])
def test_a_module_may_set_up_its_own_checkpoint_and_thaw_a_layer(reduce, reentrant):
    def loss(model, x):
        return reduce(model(x, 1.0 + step, reentrant))

    model = Scaled(*mlp())
    accumulator = Accumulator(model, loss, grad_accum=3)
    for step in range(5):
        model.zero_grad()
        model[0].requires_grad_(step < 3)
        x = rows()
        expected = unsplit(model, loss, x)
        assert_matches(accumulator.backward(x), model, expected)


def calls_backward(model, x):
    outputs = model(x)
    outputs.square().mean().backward(retain_graph=True)
    return outputs.mean()


def computes_its_weights(model, x):
    weights = {name: 2 * weight for name, weight in model.named_parameters()}
    return spread(torch.func.functional_call(model, weights, (x,)))


def caches_its_weights(model, x):
    with parametrize.cached():
        return spread(model(x) * model(x.flip(1)))


@pytest.mark.parametrize("loss", [calls_backward, computes_its_weights, caches_its_weights])
def test_a_loss_may_use_the_weights_in_ways_of_its_own(loss):
    model = mlp()
    if loss is caches_its_weights:
        parametrizations.weight_norm(model[0])
    assert_exact(model, loss)


@cpu_only
def test_the_graphs_of_many_calls_are_dropped_before_the_split_grows():
    def loss(model, x):
        for _ in range(32):
            x = model(x).tanh()
        return spread(x)

    model = mlp(hidden=400, outputs=4)
    report = assert_exact(model, loss, rows(64), grad_accum=NO_PROBE, memory_limit=700 * KIB)
    assert (report.grad_accum, report.retries) == (2, 0)


def test_batchnorm_groups_hold_where_a_kept_graph_recomputes_them():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    def by_groups(model, x):
        return spread(torch.cat([model(group) for group in x.split(4)]))

    model, x = Checkpointed(*mlp(between=[nn.BatchNorm1d(8)])), rows(20)
    expected = unsplit(model, by_groups, x)
    report = Accumulator(model, coupled, grad_accum=3, batchnorm_group=4).backward(x)
    assert_matches(report, model, expected)


@cpu_only
@pytest.mark.parametrize("reduction", [None, "whole"])
@pytest.mark.parametrize("setting", [2, Auto(probe=False, max_microbatch_size=32)])
def test_a_loss_with_no_room_beside_a_chunks_graph_still_runs_whole(setting, reduction):
    def hungry(model, x):
        outputs = model(x)
        scratch = torch.zeros(len(x), 900, dtype=x.dtype)  # 450 KiB for the whole batch.
        return spread(outputs + scratch[:, :1])

    model, x = mlp(hidden=400), rows(64)  # A chunk's graph holds 100 KiB.
    options = {"grad_accum": setting, "reduction": reduction, "memory_limit": 520 * KIB}
    expected, accumulator = unsplit(model, hungry, x), Accumulator(model, hungry, **options)
    assert_matches(accumulator.backward(x), model, expected)
    model.zero_grad()
    report = accumulator.backward(x)
    assert (report.grad_accum, report.retries, report.whole_loss) == (2, 0, True)
    assert_matches(report, model, expected)


@cpu_only
@pytest.mark.parametrize("loss", [coupled, gradient_penalty])
def test_an_oom_at_any_allocation_leaves_no_trace(loss):
    template, x = mlp(), rows(8)
    expected, setting = unsplit(template, loss, x), Auto(probe=False, max_microbatch_size=4)
    with FailOnce(10**9) as counter:
        Accumulator(copy.deepcopy(template), loss, grad_accum=setting).backward(x)
    allocations = 10**9 - counter.left
    for number in range(0, allocations, allocations // 10):
        model = copy.deepcopy(template)
        accumulator = Accumulator(model, loss, grad_accum=setting)
        with FailOnce(number):
            report = accumulator.backward(x)
        assert_matches(report, model, expected)


def test_one_batch_from_a_generator_runs_whole_and_says_so_once(caplog):
    model, x = mlp(), rows()
    accumulator = Accumulator(model, coupled, grad_accum=3)
    with caplog.at_level(logging.INFO, "autoaccum"):
        for _ in range(2):
            model.zero_grad()
            assert_matches(accumulator.backward_all(iter([x])), model, unsplit(model, coupled, x))
    assert sum("whole batch" in message for message in caplog.messages) == 1


def test_a_resumed_run_gives_the_same_bits():
    model, x = mlp(between=[nn.Dropout()]), rows()
    unbroken, resumed = (Accumulator(model, coupled, grad_accum=3) for _ in range(2))
    for _ in range(3):
        unbroken.backward(x)
    resumed.load_state_dict(unbroken.state_dict())
    gradients = []
    for accumulator in (unbroken, resumed):
        model.zero_grad()
        torch.manual_seed(1)
        accumulator.backward(x)
        gradients.append(gradient(model))
    assert torch.equal(*gradients)


def test_metrics_get_the_outputs_of_the_whole_batch():
    model, x, heard = mlp(), rows(), []
    accumulator = Accumulator(model, coupled, grad_accum=Auto(max_microbatch_size=4))
    report = accumulator.evaluate([x], lambda outputs, _: heard.append(outputs))
    assert relative_error(report.loss, coupled(model, on_device(x))) < 1e-9
    assert relative_error(torch.cat(heard), model(on_device(x))) < 1e-9


@pytest.mark.parametrize("trains", [True, False])
def test_nothing_waits_for_the_garbage_collector(trains):
    def loss(model, x):
        outputs = model(x := x.clone())
        seen.extend(weakref.ref(t.untyped_storage()) for t in (x, outputs))
        return spread(outputs)

    model, seen = mlp(), UserList()
    accumulator = Accumulator(model, loss, grad_accum=Auto(max_microbatch_size=4))
    gc.disable()
    try:
        for _ in range(2):
            accumulator.backward(rows()) if trains else accumulator.evaluate([rows()], lambda *_: 0)
            assert not any(ref() is not None for ref in seen)
    finally:
        gc.enable()


def stores_its_outputs(model, outputs, x):
    model.latest = outputs
    return spread(outputs)


def has_terms_that_may_be_empty(model, outputs, x):
    labels = (x[:, 0] > 0).long()
    first, second = (functional.cross_entropy(o, labels) for o in (outputs, outputs - outputs[0]))
    return first + second


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("reduce", [stores_its_outputs, has_terms_that_may_be_empty])
def test_no_step_leaves_its_calls_behind(reduce, inside):
    class Model(nn.Sequential):
        def forward(self, x):
            outputs = self[0](x := x.clone())
            seen.append(weakref.ref(x.untyped_storage()))
            return reduce(self, outputs, x) if inside else outputs

    def loss(model, x):
        seen.append(weakref.ref((x := x.clone()).untyped_storage()))
        return model(x) if inside else reduce(model, model(x), x)

    model, seen = Model(mlp()), UserList()
    accumulator = Accumulator(model, loss, grad_accum=3, reduction="whole")
    for _ in range(4):
        accumulator.backward(rows())
    gc.collect()
    assert sum(ref() is not None for ref in seen) == 0


def test_an_output_that_was_kept_for_a_later_step_has_to_be_detached():
    def loss(model, x):
        queue.append(model(x))
        return spread(torch.cat(queue))

    queue = []
    accumulator = Accumulator(mlp(), loss, grad_accum=3, reduction="whole")
    accumulator.backward(rows())
    with pytest.raises(RuntimeError, match=r"Detach what the loss keeps|a second time"):
        accumulator.backward(rows())


def in_parts(loss, parts):
    return lambda model, x: sum(loss(model, part) for part in x.chunk(parts)) / parts


class Centred(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).tanh()
        return (hidden - hidden.mean(0))[:, :3] + hidden[:, :3]


@operators_only
@pytest.mark.parametrize("setting", ["auto", 16])
@pytest.mark.parametrize("wide", [nn.Linear, Centred])
def test_outputs_and_layers_that_do_not_fit_whole_are_exact(wide, setting):
    model, x = on_device(nn.Sequential(nn.Linear(4, 4), wide(4, scaled(256))).double()), rows(64)
    assert_exact(model, coupled, x, grad_accum=setting, memory_limit=scaled_limit(128 * KIB))


class Sorted(nn.Linear):
    def forward(self, x):
        return super().forward(x).sort(0).values


@operators_only
@pytest.mark.parametrize("setting", ["auto", 16])
def test_an_operator_that_does_not_fit_whole_is_named_and_nothing_changes(setting):
    model, x = on_device(Sorted(4, scaled(256)).double()), rows(64)
    options = {"grad_accum": setting, "memory_limit": scaled_limit(128 * KIB)}
    accumulator = Accumulator(model, coupled, **options)
    with pytest.raises(
        BatchDoesNotFitError, match=r"In Sorted, `sort` needs all \d+.*smaller batch"
    ):
        accumulator.backward(x)
    assert model.weight.grad is None
    assert_matches(accumulator.backward(x[:4]), model, unsplit(model, coupled, x[:4]))


class Experts(nn.Module):
    """Which rows go where depends on their values, so no operator can be cut."""

    def __init__(self, width):
        super().__init__()
        self.experts = nn.ModuleList(mlp(hidden=width) for _ in range(2))

    def forward(self, x):
        outputs = x.new_zeros(len(x), 3)
        for expert, is_chosen in zip(self.experts, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            chosen = is_chosen.nonzero()[:, 0]
            hidden = expert[1](expert[0](x[chosen]))
            outputs = outputs.index_add(
                0,
                chosen,
                expert[2](
                    hidden.gather(
                        0, (hidden * 0).long() + torch.arange(len(hidden), device=x.device)[:, None]
                    )
                ),
            )
        return outputs


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 16, batch_first=True)

    def forward(self, x):
        return self.lstm(x[:, None].expand(-1, 20, -1))[0].mean(1)


@cpu_only
@operators_only
@pytest.mark.parametrize("setting", ["auto", 16])
@pytest.mark.parametrize("make", [lambda: Experts(1024), Recurrent], ids=["experts", "fused LSTM"])
def test_a_module_that_operators_cannot_serve_becomes_an_opaque_node(make, setting, caplog):
    model, x = make().float(), rows(512, dtype=torch.float32)
    expected = unsplit(model, coupled, x)
    accumulator = Accumulator(model, coupled, grad_accum=setting, memory_limit=1500 * KIB)
    assert_matches(accumulator.backward(x), model, expected, 1e-4)
    assert "one more forward pass" in caplog.messages[-1]
    assert accumulator.backward(x).retries == 0


@cpu_only
@operators_only
def test_a_similarity_matrix_is_never_whole():
    def clip(model, x):
        scores, labels = model(x) @ model(x.flip(1)).T, torch.arange(len(x))
        return functional.cross_entropy(scores, labels) + functional.cross_entropy(scores.T, labels)

    assert_exact(mlp(), clip, rows(1024), grad_accum="auto", memory_limit="6MiB")  # It takes 8.


@operators_only
def test_a_real_shortage_costs_only_its_own_steps_their_split():
    model, x, held = mlp(hidden=scaled(64)), rows(128), []
    accumulator = Accumulator(model, coupled, memory_limit=(limit := scaled_limit(400 * KIB)))
    expected, splits = unsplit(model, coupled, x), []
    for step in range(64):
        with memory_limit(limit, model):
            size = scaled(300 * KIB) * (step == 2)
            held[:] = [torch.empty(size, dtype=torch.uint8, device=current_device())]
            model.zero_grad()
            assert_matches(report := accumulator.backward(x), model, expected)
            held.clear()
        splits.append(report.grad_accum)
    assert splits[0] == splits[-1] < splits[2]


def short_of_memory(shortage):
    def loss(model, x):
        if shortage and len(x) > shortage[0]:
            raise oom()
        return coupled(model, x)

    return loss


def test_the_loss_runs_whole_again_once_memory_is_back():
    model, x, shortage = mlp(), rows(), [4]
    accumulator = Accumulator(model, short_of_memory(shortage), grad_accum=3)
    with pytest.raises(BatchDoesNotFitError, match="cannot be split exactly"):
        accumulator.backward(x)
    shortage.clear()
    for _ in range(4):
        model.zero_grad()
        assert_matches(accumulator.backward(x), model, unsplit(model, coupled, x))


@pytest.mark.parametrize("setting", [3, Auto(probe=False, max_microbatch_size=4)])
def test_a_step_that_raises_does_not_cost_later_ones_their_exactness(setting):
    model, x = mlp(), rows()
    accumulator = Accumulator(model, coupled, grad_accum=setting)
    for _ in range(3):
        accumulator.backward(x)
    with fail_in(model[0], bool), pytest.raises((torch.OutOfMemoryError, BatchDoesNotFitError)):
        accumulator.backward(x)
    model.zero_grad()
    assert_matches(accumulator.backward(x), model, unsplit(model, coupled, x))


def test_a_loss_declared_whole_is_evaluated_batch_by_batch():
    model, x = mlp(), rows()
    setting = Auto(max_microbatch_size=2)
    report = Accumulator(model, coupled, grad_accum=setting, reduction="whole").evaluate(x.chunk(2))
    assert relative_error(report.loss, in_parts(coupled, 2)(model, on_device(x))) < 1e-9


def test_a_loss_that_was_declared_whole_is_never_split():
    accumulator = Accumulator(mlp(), short_of_memory([4]), reduction="whole")
    with pytest.raises(BatchDoesNotFitError, match="needs the whole batch"):
        accumulator.backward(rows())


class Neighbours(nn.Module):
    """Adds to each row others that its second argument points at."""

    def __init__(self):
        super().__init__()
        self.net, self.rows = mlp(), UserList()

    def forward(self, x, index):
        self.rows.append(len(x))
        hidden = self.net(x)
        if index.ndim == 1:
            return hidden + hidden[index]
        return hidden.index_add(0, index[0], hidden[index[1]])


@pytest.mark.parametrize("edges", [False, True])
def test_indices_of_rows_never_reach_a_kernel_out_of_range(edges):
    def loss(model, x):
        partners = torch.arange(len(x), device=x.device).flip(0)
        index = torch.stack([partners, partners.roll(1)]) if edges else partners
        return model(x, index).square().mean()

    model, x = Neighbours(), torch.randn(12, 4).double()
    expected = unsplit(model, loss, x)
    report = Accumulator(model, loss, grad_accum=3, reduction="whole").backward(x)
    assert_matches(report, model, expected)
    assert not edges or set(model.rows) == {12}
