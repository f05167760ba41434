"""What it costs to fit a batch that cannot be cut, from its unsplit memory down to the least."""

import contextlib
import copy
import dataclasses
import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from autoaccum import Accumulator, BatchDoesNotFitError
from autoaccum.demo.resnet import ResNet
from benchmarks.by_hand import metered
from benchmarks.models import Batch, Supervised, compute_loss
from benchmarks.reporting import Row, Run, benchmark, new_figure, require
from benchmarks.timing import now

SHARES = (1.05, 0.8, 0.6, 0.45, 0.35, 0.3, 0.25, 0.22, 0.2, 0.18, 0.16, 0.14, 0.12, 0.1)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    model: nn.Module
    batch: Batch


def classifier(name: str, network: nn.Module, samples: int, size: int, dtype: torch.dtype) -> Case:
    inputs, labels = torch.randn(samples, 3, size, size, dtype=dtype), torch.randint(10, (samples,))
    return Case(name, Supervised(network.to(dtype)), {"inputs": inputs, "labels": labels})


def cases(run: Run) -> Iterator[Case]:
    from torchvision.models import resnet50
    from transformers import LlamaConfig, LlamaForCausalLM

    depth, samples, size = (14, 32, 16) if run.quick else (56, 128 * run.scale, 32)
    yield classifier(f"ResNet-{depth}, float64", ResNet(depth), samples // 2, size, torch.float64)
    tokens, vocabulary = (128, 512) if run.quick else (1024 * run.scale, 16384)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    config = LlamaConfig(**sizes, vocab_size=vocabulary, num_hidden_layers=2, use_cache=False)
    row = torch.randint(vocabulary, (1, tokens))
    yield Case("One long sample", LlamaForCausalLM(config), {"input_ids": row, "labels": row})
    if not run.quick:
        samples = 32 * run.scale
        yield classifier("torchvision ResNet-50", resnet50(), samples, 160, torch.float32)
        if find_spec("timm"):
            import timm

            network = timm.create_model("efficientnet_b0")
            yield classifier("timm EfficientNet-B0", network, samples, 128, torch.float32)


@contextlib.contextmanager
def last_message() -> Iterator[list[str]]:
    messages, logger, handler = [""], logging.getLogger("autoaccum"), logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())  # type: ignore[method-assign]
    level = logger.level
    logger.addHandler(handler), logger.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        logger.removeHandler(handler), logger.setLevel(level)


class Flops(TorchDispatchMode):
    """By torch's formulas. Its own counter hooks each module, which rules chunks out."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(getattr(func, "_overloadpacket", None)):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def cost_of(run: Run, model: nn.Module, step: Callable[[], Any]) -> tuple[float, float]:
    """Its FLOPs and its seconds."""
    times = []
    for _ in range(1 if run.quick else 2):
        model.zero_grad()
        start = now(run.device)
        step()
        times.append(now(run.device) - start)
    model.zero_grad()
    with Flops() as counter:
        step()
    return counter.total, statistics.mean(times)


def values_of(model: nn.Module) -> torch.Tensor:
    tensors = [*(p.grad for p in model.parameters()), *model.buffers()]
    return torch.cat([t.detach().flatten().cpu().double() for t in tensors if t is not None])


def measure(run: Run, case: Case) -> Iterator[Row]:
    plain = copy.deepcopy(case.model).to(run.device)

    def plain_step() -> int:
        with metered(plain, run.device) as memory:
            compute_loss(plain, {k: v.to(run.device) for k, v in case.batch.items()}).backward()
            return memory.peak

    peak, expected = plain_step(), values_of(plain)
    flops, seconds = cost_of(run, plain, plain_step)
    plain.cpu()
    for share in SHARES[:2] if run.quick else SHARES:
        model, limit = copy.deepcopy(case.model).to(run.device), int(share * peak)
        accumulator = Accumulator(model, compute_loss, batchnorm_group="batch", memory_limit=limit)
        with last_message() as messages:
            try:
                retries = accumulator.backward(case.batch).retries
            except BatchDoesNotFitError:
                return
        error = float((values_of(model) - expected).norm() / expected.norm())
        own = cost_of(run, model, lambda: accumulator.backward(case.batch))  # noqa: B023
        words = messages[-1].split(", so ")[-1].split(": ")[-1].removesuffix(", retrying the batch")
        yield {
            "case": case.name,
            "memory ÷ unsplit": share,
            "way": "as it is" if share > 1 else words,
            "retries": retries,
            "error": f"{error:.0e}",
            "FLOPs ÷ unsplit": own[0] / flops,
            "time ÷ unsplit": own[1] / seconds,
        }


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("savings", __doc__, arguments) as run:
        require("transformers", "matplotlib")
        figure, panels = new_figure(2)
        results = []
        for case in cases(run):
            results += (rows := list(measure(run, case)))
            for axes, column in zip(panels, ("time ÷ unsplit", "FLOPs ÷ unsplit"), strict=True):
                shares = [row["memory ÷ unsplit"] for row in rows]
                axes.plot(shares, [row[column] for row in rows], "o-", label=case.name)
                axes.set(xlabel="memory limit ÷ unsplit peak", ylabel=column, xlim=(0, 1.1))
        panels[1].legend()
        run.show("Batches that are not cut", results)
        run.save(rows=results)
        run.save_plot(figure)


if __name__ == "__main__":
    main()
