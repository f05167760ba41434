// Streams, events and graph capture. All work is done by the time a call returns, so nothing waits.
#include "runtime.h"

using namespace emulator;

namespace {

// Enough of a capture for torch's private pools and cudagraph trees. No work is recorded.
std::atomic<cudaStream_t> captured_stream;
std::atomic<unsigned long long> capture_id;
std::atomic<cudaGraph_t> captured_graph;

template <class Handle>
cudaError_t create(Handle* handle) {
  *handle = new_handle<Handle>();
  return cudaSuccess;
}

cudaError_t synchronize() {
  count(kSyncs);
  card_of_device(current_device()).has_context = true;
  return cudaSuccess;
}

}  // namespace

bool emulator::is_capturing() { return captured_stream != nullptr; }

extern "C" {

cudaError_t cudaDeviceSynchronize() { return synchronize(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return synchronize(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return synchronize(); }

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return create(stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;  // Meaningless, but safe to divide by.
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void* data) {
  function(data);
  return cudaSuccess;
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* data,
                                  unsigned) {
  callback(stream, cudaSuccess, data);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  captured_stream = stream;
  captured_graph = new_handle<cudaGraph_t>();
  capture_id++;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  captured_stream = nullptr;
  *graph = captured_graph;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  bool active = stream && stream == captured_stream;
  *status = active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  if (id) *id = capture_id;
  if (graph) *graph = captured_graph;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* nodes) {
  *nodes = 1;  // torch warns of an empty graph.
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* graph, cudaGraph_t, unsigned long long) {
  return create(graph);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  return launch("the replay of a CUDA graph") ? cudaSuccess : fail(kRefusedLaunch);
}

}  // extern "C"
