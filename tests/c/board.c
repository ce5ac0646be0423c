/* Starts a program on a Cortex-M with no operating system. Newlib's `_start` does the rest. */
#include <stdint.h>

extern void _start(void);

static void reset(void) {
#ifdef __ARM_FP
  *(volatile uint32_t *)0xe000ed88 |= 0xfu << 20; /* This switches the floating-point unit on. */
  __asm__ volatile("dsb\nisb");
#endif
  _start();
}

__attribute__((section(".vectors"), used)) static const struct {
  uintptr_t stack;
  void (*reset)(void);
} vectors = {0x20400000, reset};
