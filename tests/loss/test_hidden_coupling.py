"""Losses that look like plain means on the first steps, or on a few samples."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator, Loss
from tests.loss.losses import (
    assert_step_is_exact,
    contrastive,
    entropy,
    halves,
    in_batches,
    masked,
    mean_by_samples,
    sequences,
    squares,
)
from tests.support import (
    assert_matches,
    cap,
    each_device,
    gradient,
    mlp,
    on_device,
    relative_error,
    unsplit,
)

device = each_device()

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-5}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=["float64", "float32"])


def in_type(batch, dtype):
    is_float = torch.is_floating_point
    return {k: v.to(dtype) if torch.is_tensor(v) and is_float(v) else v for k, v in batch.items()}


def train(model, loss, batches, dtype, reference=None, cut=lambda batch: [batch], grad_accum=4):
    """Takes a step on each batch, compares it with plain PyTorch, and gives the reports."""
    accumulator, reports = Accumulator(model.to(dtype), loss, grad_accum=grad_accum), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for batch in batches:
        batch = in_type(batch, dtype)
        step = accumulator, model, reference or loss, batch, cut(batch), TOLERANCE[dtype]
        reports.append(assert_step_is_exact(*step))
        optimizer.step()
    return reports


def rows(samples=16, **fields):
    x, w = torch.randn(samples, 4).double(), torch.rand(samples).double()
    return {"x": x, "y": torch.randint(3, (samples,)), "w": w, **fields}


def by_sample(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


@each_dtype
def test_advantages_that_are_normalised_from_step_4_on(dtype):
    def loss(model, batch):
        advantages = batch["w"]
        if batch["step"] >= 4:
            advantages = (advantages - advantages.mean()) / advantages.std()
        # Without the 1, its value would be what rounding leaves of terms that cancel.
        return 1 + (by_sample(model, batch) * advantages).mean()

    reports = train(mlp(), loss, [rows(step=step) for step in range(1, 7)], dtype)
    assert [report.whole_loss for report in reports] == [False] * 3 + [True] * 3


@each_dtype
def test_mixup_on_a_fifth_of_the_steps(dtype):
    def loss(model, batch):
        x, targets = batch["x"], F.one_hot(batch["y"], 3).to(batch["x"].dtype)
        if batch["mixes"]:
            x, targets = 0.7 * x + 0.3 * x.flip(0), 0.7 * targets + 0.3 * targets.flip(0)
        return F.cross_entropy(model(x), targets)

    train(mlp(), loss, [rows(mixes=step % 5 == 4) for step in range(10)], dtype)


@each_dtype
@pytest.mark.parametrize("seed", range(4))
def test_mixup_by_a_coin_that_the_loss_tosses(dtype, seed):
    """Which step mixes is up to chance, but it mixes all of its batch or none of it."""

    def loss(model, batch, mixes=None):
        x, targets = batch["x"], F.one_hot(batch["y"], 3).to(batch["x"].dtype)
        if random.random() < 0.2 if mixes is None else mixes:
            x, targets = 0.7 * x + 0.3 * x.flip(0), 0.7 * targets + 0.3 * targets.flip(0)
        return F.cross_entropy(model(x), targets)

    random.seed(seed)
    model = mlp().to(dtype)
    accumulator = Accumulator(model, loss, grad_accum=4)
    for _ in range(10):
        batch = in_type(rows(), dtype)
        model.zero_grad()
        accumulator.backward(batch)
        plain = unsplit(model, lambda m, b: loss(m, b, mixes=False), batch)[1]
        mixed = unsplit(model, lambda m, b: loss(m, b, mixes=True), batch)[1]
        assert min(relative_error(gradient(model), g) for g in (plain, mixed)) < TOLERANCE[dtype]


EQUAL_IDS = {
    "compared": lambda ids: (ids[:, None] == ids).sum(1),
    "bincount": lambda ids: ids.bincount(minlength=16)[ids],
    "unique": lambda ids: (u := ids.unique(return_inverse=True, return_counts=True))[2][u[1]],
}


@each_dtype
@pytest.mark.parametrize("count", EQUAL_IDS.values(), ids=EQUAL_IDS)
def test_weights_by_equal_ids_where_duplicates_first_come_at_step_5(count, dtype):
    def loss(model, batch):
        return (by_sample(model, batch) / count(batch["ids"])).mean()

    ids = [torch.arange(16) % (16 if step < 5 else 5) for step in range(1, 7)]
    train(mlp(), loss, [rows(ids=own) for own in ids], dtype)


@each_dtype
def test_a_python_floor_on_the_count_where_masks_turn_sparse_at_step_4(dtype):
    def loss(model, batch):
        return masked(model, batch) / max(batch["mask"].sum().item(), 4)

    sparse = [sequences(16, keep=0, empty=range(kept, 16)) for kept in (6, 2, 16)]
    reports = train(mlp(), loss, [sequences(16) for _ in range(3)] + sparse, dtype)
    assert not any(report.whole_loss for report in reports)


@each_dtype
@pytest.mark.parametrize("share", [4, 12])
def test_the_smaller_of_two_losses_chosen_in_python(share, dtype):
    def loss(model, batch):
        first, second = (F.mse_loss(model(batch["x"]), batch[name]) for name in "ab")
        return first if first.item() < second.item() else second

    # Each target is the nearer one in some micro-batches.
    far = 5.0 * (torch.arange(16) < share).double()[:, None].expand(16, 3)
    train(mlp(), loss, [rows(a=far + 0.1, b=5 - far) for _ in range(2)], dtype)


class Experts(nn.Module):
    """Each takes its first 16 samples, and drops the rest."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 2), nn.Linear(8, 16)

    def forward(self, x):
        shares = self.gate(x).softmax(-1)
        chosen = F.one_hot(shares.argmax(-1), 2)
        kept = shares * chosen * (chosen.cumsum(0) <= 16)
        return x + (self.experts(x).unflatten(-1, (2, 8)) * kept[..., None]).sum(-2)


def mean_loss(model, batch):
    return by_sample(model, batch).mean()


@each_dtype
def test_experts_with_a_capacity_that_no_micro_batch_reaches(dtype):
    train(mlp(between=[Experts()]), mean_loss, [rows(64) for _ in range(3)], dtype)


class Detector(nn.Module):
    """Like torchvision's, it pads to the largest image that it is given, and scores every place."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, 2, 3, padding=1)

    def forward(self, images):
        width = max(image.shape[-1] for image in images)
        padded = torch.stack([F.pad(image, (0, width - image.shape[-1])) for image in images])
        return self.convolution(padded)


@each_dtype
def test_a_detector_where_one_image_in_eight_is_wider_from_step_4_on(dtype, monkeypatch):
    def loss(model, batch):
        return F.softplus(model(batch["images"])).sum((1, 2, 3)).mean()

    def images(wide):
        return {"images": [torch.randn(1, 4, 8 if i == wide else 4, dtype=dtype) for i in range(8)]}

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    train(on_device(Detector()), loss, map(images, (None, None, None, 5, None, 2)), dtype)


class FusedEntropy(torch.autograd.Function):
    """Leaves out the label 0, and makes its gradient in forward."""

    @staticmethod
    def forward(ctx, logits, labels):
        counted, logarithms = (labels != 0)[:, None], logits.log_softmax(1)
        chosen, count = F.one_hot(labels, logits.shape[1]), counted.sum().clamp(min=1)
        ctx.save_for_backward((logarithms.exp() - chosen) * counted / count)
        return -(logarithms * chosen * counted).sum() / count

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


@each_dtype
def test_a_fused_entropy_that_ignores_0_where_padding_first_comes_at_step_4(dtype):
    def loss(model, batch):
        return FusedEntropy.apply(model(batch["x"]).flatten(0, 1), batch["labels"].flatten())

    def reference(model, batch):
        return F.cross_entropy(model(batch["x"]).mT, batch["labels"], ignore_index=0)

    def text(step):
        lengths = torch.randint(1, 7, (16, 1)) if step >= 4 else 6
        labels = torch.randint(1, 9, (16, 6)) * (torch.arange(6) < lengths)
        return {"x": torch.randn(16, 6, 4), "labels": labels}

    train(mlp(outputs=9), loss, map(text, range(1, 7)), dtype, reference)


def mean_of_the_present_classes(model, batch):
    members = F.one_hot(batch["y"], 3)
    terms = (by_sample(model, batch)[:, None] * members).sum(0) / members.sum(0).clamp(min=1)
    return sum(terms) / (members.sum(0) > 0).sum()


def mean_of_the_present_terms(model, batch):
    losses, masks = by_sample(model, batch), [batch["y"] == label for label in range(3)]
    terms = [(losses * mask).sum() / mask.sum().clamp(min=1) for mask in masks]
    return sum(terms) / torch.stack([mask.any() for mask in masks]).sum()


@each_dtype
@pytest.mark.parametrize("loss", [mean_of_the_present_classes, mean_of_the_present_terms])
def test_a_list_whose_batches_lack_some_terms(loss, dtype):
    batches = [rows() for _ in range(3)] + [rows(y=torch.arange(16) // 6) for _ in range(2)]
    train(mlp(), loss, batches, dtype, cut=halves, grad_accum=2)


@each_dtype
def test_a_list_with_a_contrastive_loss(dtype):
    train(mlp(), contrastive, [sequences(16) for _ in range(3)], dtype, cut=halves, grad_accum=2)


class SwiGLU(torch.autograd.Function):
    """As in Liger, backward writes its results over what forward saved, unseen by autograd."""

    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, grad):
        gate, up = (saved.data for saved in ctx.saved_tensors)
        sigmoid, silu = gate.sigmoid(), F.silu(gate)
        gate.copy_(grad * up * (sigmoid + silu * (1 - sigmoid)))
        return gate, up.copy_(grad * silu)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return SwiGLU.apply(self.gate(x), self.up(x))


def with_z_loss(model, batch, declares=False):
    logits, count = model(batch["x"]), batch["mask"].sum()
    total, z = F.cross_entropy(logits.mT, batch["y"], reduction="sum"), logits.logsumexp(-1) ** 2
    if declares:
        return [Loss(total, count), Loss(0.1 * z.sum(), z.numel())]
    return F.cross_entropy(logits.mT, batch["y"]) + 0.1 * z.mean()


@each_dtype
@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize("declares", [False, True], ids=["plain", "declared"])
def test_two_terms_through_a_backward_that_overwrites_what_it_saved(declares, container, dtype):
    reports = train(
        mlp(between=[Gated()]),
        lambda model, batch: with_z_loss(model, batch, declares),
        [sequences(16) for _ in range(3)],
        dtype,
        reference=with_z_loss,
        cut=lambda batch: container(halves(batch)),
        grad_accum=2,
    )
    assert not any(report.whole_loss for report in reports)


def rmse(model, batch):
    return squares(model, batch).mean().sqrt()


@each_dtype
@pytest.mark.parametrize("most_rows", [16, 4, 2])
def test_evaluation_over_several_batches_does_not_depend_on_the_split(most_rows, dtype):
    model, batch = mlp().to(dtype), in_type(sequences(16), dtype)
    batch["t"][:3] *= 9
    batches = in_batches(batch, 3, 8, 5)
    expected = {
        rmse: rmse(model, on_device(batch)),
        contrastive: mean_by_samples(model, contrastive, batches),
    }
    cap(model[0], most_rows)
    for loss, value in expected.items():
        report = Accumulator(model, loss).evaluate(batches)
        assert relative_error(report.loss, value) < TOLERANCE[dtype]


NAMED = {
    "perplexity": lambda loss, logits, b: loss.exp(),
    "maximum": lambda loss, logits, b: logits.max(),
    "accuracy on a subset": lambda loss, logits, b: (
        (logits.argmax(-1) == b["y"])[b["y"] > 0].to(loss.dtype).mean()
    ),
}


@each_dtype
@pytest.mark.parametrize("name", NAMED)
def test_a_named_value_is_that_of_the_whole_batch(name, dtype):
    def named(model, batch):
        loss = entropy(model, batch)
        return {"loss": loss, name: NAMED[name](loss, model(batch["x"]), batch)}

    model, batch = mlp().to(dtype), in_type(sequences(16), dtype)
    accumulator = Accumulator(model, named, grad_accum=4)
    expected = named(model, on_device(batch))[name]
    for batches in ([batch], halves(batch)):
        report = assert_step_is_exact(accumulator, model, entropy, batch, batches, TOLERANCE[dtype])
        assert relative_error(report.losses[name], expected) < TOLERANCE[dtype]
        assert report.whole_loss == (name == "maximum")


def to_tf32(x):
    """Rounds to 10 bits of mantissa, and passes the gradient through."""
    rounded = ((x.detach().contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return x + (rounded - x.detach())


class TF32Deconvolution(nn.ConvTranspose2d):
    """As on a GPU, the batch's size picks the kernel, and so the order of its sums."""

    def forward(self, x):
        size = 1 + len(x) % 5
        groups = zip(to_tf32(x).split(size, 1), to_tf32(self.weight).split(size), strict=True)
        products = (F.conv_transpose2d(rows, weight, None, 2, 1) for rows, weight in groups)
        return sum(products) + self.bias[:, None, None]


@pytest.mark.parametrize("criterion", [F.mse_loss, F.l1_loss])
def test_a_decoder_under_tf32_runs_in_one_pass(criterion):
    def loss(model, batch):
        return criterion(model(batch[0]), batch[1])

    layers = [[TF32Deconvolution(8, 8, 4), nn.ReLU()] for _ in range(3)]
    model = on_device(nn.Sequential(*layers[0], *layers[1], layers[2][0]))
    batch = torch.randn(12, 8, 2, 2), torch.randn(12, 8, 16, 16)
    report = Accumulator(model, loss, grad_accum=3).backward(batch)
    assert_matches(report, model, unsplit(model, loss, batch), tolerance=1e-2)
    assert not report.whole_loss


class FlashAttention(nn.Module):
    """Its kernel takes a seed from torch's generator, and draws a dropout mask out of sight."""

    def __init__(self, dropout_p):
        super().__init__()
        self.dropout_p, self.projection = dropout_p, nn.Linear(8, 24)

    def forward(self, x):
        queries, keys, values = self.projection(x).chunk(3, -1)
        weights = (queries @ keys.mT).softmax(-1)
        with torch._C.DisableTorchFunction():
            kept = torch.rand_like(weights) >= self.dropout_p * self.training
        return (weights * kept / (1 - self.dropout_p)) @ values


@each_dtype
def test_dropout_inside_an_attention_kernel_runs_in_one_pass(dtype):
    def with_the_same_masks(model, batch):
        return entropy(lambda x: torch.cat([model(rows) for rows in x.chunk(4)]), batch)

    model, batch = mlp(between=[FlashAttention(0.1)]).to(dtype), in_type(sequences(16), dtype)
    torch.manual_seed(1)
    expected = unsplit(model, with_the_same_masks, batch)
    torch.manual_seed(1)
    report = Accumulator(model, entropy, grad_accum=4).backward(batch)
    assert_matches(report, model, expected, TOLERANCE[dtype])
    assert not report.whole_loss


def test_logits_before_the_loss_are_answered_with_the_right_order():
    def as_in_nanogpt(model, batch):
        return model(batch["x"]), entropy(model, batch)

    with pytest.raises(TypeError, match="Return the loss first"):
        Accumulator(mlp(), as_in_nanogpt).backward(sequences(4))
