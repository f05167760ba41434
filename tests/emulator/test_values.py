"""The card computes what the CPU does. On a real card these check the same, as a control."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.gpu

FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, check_device=False, check_dtype=False
    )


def results_of(model, x):
    output = model(x)
    output.sin().mean().backward()
    return output, [weight.grad.to_dense() for weight in model.parameters()], [*model.buffers()]


def resnet():
    from torchvision.models.resnet import BasicBlock

    stem = nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*stem, BasicBlock(8, 8), BasicBlock(8, 8), *head)


def after_linear(*layers):
    return nn.Sequential(nn.Linear(8, 8), *layers)


IMAGES, SEQUENCES, TOKENS = (4, 3, 16, 16), (4, 5, 8), None
MODELS = {
    "mlp": (lambda: after_linear(nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2)), SEQUENCES),
    "resnet": (resnet, IMAGES),
    "resnet in eval mode": (lambda: resnet().eval(), IMAGES),
    "channels-last resnet": (lambda: resnet().to(memory_format=torch.channels_last), IMAGES),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), SEQUENCES),
    "depthwise": (lambda: nn.Conv2d(3, 6, 3, padding=1, groups=3), IMAGES),
    "transposed": (lambda: nn.ConvTranspose2d(3, 2, 3, 2, 1, output_padding=1), IMAGES),
    "rms norm": (lambda: after_linear(nn.RMSNorm(8)), SEQUENCES),
    "batch norm without cudnn": (lambda: after_linear(nn.BatchNorm1d(8).eval()), (4, 8)),
    "bare batch norm": (lambda: after_linear(nn.BatchNorm1d(5, affine=False)), SEQUENCES),
    "log sigmoid": (lambda: after_linear(nn.LogSigmoid()), SEQUENCES),
    "sparse embedding": (lambda: nn.Embedding(5, 8, sparse=True), TOKENS),
    "embedding bag": (lambda: nn.EmbeddingBag(5, 8, padding_idx=0), TOKENS),
}


@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_and_buffers_are_the_cpus(name):
    build, shape = MODELS[name]
    model, x = build(), torch.randn(shape) if shape else torch.randint(5, (4, 6))
    on_card = copy.deepcopy(model).cuda()
    for _ in range(2):  # The second pass accumulates.
        assert_close(results_of(on_card, x.cuda()), results_of(model, x))


def attention_results(operands, **options):
    operands = [operand.detach().requires_grad_() for operand in operands]
    output = F.scaled_dot_product_attention(*operands, **options)
    return output, torch.autograd.grad(output.float().sin().sum(), operands)


@pytest.mark.parametrize(
    ("backend", "key_heads", "bias", "causal"),
    [(FLASH, 4, False, False), (FLASH, 2, False, True), (EFFICIENT, 4, True, False),
     (EFFICIENT, 4, False, True)],
)  # fmt: skip
def test_fused_attention_is_the_cpus(backend, key_heads, bias, causal):
    shapes = [(2, 4, 16, 8), *[(2, key_heads, 16, 8)] * 2, *[(2, 4, 16, 16)] * bias]
    operands = [torch.randn(shape).half() for shape in shapes]
    options = {"is_causal": causal, "enable_gqa": key_heads < 4}
    expected = attention_results([operand.float() for operand in operands], **options)
    with sdpa_kernel(backend):
        actual = attention_results([operand.cuda() for operand in operands], **options)
    assert_close(actual, expected, 1e-2)


@pytest.mark.parametrize("backend", [FLASH, EFFICIENT])
def test_attention_drops_the_same_weights_in_backward(backend):
    query, key, grad = torch.randn(3, 2, 2, 16, 16, device="cuda").half()
    identity = torch.eye(16, device="cuda").half().repeat(2, 2, 1, 1).requires_grad_()
    with sdpa_kernel(backend):
        weights = F.scaled_dot_product_attention(query.requires_grad_(), key, identity, None, 0.5)
    kept = weights != 0
    plain = ((query @ key.mT / 4).softmax(-1) * kept * 2) @ identity
    assert 0.4 < kept.float().mean() < 0.6
    assert_close(weights, plain, 1e-2)
    gradients = (torch.autograd.grad(y, (query, identity), grad) for y in (weights, plain))
    assert_close(*gradients, 1e-2)


def test_random_numbers_follow_the_cards_generator_alone():
    x, host_state = torch.ones(1000, device="cuda", requires_grad=True), torch.get_rng_state()
    state = torch.cuda.get_rng_state()
    first, second = F.dropout(x), F.dropout(x)
    torch.cuda.set_rng_state(state)
    assert torch.equal(F.dropout(x), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert torch.equal(torch.get_rng_state(), host_state)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("implementation", ["fused", "foreach"])
def test_a_scaled_optimizer_skips_an_overflow_and_then_steps(kind, implementation):
    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    on_card = copy.deepcopy(model).cuda()
    optimizer = kind(on_card.parameters(), lr=0.1, **{implementation: True})
    scaler = torch.amp.GradScaler(init_scale=8)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(on_card(x.cuda()).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    model(x).sum().backward()
    kind(model.parameters(), lr=0.1).step()
    assert scaler.get_scale() == 4
    assert_close(on_card.state_dict(), model.state_dict())


def test_sparse_adam_steps_as_on_the_cpu():
    model = nn.Embedding(5, 3, sparse=True)
    on_card = copy.deepcopy(model).cuda()
    for each in (model, on_card):
        each(torch.tensor([1, 3, 1], device=each.weight.device)).square().sum().backward()
        torch.optim.SparseAdam(each.parameters(), lr=0.1).step()
    assert_close(on_card.weight, model.weight)


def test_shapes_may_depend_on_values():
    def results(x):
        return x[x > 2], x.nonzero(), x.unique(return_counts=True), x.repeat_interleave(x), x.prod()

    x = torch.tensor([3, 0, 5, 3, 1])
    assert_close(results(x.cuda()), results(x))
