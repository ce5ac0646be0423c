// Runs a kernel's grid on the host, one warp at a time. Each thread runs until it must meet the
// others, or to its end. So it gets as far ahead of them as a device could let it.
#include <stdlib.h>

#include <unordered_map>

#include "instructions.h"

static const int WARP = 32;

// ptx.py fills in these two.
struct Kernel {
  const Instruction* code;
  const u64* registers;  // as a thread finds them; the first are its position in the grid
  const Range* variables;
  u64 register_count, variable_count, private_bytes, shared_bytes;
};
struct Launch {
  const char* argument;
  const Range* memory;  // in order of address
  u64 ranges, x, y, threads, descending;
};

static const Kernel* kernel;
static const Launch* launch;
static Thread threads[WARP];
alignas(16) static char shared[48 * 1024];
static const Instruction* running;
static jmp_buf stopped;
static const char* fault;

static void fail(const char* why) {
  fault = why;
  longjmp(stopped, 1);
}

// The first warps of the launch to read and to write each address, counted from 1.
struct Users { u64 reader, writer; };
static std::unordered_map<u64, Users> users;
static u64 current_warp;

// A device runs warps at the same time, so none may read what another writes. Several may write
// the same bytes.
static void check_for_a_race(u64 address, u64 size, const void* stored) {
  Users& first = users[address];
  auto is_another = [](u64 warp) { return warp && warp != current_warp; };
  if (stored && is_another(first.reader)) fail("a race between warps");
  if (is_another(first.writer) && (!stored || memcmp(stored, (char*)address, size)))
    fail("a race between warps");
  u64& user = stored ? first.writer : first.reader;
  if (!user) user = current_warp;
}

// The address of a thread's own variable has the variable's number, plus one, in its top bits.
static char* locate(Thread& t, Space space, u64 address, u64 size, const void* stored) {
  if (address % size) fail("a misaligned access");
  if (space == SHARED) {  // Its addresses have 32 bits.
    if (u32(address) + size > kernel->shared_bytes) fail("an access out of bounds");
    return shared + u32(address);
  }
  if (u64 number = address >> 48) {
    u64 offset = address << 16 >> 16;
    if (space == GLOBAL || space == PREFETCH || number > kernel->variable_count)
      fail("an access out of bounds");
    const Range& variable = kernel->variables[number - 1];
    if (offset + size > variable.size) fail("an access out of bounds");
    return t.own + variable.start + offset;
  }
  const Range* range = launch->memory;
  for (u64 count = launch->ranges; count > 1; count -= count / 2)
    if (range[count / 2].start <= address) range += count / 2;
  if (space == PRIVATE || !launch->ranges || address < range->start ||
      address + size > range->start + range->size)
    fail("an access out of bounds");
  if (space != PREFETCH) check_for_a_race(address, size, stored);
  return (char*)address;
}

static void run_thread(Thread& t) {
  for (t.waits = false; !t.waits;) {
    const Instruction& i = *(running = kernel->code + t.next++);
    if (t.r[i.guard] != i.unless) i.run(t, i);
  }
}

static void run_warp(u64 x, u64 y, u64 warp) {
  int lanes = launch->threads / WARP > warp ? WARP : launch->threads % WARP;
  if (kernel->shared_bytes > sizeof shared) fail("too much shared memory");
  if (kernel->shared_bytes && warp) fail("shared memory in a block of several warps");
  memset(shared, 255, kernel->shared_bytes);
  for (int lane = 0; lane < lanes; lane++) {
    Thread& t = threads[lane];
    u64 position[] = {warp * WARP + lane, launch->threads, x, y, launch->x, launch->y};
    memcpy(t.r, position, sizeof position);
    memset(t.own, 255, kernel->private_bytes);
    memcpy(t.own, launch->argument, kernel->variables[0].size);
    t.next = 0;
  }
  for (;;) {
    for (int i = 0; i < lanes; i++) run_thread(threads[launch->descending ? lanes - 1 - i : i]);
    Operation* meeting = running->run;
    u64 offered[WARP];
    for (int lane = 0; lane < lanes; lane++) {
      const Instruction& i = kernel->code[threads[lane].next - 1];
      if (i.run != meeting) fail("a warp diverged");
      offered[lane] = threads[lane].r[i.at[2]];
    }
    if (meeting == ptx_ret) return;
    if (lanes < WARP) fail("a warp diverged");
    for (int lane = 0; lane < WARP && meeting == ptx_shfl_sync_bfly_b32; lane++) {
      Thread& t = threads[lane];
      const Instruction& i = kernel->code[t.next - 1];
      u64 source = (lane ^ t.r[i.at[3]]) % WARP;
      t.r[i.at[0]] = u32(offered[source]), t.r[i.at[1]] = true;
    }
  }
}

// Returns what went wrong, if anything, and sets `where` to the position of that instruction.
extern "C" const char* run_grid(const Kernel* k, const Launch* l, u64* where) {
  kernel = k, launch = l, fault = nullptr;
  users = decltype(users)();
  for (Thread& t : threads) {
    t.r = (u64*)realloc(t.r, 8 * k->register_count);
    t.own = (char*)realloc(t.own, k->private_bytes);
    memcpy(t.r, k->registers, 8 * k->register_count);
  }
  u64 warps = (l->threads + WARP - 1) / WARP, count = warps * l->x * l->y;
  if (!setjmp(stopped))
    for (u64 n = 0; n < count; n++) {
      u64 i = l->descending ? count - 1 - n : n;
      current_warp = n + 1;
      run_warp(i / warps % l->x, i / warps / l->x, i % warps);
    }
  *where = running - kernel->code;
  return fault;
}
