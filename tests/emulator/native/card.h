// The state that the emulated runtime, driver, NVML and NCCL share with the operator wrappers.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace emulator {

constexpr size_t MiB = 1 << 20;
constexpr int kMaxCards = 8;

// In memory-only mode, larger tensors have no values and their pages are never touched.
constexpr int64_t kMaxElementsWithValues = 1 << 16;

struct Settings {
  size_t bytes_per_card;
  int cards;
  bool integrated;
};
const Settings& settings();

// NVML numbers every card. CUDA numbers "devices", the cards that CUDA_VISIBLE_DEVICES lists.
struct Card {
  std::atomic<int64_t> used_here, used_by_others;
  std::atomic<bool> has_context;
  size_t free_bytes() const;
};
Card& card(int index);
std::string uuid_of_card(int index);
const std::vector<int>& visible_cards();
inline Card& card_of_device(int device) { return card(visible_cards().at(device)); }
int& current_device();

bool memory_only();
inline bool has_values(size_t bytes) {
  return !memory_only() || bytes <= kMaxElementsWithValues * sizeof(int64_t);
}

// A dry run is an operator's real CUDA host code, run for its checks, allocations and syncs alone.
// It must not write to device memory, which the CPU is about to read.
bool& in_dry_run();

// Counts a launch, or returns false because nothing is going to compute its results.
bool launch(const char* kernel);

// What `launch` has refused on this thread.
struct Refusals {
  long total;
  std::string last_kernel;
};
Refusals& refusals();
std::string cannot_compute(const std::string& what, const std::string& reason);

bool is_capturing();

// In the order of COUNTERS in controls.py.
enum Counter {
  kLaunches,
  kCopies,
  kSyncs,
  kOperators,
  kCollectives,
  kHostToDevice,
  kDeviceToHost,
  kPageableCopies,
  kMallocs,
  kFrees,
  kMemoryQueries,
  kNvmlInits,
  kNumberOfCounters
};
void count(Counter counter);

// Streams, events and the like hold no state, but torch uses them as keys.
template <class Handle>
Handle new_handle() {
  static std::atomic<uintptr_t> last{0x1000};
  return reinterpret_cast<Handle>(last += 0x100);
}

}  // namespace emulator
