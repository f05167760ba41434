// How the emulated NCCL's ranks reach each other: a file that they all map, and files as messages.
#pragma once

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "card.h"

namespace emulator {

class Communicator {
 public:
  const std::string path;
  const int rank, size;

  Communicator(std::string path, int rank, int size) : path(path), rank(rank), size(size) {}
  ~Communicator() { munmap(shared_, sizeof(Shared)); }

  bool connect() {
    int file = open(path.c_str(), O_RDWR | O_CREAT, 0600);
    if (file < 0 || size > kMaxCards || ftruncate(file, sizeof(Shared)) != 0) return false;
    void* mapped = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (mapped == MAP_FAILED) return false;
    shared_ = static_cast<Shared*>(mapped);
    shared_->processes[rank] = getpid();
    bool connected = barrier();
    unlink(path.c_str());
    return connected;
  }

  // Every rank offers `bytes` at `source`, or nothing if that is null. For each chunk in turn,
  // `read(offset, length)` then finds all the offers in `slot`.
  template <class Read>
  bool exchange(const void* source, size_t bytes, Read read) {
    for (size_t offset = 0; offset < bytes; offset += kSlotBytes) {
      size_t length = std::min(kSlotBytes, bytes - offset);
      if (source && has_values(bytes)) {
        std::memcpy(shared_->slots[rank], static_cast<const char*>(source) + offset, length);
      }
      if (!barrier()) return false;
      if (has_values(bytes)) read(offset, length);
      if (!barrier()) return false;
    }
    return true;
  }

  const char* slot(int owner) const { return shared_->slots[owner]; }

  bool send(const void* source, size_t bytes, int receiver) {
    std::string message = message_path(rank, receiver, sent_[receiver]++);
    std::string draft = message + ".draft";
    std::ofstream(draft).write(static_cast<const char*>(source), has_values(bytes) ? bytes : 0);
    return rename(draft.c_str(), message.c_str()) == 0;
  }

  bool receive(void* target, size_t bytes, int sender) {
    std::string message = message_path(sender, rank, received_[sender]++);
    if (!wait_until([&] { return access(message.c_str(), F_OK) == 0; })) return false;
    std::ifstream(message).read(static_cast<char*>(target), bytes);
    return unlink(message.c_str()) == 0;
  }

 private:
  static constexpr size_t kSlotBytes = 4 * MiB;

  struct Shared {
    std::atomic<long> arrivals;
    std::atomic<pid_t> processes[kMaxCards];
    alignas(64) char slots[kMaxCards][kSlotBytes];
  };

  bool barrier() {
    shared_->arrivals++;
    expected_arrivals_ += size;
    return wait_until([&] { return shared_->arrivals >= expected_arrivals_; });
  }

  // Gives up once a rank has exited, so that a failed test leaves no process polling for ever.
  template <class Condition>
  bool wait_until(Condition ready) const {
    for (long polls = 1; !ready(); polls++) {
      if (polls % 1000 == 0 && a_rank_has_exited()) return ready();
      usleep(polls < 100 ? 20 : 500);
    }
    return true;
  }

  bool a_rank_has_exited() const {
    return std::any_of(shared_->processes, shared_->processes + size,
                       [](pid_t process) { return process && kill(process, 0) != 0; });
  }

  std::string message_path(int sender, int receiver, long number) const {
    using std::to_string;
    return path + "." + to_string(sender) + "-" + to_string(receiver) + "." + to_string(number);
  }

  Shared* shared_ = nullptr;
  long expected_arrivals_ = 0, sent_[kMaxCards] = {}, received_[kMaxCards] = {};
};

}  // namespace emulator
