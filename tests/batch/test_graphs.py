"""PyTorch Geometric's batches are cut by graph with plain PyTorch's gradient, or are refused."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator, BatchDoesNotFitError, TwoStage
from autoaccum.batch.merge import join_batches
from autoaccum.batch.split import BatchReader
from tests.support import (
    NO_PROBE,
    assert_matches,
    cap,
    current_device,
    each_device,
    on_device,
    unsplit,
)

device = each_device()

SIZES = [3, 6, 1, 4, 7, 2, 5]


@pytest.fixture
def pyg():
    """Imported only by the process that runs these tests, since that takes seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("torch_geometric")


def edges(sources, targets, count):
    return torch.stack([torch.randint(sources, (count,)), torch.randint(targets, (count,))])


def graph(pyg, nodes):
    return pyg.data.Data(
        x=torch.randn(nodes, 3).double(),
        edge_index=edges(nodes, nodes, 2 * nodes - 2),
        y=torch.randint(3, (1,)),
        tags=torch.randint(3, (nodes,)),
        train_mask=torch.rand(nodes) < 0.7,
    )


def rich_graph(pyg, nodes):
    return graph(pyg, nodes).update(
        {
            "face": torch.randint(nodes, (3, nodes + 1)),
            "root_index": nodes - 1,
            "num_nodes": nodes,
            "weight": torch.rand(()),
            "name": f"graph of {nodes}",
            "extras": {"hop_index": edges(nodes, nodes, 2), "scales": [torch.rand(nodes)] * 2},
        }
    )


def hetero_graph(pyg, nodes):
    data = pyg.data.HeteroData(y=torch.randint(3, (1,)))
    data["atom"].x, data["atom"].tags = torch.randn(nodes, 3).double(), torch.randint(3, (nodes,))
    data["ring"].x = torch.randn(8 - nodes, 3).double()
    data["ring", "has", "atom"].edge_index = edges(8 - nodes, nodes, nodes + 2)
    return data


def batch_of(pyg, make=graph, **options):
    return pyg.data.Batch.from_data_list([make(pyg, nodes) for nodes in SIZES], **options)


class Network(nn.Module):
    def __init__(self, pyg):
        super().__init__()
        self.conv, self.norm = pyg.nn.SAGEConv(3, 4), pyg.nn.GraphNorm(4)
        self.head, self.pool = nn.Linear(4, 3), pyg.nn.global_mean_pool
        nn.init.constant_(self.norm.mean_scale, 0.5)

    def forward(self, data):
        if hasattr(data, "edge_types"):
            nodes = data["atom"]
            x = self.conv((data["ring"].x, nodes.x), data["has"].edge_index)
        else:
            nodes = data
            data.x = x = self.conv(data.x, data.edge_index)  # As many models do.
        x = self.head(self.norm(x, nodes.batch).tanh())
        return x, self.pool(x, nodes.batch)


def by_graph(model, data):
    return F.cross_entropy(model(data)[1], data.y)


def by_node(model, data):
    if hasattr(data, "edge_types"):
        return F.cross_entropy(model(data)[0], data["atom"].tags)
    return F.cross_entropy(model(data)[0][data.train_mask], data.tags[data.train_mask])


def contrast(model, pooled):
    return F.cross_entropy(pooled @ pooled.T, torch.arange(len(pooled), device=pooled.device))


def coupled(model, data):
    nodes, pooled = model(data)
    return contrast(model, pooled) + nodes.std()


@pytest.mark.parametrize("make", [graph, hetero_graph])
@pytest.mark.parametrize("loss", [by_graph, by_node, coupled])
def test_a_split_gives_the_unsplit_gradient(pyg, make, loss):
    model, batch = on_device(Network(pyg).double()), batch_of(pyg, make)
    expected = unsplit(model, loss, batch.clone())
    report = Accumulator(model, loss, grad_accum=3).backward(batch)
    assert (report.samples, report.whole_loss) == (7, loss is coupled)
    assert_matches(report, model, expected)


@pytest.mark.parametrize("two_stage", [False, True])
def test_an_oom_leaves_the_batch_as_it_was_and_cuts_it(pyg, two_stage):
    model, batch = on_device(Network(pyg).double()), batch_of(pyg)
    plain = (lambda m, b: contrast(m, m(b)[1])) if two_stage else by_node
    expected, x = unsplit(model, plain, batch.clone()), batch.x
    cap(model.head, 12)
    loss = TwoStage(lambda m, b: m(b)[1], contrast) if two_stage else plain
    report = Accumulator(model, loss, grad_accum=NO_PROBE).backward(batch)
    assert report.grad_accum > 2 and batch.x is x
    assert_matches(report, model, expected)


def test_a_coupled_loss_whose_graphs_do_not_fit_together_says_so(pyg):
    model = on_device(Network(pyg).double())
    cap(model.conv, 20)
    with pytest.raises(BatchDoesNotFitError, match="cannot be split exactly"):
        Accumulator(model, coupled, grad_accum=NO_PROBE).backward(batch_of(pyg))


class AttentionOverEdges(nn.Module):
    def __init__(self, pyg):
        super().__init__()
        self.score, self.softmax = nn.Linear(3, 1), pyg.utils.softmax

    def forward(self, messages, targets):
        return messages * self.softmax(self.score(messages), targets)


def test_a_layer_that_groups_edges_is_not_taken_for_one_that_treats_each_alone(pyg):
    def loss(model, data):
        return model(data.x[data.edge_index[0]], data.edge_index[1]).std()

    model, batch = on_device(AttentionOverEdges(pyg).double()), batch_of(pyg)
    expected = unsplit(model, loss, batch.clone())
    report = Accumulator(model, loss, grad_accum=5, reduction="whole").backward(batch)
    assert_matches(report, model, expected)


def test_nor_is_one_that_groups_the_nodes_of_a_batch_with_split_batch(pyg):
    def split_batch(batch):
        (x, owners), bounds = batch, data.ptr.tolist()

        def take(rows):
            nodes = slice(bounds[rows.start], bounds[rows.stop])
            return x[nodes], owners[nodes] - rows.start

        return len(SIZES), take

    def loss(model, batch):
        return model(*batch).std()

    model, data = on_device(AttentionOverEdges(pyg).double()), batch_of(pyg)
    expected = unsplit(model, loss, (data.x, data.batch))
    accumulator = Accumulator(model, loss, grad_accum=3, reduction="whole", split_batch=split_batch)
    assert_matches(accumulator.backward((data.x, data.batch)), model, expected)


def contents(value):
    if hasattr(value, "to_dict"):
        return contents(value.to_dict())
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    if isinstance(value, list):
        return [contents(item) for item in value]
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("make", [rich_graph, hetero_graph])
def test_parts_are_what_pyg_would_collate_and_can_be_joined_again(pyg, make):
    reader, follow = BatchReader(None, 1), {"follow_batch": ["x", "edge_index"]}
    data = batch_of(pyg, make, **follow).to(current_device())
    batch = reader.read(data)
    parts = [batch.take(rows) for rows in batch.cut(3)]
    for rows, part in zip(batch.cut(3), parts, strict=True):
        assert contents(part) == contents(pyg.data.Batch.from_data_list(data[rows], **follow))
        assert contents(part.to_data_list()) == contents(data[rows])
    joined = join_batches(reader, [reader.read(part) for part in parts])
    assert contents(joined.data) == contents(data)


@pytest.mark.parametrize("make", [rich_graph, hetero_graph])
def test_graphs_are_taken_by_index_with_the_scalars_added_to_their_batch(pyg, make):
    graphs, rows = [make(pyg, nodes) for nodes in SIZES], [4, 1, 1]
    data = pyg.data.Batch.from_data_list(graphs)
    expected = pyg.data.Batch.from_data_list([graphs[row] for row in rows])
    data.epoch = expected.epoch = 3
    assert contents(BatchReader(None, 1).read(data).take(rows)) == contents(expected)


CHANGES = {
    ".noise` was added": lambda data: {"noise": torch.rand(data.num_nodes)},
    "` was changed": lambda data: {"edge_index": data.edge_index[:, ::2]},
    ".edge_index` points from one graph": lambda data: {"edge_index": data.edge_index.flip(1)},
    ".edge_index` was changed": lambda data: {"edge_index": data.edge_index.repeat(1, 2)},
    ".batch` was changed": lambda data: {"batch": data.batch // 2},
    ".x` is a sparse": lambda data: {"x": data.x.to_sparse()},
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_batch_that_was_changed_runs_whole_and_is_refused_when_split(pyg, message):
    def loss(model, data):
        return model(data.x.to_dense()).mean()

    model, data = on_device(nn.Linear(3, 1).double()), batch_of(pyg)
    data.update(CHANGES[message](data))
    assert Accumulator(model, loss).backward(data).samples == 7
    with pytest.raises(ValueError, match=f"`batch{message}.*split_batch="):
        Accumulator(model, loss, grad_accum=2).backward(data)


@pytest.mark.parametrize("make", [graph, hetero_graph])
def test_one_graph_is_never_cut_and_a_list_of_them_is_cut_by_item(pyg, make):
    reader, graphs = BatchReader(None, 1), [make(pyg, nodes) for nodes in SIZES]
    assert "Data, whose layout is unknown" in reader.read(graphs[0]).refusal
    assert reader.read(graphs).take(slice(2, 4))[0] is graphs[2]
