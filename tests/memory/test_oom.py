import pytest
import torch

from autoaccum import Accumulator, BatchDoesNotFitError
from autoaccum.memory.oom import Shortage, recognise
from tests.support import NO_PROBE, Toy, numbers, oom, toy_loss

OOM = torch.OutOfMemoryError


def wrapped(inner):
    error = RuntimeError("backend='inductor' raised")
    error.inner_exception = inner
    return error


RETRIED = [
    OOM("CUDA out of memory. Tried to allocate 20.00 MiB"),
    OOM("CUDA out of memory. Allocation was preemptively rejected"),
    OOM("Allocation on device 0 would exceed allowed memory. (out of memory)"),
    torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be reported later"),
    RuntimeError(
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":830'
    ),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cusolver error: CUSOLVER_STATUS_ALLOC_FAILED"),
    RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"),
    RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    RuntimeError("CUDA ran out of memory outside PyTorch's allocator"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    RuntimeError("CUDA driver error: out of memory"),
    RuntimeError("Expected canUse32BitIndexMath(input) to be true, but got false."),
    RuntimeError("input tensor must fit into 32-bit index math"),
    RuntimeError("upsample_nearest only supports output tensors with less than INT_MAX elements"),
    OOM("HIP out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("HIP error: out of memory"),
    RuntimeError("MPS backend out of memory (MPS allocated: 5.05 GB)"),
    RuntimeError("Invalid buffer size: 20.00 GB"),
    OOM("XPU out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
    RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes"),
    RuntimeError("std::bad_alloc"),
    MemoryError("Unable to allocate 7.28 TiB for an array"),
    RuntimeError("OutOfMemoryError: Allocation on device\n\nfrom user code:"),
    wrapped(wrapped(oom())),
    RuntimeError("GET was unable to find an engine to execute this computation"),
    RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if ..."),
    RuntimeError("could not create a primitive"),
    RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
    RuntimeError("integer out of range"),
    RuntimeError(
        "Expected mha_graph.execute(handle, variant_pack, workspace).is_good() to be true"
    ),
    RuntimeError("value cannot be converted to type int32_t without overflow"),
    RuntimeError(
        "Efficient attention backward cannot handle dropout when the batch size exceeds ("
    ),
    RuntimeError("Expected output.numel() <= std::numeric_limits<int32_t>::max() to be true"),
    torch.AcceleratorError("CUDA error: invalid configuration argument"),
]
RAISED = [
    torch.AcceleratorError("CUDA error: device-side assert triggered"),
    torch.AcceleratorError("CUDA error: an illegal memory access was encountered"),
    OOM("out of resource: shared memory, Required: 131072, Hardware limit: 101376."),
    RuntimeError("No valid triton configs. OutOfMemoryError: out of resource: triton_mm"),
    wrapped(OOM("out of resource: triton_mm")),
    torch.distributed.DistBackendError("NCCL error in: x.cpp\nCuda failure 2 'out of memory'"),
    RuntimeError("UR_RESULT_ERROR_OUT_OF_RESOURCES"),
    OOM("Caught OutOfMemoryError in DataLoader worker process 0."),
    RuntimeError("could not create a primitive descriptor for the convolution"),
    RuntimeError("value cannot be converted to type c10::Half without overflow"),
    RuntimeError("mat1 and mat2 shapes cannot be multiplied"),
    ValueError("the label 'CUDA out of memory.' is unknown"),
    BatchDoesNotFitError("from an Accumulator inside this one"),
]


def failing_whole(error):
    def loss(model, x):
        if len(x) == 4:
            raise error
        return toy_loss(model, x)

    return Accumulator(Toy(), loss, grad_accum=NO_PROBE, reduction="mean")


@pytest.mark.parametrize("error", RETRIED, ids=lambda error: str(error)[:40])
def test_is_retried(error):
    report = failing_whole(error).backward(numbers(1, 4))
    assert (report.retries, report.loss) == (1, 2.5)


@pytest.mark.parametrize("error", RAISED, ids=lambda error: str(error)[:40])
def test_is_raised_at_once(error):
    with pytest.raises(type(error)) as caught:
        failing_whole(error).backward(numbers(1, 4))
    assert caught.value is error


def test_the_real_cpu_allocator_is_recognised():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert recognise(caught.value) is Shortage.CERTAIN


def test_an_oom_while_compiling_is_recognised():
    def backend(graph, inputs):
        raise oom()

    with pytest.raises(RuntimeError) as caught:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert not isinstance(caught.value, OOM)
    assert recognise(caught.value) is Shortage.CERTAIN


def test_an_earlier_oom_in_the_context_does_not_count():
    error = RuntimeError("something else")
    error.__context__ = oom()
    assert recognise(error) is None
