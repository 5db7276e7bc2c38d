/* Loads dlsym_plugin.c privately, and lets it look symbols up. There is no CUDA here. */
#include "common.h"

static void look_up_from_a_private_library(void) {
  EXPECT(!dlerror());
  void *plugin = dlopen(arguments[0], RTLD_NOW | RTLD_LOCAL);
  EXPECT(plugin);
  EXPECT(!dlsym(RTLD_DEFAULT, "look_up"));
  EXPECT(dlerror());

  /* The name of a hooked call is nothing special in a library that is not the driver. */
  EXPECT(!dlsym(plugin, "cuMemAllocAsync"));
  const char *error = dlerror();
  EXPECT(error && strstr(error, "cuMemAllocAsync"));
  int (*namesake)(void) = (int (*)(void))dlsym(plugin, "cuMemFree_v2");
  EXPECT(namesake && !dlerror());
  EXPECT_THAT(namesake(), ==, 12345);

  ((void (*)(void))dlsym(plugin, "look_up"))();
}

MAIN(SCENARIO(look_up_from_a_private_library))
