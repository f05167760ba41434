// The cards, their counters, and the controls that Python reaches through ctypes.
#include "card.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

namespace emulator {
namespace {

constexpr int64_t kContextBytes = 300 * MiB;  // About what a real context takes.

long from_environment(const char* name, long otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atol(text) : otherwise;
}

// Read on loading, since the process may go on to set up another card for its children.
const Settings kSettings{
    from_environment("EMULATED_GPU_MIB", 4096) * MiB,
    static_cast<int>(from_environment("EMULATED_GPU_CARDS", 1)),
    from_environment("EMULATED_GPU_INTEGRATED", 0) != 0,
};
std::atomic<bool> values_are_off{from_environment("EMULATED_GPU_MEMORY_ONLY", 0) != 0};
std::atomic<long> counters[kNumberOfCounters];
Card cards[kMaxCards];

int card_named(const std::string& name) {
  for (int index = 0; index < kSettings.cards; index++) {
    if (name == std::to_string(index) || name == uuid_of_card(index)) return index;
  }
  return -1;
}

std::vector<int> read_visible_cards() {
  std::vector<int> visible;
  if (const char* text = std::getenv("CUDA_VISIBLE_DEVICES")) {
    // As in CUDA, the list ends at the first name that is not a card's.
    std::istringstream names(text);
    for (std::string name; std::getline(names, name, ',') && card_named(name) >= 0;) {
      visible.push_back(card_named(name));
    }
  } else {
    for (int index = 0; index < kSettings.cards; index++) visible.push_back(index);
  }
  return visible;
}

}  // namespace

const Settings& settings() { return kSettings; }
Card& card(int index) { return cards[index]; }
bool memory_only() { return values_are_off; }
void count(Counter counter) { counters[counter]++; }

size_t Card::free_bytes() const {
  int64_t total = kSettings.bytes_per_card;
  return std::max<int64_t>(0, total - kContextBytes - used_here - used_by_others);
}

std::string uuid_of_card(int index) {
  return "GPU-eeeeeeee-eeee-eeee-eeee-eeeeeeeeee0" + std::to_string(index);
}

const std::vector<int>& visible_cards() {
  // Never destroyed: torch frees memory while the process exits.
  static const auto* visible = new std::vector<int>(read_visible_cards());
  return *visible;
}

int& current_device() {
  static thread_local int device = 0;
  return device;
}

bool& in_dry_run() {
  static thread_local bool dry = false;
  return dry;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

long emulator_count(int counter) { return counters[counter]; }
bool emulator_set_memory_only(bool on) { return values_are_off.exchange(on); }

bool emulator_add_other_memory(int device, int64_t bytes) {
  if (device < 0 || device >= static_cast<int>(visible_cards().size())) return false;
  card_of_device(device).used_by_others += bytes;
  return true;
}

}  // extern "C"
