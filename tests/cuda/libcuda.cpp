#include <string.h>

// A stand-in for libcuda.so.1. The bindings ask for every other function through this one, and
// driver.py answers.
extern "C" {
void* (*stand_in_lookup)(const char* name);

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* status) {
  if (!strcmp(name, "cuGetProcAddress")) *function = (void*)cuGetProcAddress_v2;
  else *function = stand_in_lookup ? stand_in_lookup(name) : nullptr;
  if (status) *status = !*function;
  return 0;
}
}
