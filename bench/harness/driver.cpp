#include "driver.hpp"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace driver {

void* symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("cannot load libcuda.so.1");
  void* address = dlsym(library, name);
  if (!address) throw std::runtime_error(std::string("the driver has no ") + name);
  return address;
}

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  throw std::runtime_error(std::string(call) + " failed with error " + std::to_string(result));
}

void enter_context() {
  static const CUcontext context = [] {
    DRIVER_CALL(cuInit, 0);
    CUcontext primary;
    DRIVER_CALL(cuDevicePrimaryCtxRetain, &primary, 0);
    return primary;
  }();
  DRIVER_CALL(cuCtxSetCurrent, context);
}

CUstream new_stream() {
  CUstream stream;
  DRIVER_CALL(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return stream;
}

std::vector<CUstream> streams(std::size_t count) {
  std::vector<CUstream> all{nullptr};
  while (all.size() < count) all.push_back(new_stream());
  return all;
}

void synchronize() { check(DRIVER_ENTRY(cuCtxSynchronize)(), "cuCtxSynchronize"); }

bool is_busy(CUstream stream) {
  const CUresult result = DRIVER_ENTRY(cuStreamQuery)(stream);
  if (result == CUDA_ERROR_NOT_READY) return true;
  check(result, "cuStreamQuery");
  return false;
}

std::int64_t free_bytes() {
  std::size_t free, total;
  DRIVER_CALL(cuMemGetInfo, &free, &total);
  return static_cast<std::int64_t>(free);
}

}  // namespace driver
