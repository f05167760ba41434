// memcpy and memset, which complete at once.
#include <cstring>

#include "memory.h"
#include "runtime.h"

using namespace emulator;

namespace {

void count_copy(const void* source, cudaMemcpyKind kind) {
  count(kCopies);
  if (kind == cudaMemcpyDeviceToHost) count(kDeviceToHost);
  if (kind == cudaMemcpyHostToDevice) count(kHostToDevice);
  if (kind == cudaMemcpyHostToDevice && is_pageable(source)) count(kPageableCopies);
}

// A dry run may still read its inputs, as `.item()` does.
bool moves_values(size_t bytes, cudaMemcpyKind kind) {
  return has_values(bytes) && (!in_dry_run() || kind == cudaMemcpyDeviceToHost);
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source,
                              size_t source_pitch, size_t width, size_t rows, cudaMemcpyKind kind,
                              cudaStream_t) {
  count_copy(source, kind);
  if (!moves_values(width * rows, kind)) return cudaSuccess;
  for (size_t row = 0; row < rows; row++) {
    std::memmove(static_cast<char*>(target) + row * target_pitch,
                 static_cast<const char*>(source) + row * source_pitch, width);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(target, bytes, source, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  count(kSyncs);
  return cudaMemcpyAsync(target, source, bytes, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t) {
  count(kCopies);
  if (moves_values(bytes, cudaMemcpyDeviceToDevice)) std::memset(target, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* target, int value, size_t bytes) {
  return cudaMemsetAsync(target, value, bytes, nullptr);
}

}  // extern "C"
