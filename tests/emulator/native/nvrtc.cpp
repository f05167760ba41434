// torch compiles some kernels on first use, such as `prod`. That takes seconds and they never run,
// so this NVRTC compiles everything to nothing.
#include <cuda_runtime_api.h>

namespace {

constexpr int kNotSupported = 11;  // NVRTC_ERROR_INTERNAL_ERROR

int one_byte(size_t* bytes) {
  *bytes = 1;
  return 0;
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = CUDART_VERSION / 1000;
  *minor = CUDART_VERSION % 1000 / 10;
  return 0;
}

int nvrtcCreateProgram() { return 0; }
int nvrtcCompileProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcGetCUBIN() { return 0; }
int nvrtcGetPTX() { return 0; }
int nvrtcGetCUBINSize(void* /*program*/, size_t* bytes) { return one_byte(bytes); }
int nvrtcGetPTXSize(void* /*program*/, size_t* bytes) { return one_byte(bytes); }

// torch links these too, for other compilers than that of its own kernels.
int nvrtcAddNameExpression() { return kNotSupported; }
int nvrtcGetLoweredName() { return kNotSupported; }
int nvrtcGetProgramLog() { return kNotSupported; }
int nvrtcGetProgramLogSize() { return kNotSupported; }
const char* nvrtcGetErrorString() { return "The emulated GPU cannot compile kernels."; }

}  // extern "C"
