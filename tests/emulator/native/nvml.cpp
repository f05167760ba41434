// NVML, as far as torch and pynvml's memory queries use it. The wheels have no header for it.
#include <cstdio>

#include "card.h"

using namespace emulator;

namespace {

enum Status { kSuccess, kUninitialized, kInvalidArgument, kNotSupported, kNotFound = 6 };

struct Memory {
  unsigned long long total, free, used;
};

std::atomic<int> open_sessions;

}  // namespace

extern "C" {

Status nvmlInitWithFlags(unsigned) {
  count(kNvmlInits);
  open_sessions++;
  return kSuccess;
}

Status nvmlInit() { return nvmlInitWithFlags(0); }
Status nvmlInit_v2() { return nvmlInitWithFlags(0); }

Status nvmlShutdown() {
  if (!open_sessions) return kUninitialized;
  open_sessions--;
  return kSuccess;
}

const char* nvmlErrorString(Status) { return "Error in the emulated NVML"; }

Status nvmlDeviceGetCount_v2(unsigned* cards) {
  *cards = settings().cards;
  return kSuccess;
}

Status nvmlDeviceGetHandleByIndex_v2(unsigned index, Card** handle) {
  if (!open_sessions) return kUninitialized;
  if (index >= static_cast<unsigned>(settings().cards)) return kInvalidArgument;
  *handle = &card(index);
  return kSuccess;
}

Status nvmlDeviceGetHandleByUUID(const char* uuid, Card** handle) {
  for (int index = 0; index < settings().cards; index++) {
    if (uuid == uuid_of_card(index)) return nvmlDeviceGetHandleByIndex_v2(index, handle);
  }
  return kNotFound;
}

Status nvmlDeviceGetHandleByPciBusId_v2(const char* address, Card** handle) {
  unsigned bus;
  if (std::sscanf(address, "%*x:%x", &bus) != 1) return kInvalidArgument;
  return nvmlDeviceGetHandleByIndex_v2(bus - 1, handle);
}

Status nvmlDeviceGetUUID(Card* handle, char* uuid, unsigned length) {
  std::snprintf(uuid, length, "%s", uuid_of_card(handle - &card(0)).c_str());
  return kSuccess;
}

Status nvmlDeviceGetMemoryInfo(Card* handle, Memory* memory) {
  if (settings().integrated) return kNotSupported;
  size_t total = settings().bytes_per_card, free = handle->free_bytes();
  *memory = {total, free, total - free};
  return kSuccess;
}

Status nvmlDeviceGetComputeRunningProcesses(Card*, unsigned* processes, void*) {
  *processes = 0;
  return kSuccess;
}

// torch asserts that these exist while it words an OOM.
Status nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
Status nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }

Status nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = 13000;
  return kSuccess;
}

}  // extern "C"
