// The CUDA runtime's allocators: device memory, stream-ordered pools and pinned host memory.
#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>

#include "runtime.h"

using namespace emulator;

namespace {

constexpr int kPinnedHost = -1;
constexpr int kLazyPages = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Range {
  size_t bytes;
  int device;
};

struct Pool {
  size_t used, peak;
};

std::recursive_mutex mutex;
auto& ranges = *new std::map<const char*, Range>;  // Leaked: torch frees while the process exits.
Pool pools[kMaxCards];

void remember(void* start, Range range) {
  std::lock_guard lock(mutex);
  ranges[static_cast<char*>(start)] = range;
}

void forget(void* start) {
  std::lock_guard lock(mutex);
  ranges.erase(static_cast<char*>(start));
}

std::optional<Range> range_around(const void* pointer) {
  std::lock_guard lock(mutex);
  auto* address = static_cast<const char*>(pointer);
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return std::nullopt;
  auto& [start, range] = *std::prev(after);
  return address < start + range.bytes ? std::optional(range) : std::nullopt;
}

cudaError_t allocate(void** pointer, size_t bytes) {
  *pointer = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (!charge(current_device(), bytes)) return fail(cudaErrorMemoryAllocation);
  count(kMallocs);
  *pointer = reserve(bytes);
  back(*pointer, bytes);
  return cudaSuccess;
}

Pool& pool_of(cudaMemPool_t handle) { return *reinterpret_cast<Pool*>(handle); }

bool is_peak(cudaMemPoolAttr attribute) {
  return attribute == cudaMemPoolAttrUsedMemHigh || attribute == cudaMemPoolAttrReservedMemHigh;
}

}  // namespace

namespace emulator {

bool charge(int device, size_t bytes) {
  std::lock_guard lock(mutex);
  Card& card = card_of_device(device);
  card.has_context = true;
  if (bytes > card.free_bytes()) return false;
  card.used_here += bytes;
  return true;
}

void refund(int device, size_t bytes) { card_of_device(device).used_here -= bytes; }

void* reserve(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_NONE, kLazyPages, -1, 0);
  remember(start, {bytes, current_device()});
  return start;
}

void release(void* start) {
  size_t bytes = range_around(start)->bytes;
  forget(start);
  munmap(start, bytes);
}

void back(void* start, size_t bytes) {
  mprotect(start, bytes, PROT_READ | PROT_WRITE);
  // Huge pages save most page faults, but would let a few small values commit a whole card.
  madvise(start, bytes, memory_only() ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
}

void discard(void* start, size_t bytes) {
  mmap(start, bytes, PROT_NONE, kLazyPages | MAP_FIXED, -1, 0);
}

bool is_pageable(const void* pointer) { return !range_around(pointer); }

}  // namespace emulator

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  count(kMemoryQueries);
  Card& card = card_of_device(current_device());
  card.has_context = true;
  *free = card.free_bytes();
  *total = settings().bytes_per_card;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, (bytes + kGranularity - 1) / kGranularity * kGranularity);
}

cudaError_t cudaFree(void* pointer) {
  card_of_device(current_device()).has_context = true;  // cudaFree(0) is the idiom for this.
  if (auto range = range_around(pointer)) {
    count(kFrees);
    refund(range->device, range->bytes);
    release(pointer);
  }
  return cudaSuccess;
}

// A pool returns memory at once, so what it reserves is what it uses.
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* handle, int device) {
  *handle = reinterpret_cast<cudaMemPool_t>(&pools[device]);
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t) {
  std::lock_guard lock(mutex);
  if (cudaError_t error = allocate(pointer, bytes)) return error;
  Pool& pool = pools[current_device()];
  pool.used += bytes;
  pool.peak = std::max(pool.peak, pool.used);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) {
  std::lock_guard lock(mutex);
  if (auto range = range_around(pointer)) pools[range->device].used -= range->bytes;
  return cudaFree(pointer);
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t handle, cudaMemPoolAttr attribute, void* value) {
  *static_cast<size_t*>(value) = is_peak(attribute) ? pool_of(handle).peak : pool_of(handle).used;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t handle, cudaMemPoolAttr attribute, void*) {
  if (is_peak(attribute)) pool_of(handle).peak = pool_of(handle).used;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* value) {
  *static_cast<size_t*>(value) = 0;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  card_of_device(current_device()).has_context = true;
  remember(pointer, {bytes, kPinnedHost});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  forget(pointer);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  bytes = std::max<size_t>(bytes, 1);
  *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kLazyPages, -1, 0);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  return cudaHostRegister(*pointer, bytes, flags);
}

cudaError_t cudaFreeHost(void* pointer) {
  if (pointer) release(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (auto range = range_around(pointer)) {
    attributes->type = range->device == kPinnedHost ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(range->device, 0);
    attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
}

}  // extern "C"
