"""Fragmentation, the allocator's settings, and what its statistics are taken to mean."""

import gc
import warnings

import pytest
import torch
from torch import nn

from autoaccum import Accumulator, Auto, BatchDoesNotFitError, Trainer, memory_limit
from autoaccum.memory import cuda
from tests import emulator
from tests.gpu.support import CUDA, in_new_process, limit, on_card, room_for, wide, without_values
from tests.support import MIB, NO_PROBE, assert_matches, classification, cross_entropy, unsplit

pytestmark = pytest.mark.gpu


def expands():
    return torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]


def mean_of(model, x):
    return model(x).mean()


def crowded_job():
    """Weights, gradients and AdamW's step take 1,760 MiB, and an activation takes 4 MiB a row."""
    with torch.device(CUDA):
        layers = (nn.Sequential(nn.Linear(2048, 2048, bias=False), nn.Tanh()) for _ in range(22))
        model = nn.Sequential(*layers)
    return model, torch.optim.AdamW(model.parameters()), torch.zeros(12, 496, 2048)


def train_crowded(grad_accum, tell_of_optimizer=True):
    with without_values(), room_for(1800):
        model, optimizer, x = crowded_job()
        accumulator = Accumulator(
            model,
            mean_of,
            grad_accum=grad_accum,
            reduction="mean",
            optimizers=optimizer if tell_of_optimizer else None,
        )
        for _ in range(3):
            optimizer.zero_grad()
            report = accumulator.backward(x)
            optimizer.step()
        return report


def test_fragmentation_kills_the_optimizer_step_at_a_fixed_split_that_fits():
    assert train_crowded(12).grad_accum == 12
    gc.collect()
    with pytest.raises(torch.OutOfMemoryError) as caught:
        train_crowded(2)
    assert "optim" in str(caught.traceback[-1].path)


@pytest.mark.parametrize("tell_of_optimizer", [True, False])
def test_a_job_that_trains_at_one_sample_per_part_trains_under_auto(tell_of_optimizer):
    parts = train_crowded("auto", tell_of_optimizer).grad_accum
    assert parts < 12 or torch.__version__ < "2.10"  # Its segments are left alone.


def test_such_a_job_trains_without_the_probe_too():
    assert train_crowded(NO_PROBE).grad_accum < 12


def train_with_fixed_segments():
    before = cuda._settings()
    train_crowded("auto")
    assert not expands() and cuda._settings() == before


def test_the_users_allocator_settings_stand_and_the_job_still_trains():
    in_new_process(train_with_fixed_segments, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:False")


@pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch's segments are left alone")
def test_segments_expand_only_while_a_run_is_short_of_a_gibibyte_or_more():
    model, batch, seen = wide(), classification(16_000), []
    with without_values():
        for samples, spare_mib in ((8, 1024), (16_000, 1024), (4000, 128)):
            trainer = Trainer(
                model,
                [classification(samples)],
                optimizers=torch.optim.SGD(model.parameters(), 0.1),
                memory_limit=limit(spare_mib),
                reduction="mean",
                callbacks=lambda report: seen.append(expands()),
                progress=False,
            )
            trainer.fit()
            assert not expands()
        assert seen == [False, True, False]
        accumulator = Accumulator(model, memory_limit=limit(1024), reduction="mean")
        accumulator.backward(batch)
    assert expands()
    del accumulator
    gc.collect()
    assert not expands() and not cuda._settings()


def train_on_the_async_allocator():
    model, batch = wide(), classification(4000)
    expected = unsplit(model, cross_entropy, on_card(batch))
    for grad_accum in ("auto", NO_PROBE):
        model.zero_grad()
        report = Accumulator(model, grad_accum=grad_accum, memory_limit="256MiB").backward(batch)
        assert report.grad_accum > 1
        assert_matches(report, model, expected)
    torch.empty(512 * MIB, dtype=torch.uint8, device=CUDA)  # The limit is gone.
    with without_values():  # Enough memory for the allocator's settings to be looked at.
        accumulator = Accumulator(model, memory_limit="1GiB", reduction="mean")
        assert accumulator.backward(classification(16_000)).grad_accum > 1


def test_a_limit_works_with_cuda_malloc_async():
    in_new_process(train_on_the_async_allocator, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")


def test_a_limit_stays_within_the_users_fraction_and_is_put_back():
    model = wide()
    total = torch.cuda.get_device_properties(CUDA).total_memory
    with memory_limit(1 / 16, model):
        for size, expected in ((1 / 32, 1 / 32), (0.5, 1 / 16)):
            with pytest.raises(KeyError), memory_limit(size, model) as memory:
                assert memory.available() == pytest.approx(
                    expected * total - torch.cuda.memory_allocated(), abs=MIB
                )
                raise KeyError
            assert torch.cuda.get_per_process_memory_fraction(CUDA) == pytest.approx(1 / 16)


def test_an_enclosing_limit_is_named_when_nothing_fits():
    with room_for(64), pytest.raises(BatchDoesNotFitError, match="has a memory limit of"):
        Accumulator(wide(), mean_of).backward(torch.zeros(1, 20_000, 4).double())


@pytest.mark.parametrize("spare_mib", [48, 80, 144])
def test_no_oom_follows_the_probe_under_a_small_limit(spare_mib):
    model, batch, size = wide(), classification(4000), limit(spare_mib)
    torch._C._cuda_clearCublasWorkspaces()  # The probe itself is the first to make them.
    with without_values():
        accumulator = Accumulator(model, memory_limit=size, reduction="mean")
        assert [accumulator.backward(batch).retries for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("grad_accum", ["auto", 2])
def test_a_small_step_after_a_large_one_reports_its_own_peak(grad_accum):
    model, small = wide(), classification(500)
    accumulator = Accumulator(model, grad_accum=grad_accum)
    accumulator.backward(classification(4000))
    users_peak = torch.cuda.max_memory_allocated()
    estimates = [accumulator.backward(small).peak_memory for _ in range(2)]
    evaluation = accumulator.evaluate([small]).peak_memory
    assert torch.cuda.max_memory_allocated() == users_peak
    torch.cuda.reset_peak_memory_stats()
    exact = accumulator.backward(small).peak_memory
    assert exact == torch.cuda.max_memory_allocated()
    assert estimates == pytest.approx([exact] * 2, rel=0.05)
    torch.cuda.reset_peak_memory_stats()
    assert evaluation == pytest.approx(accumulator.evaluate([small]).peak_memory, rel=0.05)


def train_beside_a_page_cache():
    model, batch = wide(), classification(8000)
    with emulator.other_process(torch.cuda.mem_get_info()[0] / MIB - 200):
        memory = Accumulator(model).budget.memory
        assert memory.available() > 1000 * MIB
    cuda.available_ram = lambda: 200 * MIB
    assert Accumulator(model, reduction="mean").backward(batch).grad_accum > 2


@pytest.mark.emulated
def test_unified_memory_is_read_from_the_host():
    in_new_process(
        train_beside_a_page_cache, emulator.environment(memory_only=True, integrated=True)
    )


class OverTwoCards(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, first), nn.Tanh(), nn.Linear(first, 4)).to(0)
        self.second = nn.Sequential(nn.Linear(4, second), nn.Tanh(), nn.Linear(second, 4)).to(1)

    def forward(self, x):
        return self.second(self.first(x).to(1))


@pytest.mark.emulated
@pytest.mark.parametrize(("crowded", "splits"), [(0, {1}), (1, {4, 5})])
def test_each_card_of_a_model_is_charged_its_own_tensors(crowded, splits):
    model, x = OverTwoCards(256, 8192), torch.zeros(10_000, 4)
    taken = torch.cuda.mem_get_info(crowded)[0] / MIB - 300
    with without_values(), emulator.other_process(taken, crowded), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no current CUDA context")
        report = Accumulator(model, mean_of, reduction="mean").backward(x)
    assert report.grad_accum in splits and not report.retries


@pytest.mark.emulated
def test_a_model_on_the_second_card_leaves_the_current_device_alone():
    model = wide().to(1)
    accumulator = Accumulator(model, grad_accum=Auto(), memory_limit="256MiB")
    assert accumulator.backward(classification(4000)).grad_accum > 1
    assert torch.cuda.current_device() == 0


def train_beside_adamw():
    batch = torch.zeros(30_000, 768), torch.zeros(30_000, dtype=torch.long)
    for mib in (130, 410):
        layers = (nn.Sequential(nn.Linear(768, 768), nn.ReLU()) for _ in range(3))
        model = nn.Sequential(*layers, nn.Linear(768, 10)).to(CUDA)
        options = {"memory_limit": mib * MIB, "reduction": "mean", "progress": False}
        with without_values():
            optimizer = torch.optim.AdamW(model.parameters())
            history = Trainer(model, [batch] * 2, optimizers=optimizer, **options).fit()
        assert history.steps[1].retries == 0
        del model, optimizer
        torch.cuda.empty_cache()


def test_the_optimizers_state_causes_no_oom_in_the_second_step():
    in_new_process(train_beside_adamw)
