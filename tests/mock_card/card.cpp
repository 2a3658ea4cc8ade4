// A mock H100, to be preloaded in place of the CUDA runtime and driver. Its kernels do nothing.
//
// torch and nvFuser run unchanged on it, so nvFuser's real kernels are generated and "launched" with no GPU.
// Every function of theirs that is not here gets a stub that reports success: see __init__.py.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstring>
#include <utility>

namespace {

constexpr size_t kMemory = 80ull << 30;
constexpr int kProcessors = 132, kThreadsPerProcessor = 2048, kSharedBytes = 232448;
void* const kHandle = reinterpret_cast<void*>(64);
long handles = 1024, launches = 0;
cudaStream_t captured = nullptr;
bool is_capture_spoilt = false, has_faulted = false;

void* new_handle() { return reinterpret_cast<void*>(__sync_add_and_fetch(&handles, 64)); }

int attribute(int which) {
  switch (which) {
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return kThreadsPerProcessor;
    case cudaDevAttrMultiProcessorCount: return kProcessors;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

template <typename Value, typename Given>
cudaError_t answer(Value* place, Given value) {
  *place = (Value)value;
  return cudaSuccess;
}

}  // namespace

extern "C" {

long mock_launches() { return launches; }
void mock_fault() { has_faulted = true; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  memset(card, 0, sizeof *card);
  strcpy(card->name, "Mock H100");
  card->major = 9;
  card->multiProcessorCount = kProcessors;
  card->maxThreadsPerMultiProcessor = kThreadsPerProcessor;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
  card->maxThreadsDim[2] = 64;
  card->maxGridSize[0] = 2147483647;
  card->maxGridSize[1] = card->maxGridSize[2] = 65535;
  card->maxBlocksPerMultiProcessor = card->warpSize = 32;
  card->regsPerMultiprocessor = card->regsPerBlock = 65536;
  card->sharedMemPerBlock = 49152;
  card->sharedMemPerBlockOptin = kSharedBytes;
  card->reservedSharedMemPerBlock = 1024;
  card->sharedMemPerMultiprocessor = kSharedBytes + 1024;
  card->l2CacheSize = 50 << 20;
  card->memoryBusWidth = 5120;
  card->totalGlobalMem = kMemory;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return answer(value, attribute(which)); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return answer(free, *total = kMemory); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, answer(most, -5); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return answer(stream, new_handle()); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return answer(event, new_handle()); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return answer(milliseconds, 0.001); }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) { return answer(&kernel->ptxVersion, 90); }
const char* cudaGetErrorName(cudaError_t) { return "error"; }
const char* cudaGetErrorString(cudaError_t) { return "refused by the mock card"; }

// A capture goes through the motions, and its graph is empty. A wait for the card spoils it.
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) { return answer(&captured, stream); }
cudaError_t cudaDeviceSynchronize() {
  is_capture_spoilt = captured;
  return has_faulted ? cudaErrorMisalignedAddress : cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  captured = nullptr;
  return std::exchange(is_capture_spoilt, false) ? cudaErrorStreamCaptureInvalidated : answer(graph, kHandle);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return answer(count, 1); }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, stream && stream == captured);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t*, const cudaGraphNode_t**, size_t*) {
  if (id) *id = 1;
  return cudaStreamIsCapturing(stream, status);
}

// Pages that nothing writes take no memory.
cudaError_t cudaMalloc(void** address, size_t bytes) {
  return answer(address, mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0));
}
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) { return cudaMalloc(address, bytes); }
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  if (kind == cudaMemcpyDeviceToHost) memset(to, 0, bytes);
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 2);
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  if (found) *found = cudaDriverEntryPointSuccess;
  return answer(function, dlsym(RTLD_DEFAULT, name));
}

#define DRIVER(result) static_cast<CUresult>(result)
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  return DRIVER(answer(function, dlsym(RTLD_DEFAULT, name)));
}
CUresult cuCtxGetCurrent(CUcontext* context) { return DRIVER(answer(context, kHandle)); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* is_active) { return DRIVER(answer(is_active, 1)); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return DRIVER(answer(value, attribute(which)));
}
CUresult cuGetErrorName(CUresult, const char** name) { return DRIVER(answer(name, "error")); }
CUresult cuGetErrorString(CUresult, const char** text) { return DRIVER(answer(text, "error")); }
CUresult cuModuleLoadDataEx(CUmodule* module, const void*, unsigned, CUjit_option*, void**) {
  return DRIVER(answer(module, kHandle));
}
CUresult cuModuleLoadData(CUmodule* module, const void*) { return DRIVER(answer(module, kHandle)); }
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char*) { return DRIVER(answer(kernel, new_handle())); }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { return DRIVER(answer(value, 0)); }
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int threads, size_t) {
  return DRIVER(answer(blocks, kThreadsPerProcessor / threads));
}
CUresult cuOccupancyAvailableDynamicSMemPerBlock(size_t* bytes, CUfunction, int blocks, int) {
  return DRIVER(answer(bytes, (kSharedBytes + 1024) / blocks - 1024));
}
CUresult cuOccupancyMaxPotentialClusterSize(int* size, CUfunction, const CUlaunchConfig*) {
  return DRIVER(answer(size, 16));
}
CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction, const CUlaunchConfig* launch) {
  return DRIVER(answer(clusters, kProcessors / launch->gridDimX));
}
CUresult cuLaunchKernelEx(const CUlaunchConfig*, CUfunction, void**, void**) {
  __sync_add_and_fetch(&launches, 1);
  return CUDA_SUCCESS;
}

// NVRTC's work would be thrown away, and takes most of the time.
#ifndef COMPILES
int nvrtcCompileProgram(void*, int, const char**) { return 0; }
int nvrtcGetLoweredName(void*, const char*, const char** name) { return answer(name, "kernel"); }
int nvrtcGetCUBINSize(void*, size_t* bytes) { return answer(bytes, 1); }
int nvrtcGetCUBIN(void*, char*) { return 0; }
int nvrtcGetPTXSize(void*, size_t* bytes) { return answer(bytes, 1); }
int nvrtcGetPTX(void*, char*) { return 0; }
#endif

}  // extern "C"
