import copy

import pytest
import torch

from autoaccum import Accumulator
from tests.support import (
    MIB,
    NO_PROBE,
    assert_matches,
    classification,
    cross_entropy,
    each_device,
    mlp,
    oom,
    scaled,
    scaled_limit,
    unsplit,
)

device = each_device()


def compiled(hidden=512):
    """A compiled model, its eager twin, and the list of graphs compiled so far."""
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = mlp(hidden=hidden)
    return torch.compile(model, backend=backend), copy.deepcopy(model), graphs


def capped(most):
    def loss(model, batch):
        value = cross_entropy(model, batch)
        if len(batch[0]) > most[0]:
            raise oom()
        return value

    return loss


def test_no_compilation_after_the_first_step():
    model, eager, graphs = compiled()
    accumulator, counts = Accumulator(model, capped([4])), []
    for _ in range(20):
        batch = classification(16)
        model.zero_grad()
        assert_matches(accumulator.backward(batch), model, unsplit(eager, cross_entropy, batch))
        counts.append(len(graphs))
    assert counts == [counts[0]] * 20
    assert 1 <= counts[0] <= 2


def test_many_changes_of_split_compile_at_most_three_times():
    model, _, graphs = compiled()
    most = [64]
    accumulator, splits = Accumulator(model, capped(most)), set()
    for most[0], steps in ((64, 1), (20, 1), (5, 1), (1, 1), (64, 80)):
        splits |= {accumulator.backward(classification(64)).grad_accum for _ in range(steps)}
    assert len(splits) >= 5
    assert 1 <= len(graphs) <= 3


@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE])
def test_a_compiled_model_stays_compiled_under_a_real_limit(grad_accum, device):
    model, eager, graphs = compiled(scaled(512))
    batch, limit = classification(400), scaled_limit(MIB)
    report = Accumulator(model, grad_accum=grad_accum, memory_limit=limit).backward(batch)
    assert_matches(report, model, unsplit(eager, cross_entropy, batch))
    assert report.grad_accum > 2
    if device == "cpu" and torch.__version__ < (2, 14):
        pytest.skip("this torch may recompile at every call under a dispatch mode")
    assert 1 <= len(graphs) <= 2


def test_a_real_limit_works_through_aot_autograd():
    torch.compiler.reset()
    model, batch = mlp(hidden=scaled(512)), classification(400)
    expected = unsplit(model, cross_entropy, batch)
    limit = scaled_limit(MIB)
    accumulator = Accumulator(torch.compile(model, backend="aot_eager"), memory_limit=limit)
    assert_matches(accumulator.backward(batch), model, expected)


def test_streams_and_evaluation_settle_after_their_first_batches():
    model, _, graphs = compiled()
    accumulator, counts = Accumulator(model, grad_accum=2), []
    for _ in range(4):
        accumulator.backward_all([classification(8)] * 3)
        accumulator.evaluate([classification(8)] * 3)
        counts.append(len(graphs))
    assert counts == [counts[0]] * 4
    assert 1 <= counts[0] <= 4


def test_a_compiled_loss_of_several_terms_settles():
    def loss(model, batch):
        return cross_entropy(model, batch) + model(batch[0]).square().mean()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    graphs, accumulator = [], Accumulator(mlp(), torch.compile(loss, backend=backend))
    counts = [accumulator.backward(classification(8)) and len(graphs) for _ in range(7)]
    assert counts[-1] == counts[-3]
