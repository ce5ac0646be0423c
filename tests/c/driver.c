/* Runs `model` on the floats in the file "inputs", and writes those of "outputs".
 *
 * "case.h" gives the lengths of the calls, and the ports. Every buffer has its exact size and the
 * least alignment, so that a sanitizer sees any access beyond it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "case.h"
#include "model.h"

#define COUNT(array) (sizeof array / sizeof *array)

typedef struct {
  char before;
  model_state state;
} holder;

int main(void) {
  FILE *in = fopen("inputs", "rb"), *out = fopen("outputs", "wb");
  char *block = (char *)malloc(sizeof(holder));
  holder *own = (holder *)(void *)block;
  memset(own, 0xff, sizeof *own);
  model_reset(&own->state);
  for (size_t call = 0; call < COUNT(calls); call++) {
    float *memory[COUNT(ports)], *p[COUNT(ports)];
    size_t sizes[COUNT(ports)];
    for (size_t i = 0; i < COUNT(ports); i++) {
      sizes[i] = ports[i].width * (ports[i].is_static ? 1 : calls[call]);
    }
    for (size_t i = 0; i < COUNT(ports); i++) {
      size_t room = IN_PLACE && i == 0 && sizes[INPUTS] > sizes[0] ? sizes[INPUTS] : sizes[i];
      memory[i] = (float *)malloc((1 + room) * sizeof(float));
      p[i] = IN_PLACE && i == INPUTS ? p[0] : memory[i] + 1;
      if (i < INPUTS && fread(p[i], sizeof(float), sizes[i], in) != sizes[i]) return 1;
    }
    model_run(&own->state, ARGUMENTS, calls[call]);
    for (size_t i = INPUTS; i < COUNT(ports); i++) fwrite(p[i], sizeof(float), sizes[i], out);
    for (size_t i = 0; i < COUNT(ports); i++) free(memory[i]);

    /* A state may move between calls, to any part of a cache line. */
    const size_t skipped = 24 * (call + 1);
    char *next = (char *)malloc(skipped + sizeof(holder));
    holder *moved = (holder *)(void *)(next + skipped);
    moved->state = own->state;
    free(block);
    block = next;
    own = moved;
  }
  free(block);
  return fclose(in) || fclose(out);
}
