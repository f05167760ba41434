// The CUDA runtime's devices and errors. The card has an A100's limits.
#include "runtime.h"

#include <cstdio>
#include <cstring>
#include <utility>

using namespace emulator;

namespace {

thread_local cudaError_t last_error = cudaSuccess;

bool exists(int device) { return device >= 0 && device < static_cast<int>(visible_cards().size()); }

// torch's launch arithmetic divides by most of these.
cudaDeviceProp properties_of(int device) {
  int index = visible_cards()[device];
  cudaDeviceProp card{};
  std::strcpy(card.name, "Emulated GPU");
  std::memset(card.uuid.bytes, 0xee, sizeof card.uuid.bytes);  // As in uuid_of_card.
  card.uuid.bytes[15] = index;
  card.pciBusID = index + 1;
  card.totalGlobalMem = settings().bytes_per_card;
  card.integrated = settings().integrated;
  card.unifiedAddressing = 1;
  card.major = 8;
  card.minor = 0;
  card.multiProcessorCount = 108;
  card.warpSize = 32;
  card.maxThreadsPerBlock = card.maxThreadsDim[0] = card.maxThreadsDim[1] = 1024;
  card.maxThreadsDim[2] = 64;
  card.maxThreadsPerMultiProcessor = 2048;
  card.maxBlocksPerMultiProcessor = 32;
  card.maxGridSize[0] = INT32_MAX;
  card.maxGridSize[1] = card.maxGridSize[2] = 65535;
  card.sharedMemPerBlock = 48 * 1024;
  card.sharedMemPerBlockOptin = 163 * 1024;
  card.sharedMemPerMultiprocessor = 164 * 1024;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.l2CacheSize = 40 * MiB;
  return card;
}

int attribute_of(const cudaDeviceProp& card, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return card.major;
    case cudaDevAttrComputeCapabilityMinor: return card.minor;
    case cudaDevAttrIntegrated: return card.integrated;
    case cudaDevAttrMaxGridDimX: return card.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return card.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return card.maxGridSize[2];
    case cudaDevAttrMaxSharedMemoryPerBlock: return card.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card.sharedMemPerBlockOptin;
    case cudaDevAttrMaxThreadsPerBlock: return card.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card.maxThreadsPerMultiProcessor;
    case cudaDevAttrMultiProcessorCount: return card.multiProcessorCount;
    case cudaDevAttrWarpSize: return card.warpSize;
    default: return 1;  // Mostly "supported", and safe to divide by.
  }
}

}  // namespace

cudaError_t emulator::fail(cudaError_t error) { return last_error = error; }

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  static thread_local std::string refusal;
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case kRefusedLaunch:
      refusal = cannot_compute(refusals().last_kernel, "it runs outside any wrapped operator");
      return refusal.c_str();
    default: return "not supported by the emulated GPU";
  }
}

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "cudaSuccess";
    case cudaErrorMemoryAllocation: return "cudaErrorMemoryAllocation";
    case cudaErrorInvalidDevice: return "cudaErrorInvalidDevice";
    case cudaErrorNoDevice: return "cudaErrorNoDevice";
    case kRefusedLaunch: return "cudaErrorNotPermitted";
    default: return "cudaErrorNotSupported";
  }
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* devices) {
  *devices = visible_cards().size();
  return *devices ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return exists(*device) ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  current_device() = device;
  card_of_device(device).has_context = true;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  *properties = properties_of(device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  *value = attribute_of(properties_of(device), attribute);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  std::snprintf(text, length, "0000:%02x:00.0", properties_of(device).pciBusID);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

}  // extern "C"
