#pragma once

#include <cuda_runtime_api.h>

#include "card.h"

namespace emulator {

// The code of a launch that the emulator refuses. Its error string names the kernel.
constexpr cudaError_t kRefusedLaunch = cudaErrorNotPermitted;

// Returns `error`, and keeps it for cudaGetLastError.
cudaError_t fail(cudaError_t error);

}  // namespace emulator
