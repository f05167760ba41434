"""Well-known methods whose step changes state, written as usual and run in float32."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support import each_device, relative_error, scaled, scaled_limit, weights

lightning = pytest.importorskip("lightning")

from tests.integrations.lightning_modules import fit, loader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
device = each_device()
SAMPLES, STEPS = 96, 7


def projector(inputs, hidden):
    return nn.Sequential(
        nn.Linear(inputs, hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(),
        nn.Linear(hidden, 16),
    )


def encoder(hidden):
    return nn.Sequential(nn.Linear(8, hidden), nn.Tanh(), nn.Linear(hidden, 16), projector(16, 32))


class Method(lightning.LightningModule):
    def configure_optimizers(self):
        return torch.optim.SGD((p for p in self.parameters() if p.requires_grad), 0.01, 0.9)


class BYOL(Method):
    def __init__(self, hidden):
        super().__init__()
        self.online, self.predictor = encoder(hidden), projector(16, 32)
        self.teacher = copy.deepcopy(self.online)

    def training_step(self, batch, batch_idx):
        for t, s in zip(self.teacher.parameters(), self.online.parameters(), strict=True):
            t.data = 0.996 * t.data + (1 - 0.996) * s.data
        loss = 0
        for first, second in (batch[:2], batch[1::-1]):
            with torch.no_grad():
                target = self.teacher(second)
            prediction = self.predictor(self.online(first))
            loss = loss + (2 - 2 * F.cosine_similarity(prediction, target).mean())
        self.log("loss", loss)
        return loss


class MoCo(Method):
    def __init__(self, hidden):
        super().__init__()
        self.online = encoder(hidden)
        self.teacher = copy.deepcopy(self.online).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(16, 4 * SAMPLES), dim=0))
        self.register_buffer("queue_ptr", torch.zeros(1, dtype=torch.long))

    @torch.no_grad()
    def dequeue_and_enqueue(self, keys):
        ptr = int(self.queue_ptr)
        self.queue[:, ptr : ptr + len(keys)] = keys.T
        self.queue_ptr[0] = (ptr + len(keys)) % self.queue.shape[1]

    def forward(self, query_view, key_view):
        q = F.normalize(self.online(query_view), dim=1)
        with torch.no_grad():
            for t, s in zip(self.teacher.parameters(), self.online.parameters(), strict=True):
                t.data = t.data * 0.999 + s.data * (1.0 - 0.999)
            k = F.normalize(self.teacher(key_view), dim=1)
        positive = torch.einsum("nc,nc->n", [q, k]).unsqueeze(-1)
        negative = torch.einsum("nc,ck->nk", [q, self.queue.clone().detach()])
        logits = torch.cat([positive, negative], dim=1)
        logits /= 0.2
        self.dequeue_and_enqueue(k)
        return logits, torch.zeros(logits.shape[0], dtype=torch.long, device=self.device)

    def training_step(self, batch, batch_idx):
        logits, labels = self(batch[0], batch[1])
        loss = F.cross_entropy(logits, labels)
        self.log_dict({"loss": loss, "top 1": (logits.argmax(1) == labels).float().mean()})
        return loss


class DQN(Method):
    def __init__(self, hidden):
        super().__init__()
        self.online = nn.Sequential(nn.Linear(8, hidden), nn.ReLU(), nn.Linear(hidden, 3))
        self.teacher = copy.deepcopy(self.online)
        self.epsilon = 1.0

    def training_step(self, batch, batch_idx):
        states, next_states, actions, rewards = batch
        values = self.online(states).gather(1, actions.unsqueeze(-1)).squeeze(-1)
        with torch.no_grad():
            following = self.teacher(next_states).max(1)[0]
            following[rewards > 1] = 0.0  # The episode has ended.
        loss = nn.MSELoss()(values, following * 0.99 + rewards)
        if self.global_step % 4 == 0:
            self.teacher.load_state_dict(self.online.state_dict())
        self.epsilon = max(0.1, 1 - self.global_step / 10)
        self.log_dict({"loss": loss, "epsilon": self.epsilon})
        return loss


def run(method, options):
    """The changes in the weights and the teacher, the buffers, and the logs."""
    torch.manual_seed(0)
    module, views = method(scaled(128)), torch.randn(2, STEPS * SAMPLES, 8)
    data = views[0], views[0] + 0.3 * views[1], torch.randint(3, views.shape[1:2]), views[1, :, 0]
    start = weights(module.teacher)
    update, seen = fit(module, options, [loader(data, SAMPLES)])
    moved = weights(module.teacher).cpu() - start
    return update, moved, dict(module.named_buffers()), [logs for _, logs in seen]


@pytest.mark.parametrize("split", ["fixed", "by memory"])
@pytest.mark.parametrize("method", [BYOL, MoCo, DQN])
def test_a_split_run_ends_with_the_weights_teacher_and_queue_of_an_unsplit_one(
    method, split, caplog
):
    expected = run(method, None)
    limit = scaled_limit({BYOL: 400_000, MoCo: 240_000, DQN: 120_000}[method])
    got = run(method, {"grad_accum": 3} if split == "fixed" else {"memory_limit": limit})
    assert "micro-batches, because" in caplog.text
    assert relative_error(got[0], expected[0]) < 1e-4
    assert relative_error(got[1], expected[1]) < 1e-2  # It moves by only some hundred roundings.
    torch.testing.assert_close(got[2:], expected[2:], rtol=1e-4, atol=1e-5)
