/* The library that follows dlsym_plugin.c in its search order. */
int shadowed(void) { return 2; }

int cuMemFree_v2(void) { return 12345; }
