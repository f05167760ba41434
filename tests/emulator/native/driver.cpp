// The CUDA driver: contexts, and the virtual memory calls behind expandable segments.
#include <cuda.h>
#include <dlfcn.h>

#include "memory.h"
#include "runtime.h"

using namespace emulator;

namespace {

struct PhysicalMemory {
  size_t bytes;
  int device;
};

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult launch_compiled_kernel() {
  bool launched = launch("a kernel compiled at run time, as by Triton");
  return launched ? CUDA_SUCCESS : static_cast<CUresult>(kRefusedLaunch);
}

void* pointer_to(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace

extern "C" {

// torch looks up more than it calls, so an unknown name fails only when it is called.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(not_supported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}
#endif

// The driver and the runtime number their errors alike.
CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 0;  // torch asks only about extras, such as fabric handles and multicast.
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = card_of_device(device).has_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&card_of_device(current_device()));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream, void**, void**) {
  return launch_compiled_kernel();
}

CUresult cuLaunchKernelEx(const CUlaunchConfig*, CUfunction, void**, void**) {
  return launch_compiled_kernel();
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  *start = reinterpret_cast<CUdeviceptr>(reserve(bytes));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  release(pointer_to(start));
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long) {
  int device = properties->location.id;
  if (!charge(device, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new PhysicalMemory{bytes, device});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  auto* memory = reinterpret_cast<PhysicalMemory*>(handle);
  refund(memory->device, memory->bytes);
  delete memory;
  return CUDA_SUCCESS;
}

// The values belong to the address and not to the handle, since torch never moves a handle.
CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t, CUmemGenericAllocationHandle,
                  unsigned long long) {
  back(pointer_to(start), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  discard(pointer_to(start), bytes);
  return CUDA_SUCCESS;
}

}  // extern "C"
