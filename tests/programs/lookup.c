/* Finds the driver at run time, as the CUDA runtime does. It is not linked with the driver. */
#include "common.h"

typedef CUresult (*resolver_v1)(const char *, void **, int, cuuint64_t);
typedef CUresult (*resolver_v2)(const char *, void **, int, cuuint64_t,
                                CUdriverProcAddressQueryResult *);

static void *driver, *resolver;

static void *exported(const char *name) {
  void *function = dlsym(driver, name);
  if (!function) FAIL("the driver has no %s", name);
  EXPECT(!dlerror());
  return function;
}

static void *resolve(const char *name, int version) {
  cuuint64_t flags = given("per_thread") ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
                                         : CU_GET_PROC_ADDRESS_DEFAULT;
  void *function = NULL;
  CUdriverProcAddressQueryResult status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  if (given("v1")) {
    CHECK(((resolver_v1)resolver)(name, &function, version, flags));
  } else {
    CHECK(((resolver_v2)resolver)(name, &function, version, flags, &status));
    EXPECT_THAT(status, ==, CU_GET_PROC_ADDRESS_SUCCESS);
  }
  EXPECT(function);
  return function;
}

static void open_driver(void) {
  EXPECT(!dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));
  driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  EXPECT(driver);
  CHECK(((__typeof__(&cuInit))exported("cuInit"))(0));
  CHECK(((__typeof__(&cuDevicePrimaryCtxRetain))exported("cuDevicePrimaryCtxRetain"))(&context, 0));
  CHECK(((__typeof__(&cuCtxSetCurrent))exported("cuCtxSetCurrent"))(context));
}

static void expect_the_pool_serves(void *allocate, void *release) {
  CUdeviceptr block;
  CHECK(((__typeof__(&cuMemAllocAsync))allocate)(&block, 3 * MiB, NULL));
  EXPECT_POOLED(==, 3 * MiB);
  CHECK(((__typeof__(&cuMemFreeAsync))release)(block, NULL));
  EXPECT_POOLED(==, 0);
}

static void through_dlsym(void) {
  open_driver();
  if (given("per_thread"))
    expect_the_pool_serves(exported("cuMemAllocAsync_ptsz"), exported("cuMemFreeAsync_ptsz"));
  else
    expect_the_pool_serves(exported("cuMemAllocAsync"), exported("cuMemFreeAsync"));
}

static void through_the_resolver(void) {
  open_driver();
  resolver = exported(given("v1") ? "cuGetProcAddress" : "cuGetProcAddress_v2");
  for (int depth = 0; depth < 2; depth++) {
    void *allocate = resolve("cuMemAllocAsync", 11020);
    EXPECT(allocate == exported(given("per_thread") ? "cuMemAllocAsync_ptsz" : "cuMemAllocAsync"));
    expect_the_pool_serves(allocate, resolve("cuMemFreeAsync", 11020));
    /* The runtime asks the resolver for itself, and uses the answer from then on. */
    resolver = resolve("cuGetProcAddress", given("v1") ? 11030 : 12000);
  }
}

MAIN(SCENARIO(through_dlsym), SCENARIO(through_the_resolver))
