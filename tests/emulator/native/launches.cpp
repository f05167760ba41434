// Kernels never run. A launch is counted, and refused unless the CPU will supply its results.
#include <cxxabi.h>

#include <cstdlib>
#include <mutex>

#include "runtime.h"

using namespace emulator;

namespace {

struct Kernel {
  const void* function;
  const char* mangled_name;
};

// A list, not a map: torch registers tens of thousands on loading, and only a refusal looks one up.
auto& kernels = *new std::vector<Kernel>;
std::mutex kernels_mutex;

bool may_launch() { return in_dry_run() || memory_only(); }

std::string name_of(const void* function) {
  std::lock_guard lock(kernels_mutex);
  for (const Kernel& kernel : kernels) {
    if (kernel.function != function) continue;
    char* demangled = abi::__cxa_demangle(kernel.mangled_name, nullptr, nullptr, nullptr);
    std::string name = demangled ? demangled : kernel.mangled_name;
    std::free(demangled);
    return "the kernel " + name.substr(0, 160);
  }
  return "an unnamed kernel";
}

cudaError_t launch_function(const void* function) {
  return launch(may_launch() ? "" : name_of(function).c_str()) ? cudaSuccess : fail(kRefusedLaunch);
}

}  // namespace

namespace emulator {

bool launch(const char* kernel) {
  if (!may_launch()) {
    refusals() = {refusals().total + 1, kernel};
    return false;
  }
  count(kLaunches);
  return true;
}

Refusals& refusals() {
  static thread_local Refusals refusals{};
  return refusals;
}

std::string cannot_compute(const std::string& what, const std::string& reason) {
  return "The emulated GPU cannot compute " + what + ": " + reason +
         ". Mark the test `real_card`, or see docs/contributing.md.";
}

}  // namespace emulator

extern "C" {

// For the generated cuBLAS entry points and the stand-ins for cuDNN.
bool emulator_launch(const char* kernel) { return launch(kernel); }

void** __cudaRegisterFatBinary(void*) {
  static void* module;
  return &module;
}

void __cudaRegisterFunction(void**, const char* function, char*, const char* mangled_name) {
  std::lock_guard lock(kernels_mutex);
  kernels.push_back({function, mangled_name});
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel) { return launch_function(kernel); }

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void**, size_t, cudaStream_t) {
  return launch_function(function);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void* function, void**) {
  return launch_function(function);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 80;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 4;
  return cudaSuccess;
}

// torch keeps a workspace for each handle, so they must differ.
int cublasCreate_v2(void** handle) {
  *handle = new_handle<void*>();
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, void* /*operation*/, void* /*a*/, void* /*b*/,
                                   void* /*c*/, void* /*d*/, void* /*preference*/, int /*wanted*/,
                                   void* /*algorithms*/, int* found) {
  *found = 1;
  return 0;
}

}  // extern "C"
