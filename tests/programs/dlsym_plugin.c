/* What RTLD_DEFAULT and RTLD_NEXT find depends on who calls, which a careless wrapper changes. */
#include "common.h"

int shadowed(void) { return 1; }

static int call(void *function) {
  EXPECT(function && !dlerror());
  return ((int (*)(void))function)();
}

void look_up(void) {
  EXPECT_THAT(call(dlsym(RTLD_DEFAULT, "shadowed")), ==, 1);
  EXPECT_THAT(call(dlsym(RTLD_NEXT, "shadowed")), ==, 2);
  EXPECT_THAT(call(dlsym(RTLD_NEXT, "cuMemFree_v2")), ==, 12345);

  EXPECT(!dlsym(RTLD_DEFAULT, "no_such_symbol"));
  const char *error = dlerror();
  EXPECT(error && strstr(error, "no_such_symbol"));
  EXPECT(!dlerror());
}
