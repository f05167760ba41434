// NCCL. Unlike the real one, a collective blocks its caller until every rank has made the call.

// Keeps nccl.h from including device headers that the wheels lack.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <nccl.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <type_traits>
#include <utility>

#include "communicator.h"

using namespace emulator;

struct ncclComm : Communicator {
  using Communicator::Communicator;
  int splits = 0;
  double premultiplier = 1;  // torch makes a PreMulSum for one collective, so one is enough.
};

namespace {

constexpr auto kPreMulSum = ncclNumOps;

// In a group, receives wait for its end, since the matching sends may come later in the group.
thread_local int open_groups = 0;
thread_local std::vector<std::function<bool()>> pending_receives;

ncclResult_t status(bool succeeded) { return succeeded ? ncclSuccess : ncclRemoteError; }

ncclResult_t finish_collective(bool succeeded) {
  count(kCollectives);
  count(kLaunches);
  return status(succeeded);
}

// Calls `use` with a value of the C++ type that `type` stands for.
template <class Use>
auto with_type(ncclDataType_t type, Use use) {
  switch (type) {
    case ncclInt8: return use(int8_t{});
    case ncclInt32: return use(int32_t{});
    case ncclUint32: return use(uint32_t{});
    case ncclInt64: return use(int64_t{});
    case ncclUint64: return use(uint64_t{});
    case ncclFloat16: return use(c10::Half{});
    case ncclBfloat16: return use(c10::BFloat16{});
    case ncclFloat32: return use(float{});
    case ncclFloat64: return use(double{});
    default: return use(uint8_t{});
  }
}

size_t bytes_of(size_t elements, ncclDataType_t type) {
  return elements * with_type(type, [](auto element) { return sizeof element; });
}

char* advance(const void* start, size_t offset) {
  return const_cast<char*>(static_cast<const char*>(start)) + offset;
}

template <class T>
void reduce_slots(ncclComm_t comm, T* target, size_t elements, ncclRedOp_t operation) {
  using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  for (size_t index = 0; index < elements; index++) {
    Wide result = reinterpret_cast<const T*>(comm->slot(0))[index];
    for (int rank = 1; rank < comm->size; rank++) {
      Wide next = reinterpret_cast<const T*>(comm->slot(rank))[index];
      switch (operation) {
        case ncclMax: result = std::max(result, next); break;
        case ncclMin: result = std::min(result, next); break;
        case ncclProd: result *= next; break;
        default: result += next;
      }
    }
    if (operation == ncclAvg) result /= comm->size;
    if (operation == kPreMulSum) result *= comm->premultiplier;
    target[index] = result;
  }
}

// A rank with a null target only contributes.
bool reduce(const void* source, void* target, size_t elements, ncclDataType_t type,
            ncclRedOp_t operation, ncclComm_t comm) {
  return comm->exchange(source, bytes_of(elements, type), [&](size_t offset, size_t length) {
    if (!target) return;
    with_type(type, [&](auto element) {
      auto* chunk = reinterpret_cast<decltype(element)*>(advance(target, offset));
      reduce_slots(comm, chunk, length / sizeof element, operation);
    });
  });
}

bool gather(const void* source, void* target, size_t bytes, ncclComm_t comm) {
  return comm->exchange(source, bytes, [&](size_t offset, size_t length) {
    for (int rank = 0; target && rank < comm->size; rank++) {
      std::memcpy(advance(target, rank * bytes + offset), comm->slot(rank), length);
    }
  });
}

ncclResult_t connect(ncclComm_t* comm, const std::string& path, int rank, int size) {
  *comm = new ncclComm(path, rank, size);
  return (*comm)->connect() ? ncclSuccess : ncclSystemError;
}

}  // namespace

extern "C" {

// The id is the path of the file where the ranks meet.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  std::string name = "emulated-nccl-" + std::to_string(getpid()) + "-" + std::to_string(now);
  std::string path = std::filesystem::temp_directory_path() / name;
  if (path.size() >= sizeof id->internal) path = "/tmp/" + name;
  *id = {};
  path.copy(id->internal, path.size());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return connect(comm, id.internal, rank, size);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return connect(comm, id.internal, rank, size);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part, ncclConfig_t*) {
  struct Choice {
    int color, key;
  } own{color, key}, choices[kMaxCards];
  if (!gather(&own, choices, sizeof own, comm)) return ncclRemoteError;
  std::string path = comm->path + "-" + std::to_string(comm->splits++) + "-";
  *part = nullptr;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  int rank = 0, size = 0;
  for (int other = 0; other < comm->size; other++) {
    if (choices[other].color != color) continue;
    size++;
    rank += std::pair(choices[other].key, other) < std::pair(key, comm->rank);
  }
  return connect(part, path + std::to_string(color), rank, size);
}

// The communicator stays allocated, since torch may abort one that another thread is waiting in.
ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

// Applied after the sum, which is the same as long as the ranks pass the same factor.
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* operation, void* factor, ncclDataType_t type,
                                      ncclScalarResidence_t, ncclComm_t comm) {
  comm->premultiplier = with_type(type, [&](auto element) {
    return static_cast<double>(*static_cast<decltype(element)*>(factor));
  });
  *operation = kPreMulSum;
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void* source, void* target, size_t elements, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t) {
  return finish_collective(reduce(source, target, elements, type, operation, comm));
}

ncclResult_t ncclReduce(const void* source, void* target, size_t elements, ncclDataType_t type,
                        ncclRedOp_t operation, int root, ncclComm_t comm, cudaStream_t) {
  if (comm->rank != root) target = nullptr;
  return finish_collective(reduce(source, target, elements, type, operation, comm));
}

ncclResult_t ncclReduceScatter(const void* source, void* target, size_t elements,
                               ncclDataType_t type, ncclRedOp_t operation, ncclComm_t comm,
                               cudaStream_t) {
  bool succeeded = true;
  for (int owner = 0; succeeded && owner < comm->size; owner++) {
    succeeded = reduce(advance(source, owner * bytes_of(elements, type)),
                       owner == comm->rank ? target : nullptr, elements, type, operation, comm);
  }
  return finish_collective(succeeded);
}

ncclResult_t ncclAllGather(const void* source, void* target, size_t elements, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t) {
  return finish_collective(gather(source, target, bytes_of(elements, type), comm));
}

ncclResult_t ncclGather(const void* source, void* target, size_t elements, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t) {
  if (comm->rank != root) target = nullptr;
  return finish_collective(gather(source, target, bytes_of(elements, type), comm));
}

ncclResult_t ncclBroadcast(const void* source, void* target, size_t elements, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t) {
  auto read = [&](size_t offset, size_t length) {
    std::memcpy(advance(target, offset), comm->slot(root), length);
  };
  if (comm->rank != root) source = nullptr;
  return finish_collective(comm->exchange(source, bytes_of(elements, type), read));
}

ncclResult_t ncclBcast(void* buffer, size_t elements, ncclDataType_t type, int root,
                       ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, elements, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* source, size_t elements, ncclDataType_t type, int receiver,
                      ncclComm_t comm, cudaStream_t) {
  return finish_collective(comm->send(source, bytes_of(elements, type), receiver));
}

ncclResult_t ncclRecv(void* target, size_t elements, ncclDataType_t type, int sender,
                      ncclComm_t comm, cudaStream_t) {
  auto receive = [=] { return comm->receive(target, bytes_of(elements, type), sender); };
  if (open_groups) pending_receives.push_back(receive);
  return finish_collective(open_groups || receive());
}

ncclResult_t ncclGroupStart() {
  open_groups++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--open_groups) return ncclSuccess;
  auto receives = std::exchange(pending_receives, {});
  return status(std::all_of(receives.begin(), receives.end(), [](auto& run) { return run(); }));
}

}  // extern "C"
