// The driver API, loaded at run time so that linking needs neither a driver nor its stub.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <vector>

namespace driver {

void* symbol(const char* name);
void check(CUresult result, const char* call);

// Makes card 0's primary context, which the CUDA runtime shares, current on this thread.
void enter_context();
CUstream new_stream();
// The default stream, then non-blocking ones.
std::vector<CUstream> streams(std::size_t count);
void synchronize();
bool is_busy(CUstream stream);
std::int64_t free_bytes();

}  // namespace driver

// Two levels, so that cuda.h's renaming (cuMemGetInfo to cuMemGetInfo_v2) reaches the string.
#define DRIVER_SPELLING(name) #name
#define DRIVER_ENTRY(name) reinterpret_cast<decltype(&name)>(driver::symbol(DRIVER_SPELLING(name)))
#define DRIVER_CALL(name, ...) driver::check(DRIVER_ENTRY(name)(__VA_ARGS__), #name)
