"""What the emulator cannot compute raises, instead of leaving garbage."""

import pytest
import torch
from torch import nn

from autoaccum.memory.oom import recognise
from tests import emulator
from tests.emulator.test_launcher import run

pytestmark = pytest.mark.emulated


def replay_a_graph(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x + 1
    graph.replay()


def call_an_extension(x):
    from torchvision.ops import roi_align

    roi_align(x[None, None], [x], 2)


def call_triton(x):
    import triton

    @triton.jit
    def do_nothing(pointer):
        pass

    do_nothing[(1,)](x)


REFUSED = {
    "aten::batch_norm_stats": lambda x: torch.batch_norm_stats(x, 1e-5),
    "aten::_cudnn_rnn": lambda x: nn.LSTM(4, 4).cuda()(x),
    "aten::_fft_r2c": torch.fft.rfft,
    "aten::_sparse_softmax": lambda x: torch.sparse.softmax(x.cpu().to_sparse().cuda(), 1),
    "the replay of a CUDA graph": replay_a_graph,
    "the kernel .*roi_align": call_an_extension,
    "a Triton kernel": call_triton,
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_error_names_the_operator_and_the_card_works_on(name):
    x = torch.ones(4, 4, device="cuda")
    with pytest.raises(RuntimeError, match=f"emulated GPU cannot compute {name}") as caught:
        REFUSED[name](x)
    assert recognise(caught.value) is None
    assert (x + x).sum().item() == 32


@pytest.mark.parametrize("name", ["aten::batch_norm_stats", "the replay of a CUDA graph"])
def test_memory_only_mode_refuses_no_launch(name):
    with emulator.memory_only():
        REFUSED[name](torch.ones(4, 4, device="cuda"))


def test_a_result_of_another_size_on_the_cpu_is_refused():
    # In a process of its own, since a wrapped operator stays wrapped.
    code = """
        import ctypes, pytest, torch
        from emulated_torch.registry import twin
        twin("trace")(lambda x: x.diagonal())
        ctypes.CDLL("libkernels.so").emulator_wrap(b"aten::trace", b"CUDA", 0, b"emulator::trace")
        with pytest.raises(NotImplementedError, match="aten::trace: a result has shape"):
            torch.ones(3, 3, device="cuda").trace()
    """
    run(code)
