// Runs a grid one block after another, with one fiber for each thread. The first thread in the chosen order that can
// run always does, so it gets as far ahead of the others as the barriers allow.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#include "runtime/runtime.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emu {

u32 thread;
Range stacks;

namespace {

constexpr size_t STACK_BYTES = 512 << 10, STACK_GUARD_BYTES = 64 << 10;
constexpr u32 NOBODY = MAX_THREADS, BARRIERS = 16;

struct Fiber {
  jmp_buf context;
  bool started;
  uint3 index;
  u32 rank;             // its place in the order
  const char* waiting;  // for what, or null
  u32 next_waiter;
  u32 votes;
};

// Threads that wait for the same thing.
struct Gathering {
  enum Kind { SLEEP, BARRIER, LANES } kind;
  u64 key;
  const char* what;
  u32 expected;
  u32 arrived = 0, votes = 0, first_waiter = NOBODY;
};

Fiber fibers[MAX_THREADS];
void* shown[MAX_THREADS];
u32 thread_count, thread_of_rank[MAX_THREADS];
u64 runnable[MAX_THREADS / 64];  // a bit for each rank
std::vector<Gathering> gatherings;
jmp_buf outside;
enum Outcome { RUNNING, IDLE, FAILED };

void set_runnable(u32 rank) { runnable[rank / 64] |= u64(1) << rank % 64; }
void clear_runnable(u32 rank) { runnable[rank / 64] &= ~(u64(1) << rank % 64); }

u32 first_runnable() {
  for (u32 word = 0; word * 64 < thread_count; ++word) {
    if (runnable[word]) return thread_of_rank[word * 64 + __builtin_ctzll(runnable[word])];
  }
  return NOBODY;
}

void yield();

// A fiber outlives its block and its launch, since starting one takes system calls.
void fiber_main() {
  for (;;) {
    launch->entry->run();
    clear_runnable(fibers[thread].rank);
    yield();
  }
}

// ucontext only starts a fiber: its own switch makes a system call, and takes ten times as long as longjmp.
[[noreturn, gnu::noinline]] void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  char* stack = stacks.start + thread * STACK_BYTES + STACK_GUARD_BYTES;
  mprotect(stack, STACK_BYTES - STACK_GUARD_BYTES, PROT_READ | PROT_WRITE);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES - STACK_GUARD_BYTES - thread % 64 * 64;  // staggered over the cache's sets
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
  abort();
}

[[noreturn]] void switch_to(u32 next) {
  if (next == NOBODY) _longjmp(outside, IDLE);
  thread = next;
  threadIdx = fibers[next].index;
  if (std::exchange(fibers[next].started, true)) _longjmp(fibers[next].context, 1);
  start_fiber();
}

[[gnu::noinline]] void yield() {
  const u32 next = first_runnable();
  if (next != thread && !_setjmp(fibers[thread].context)) switch_to(next);
}

Gathering* find_gathering(Gathering::Kind kind, u64 key) {
  for (Gathering& gathering : gatherings) {
    if (gathering.key == key && gathering.kind == kind) return &gathering;
  }
  return nullptr;
}

Gathering& arrive(Gathering::Kind kind, u64 key, const char* what, u32 expected) {
  Gathering* gathering = find_gathering(kind, key);
  if (!gathering) gathering = &gatherings.emplace_back(Gathering{kind, key, what, expected});
  if (gathering->expected != expected) fail("%s expects both %u and %u threads", what, gathering->expected, expected);
  ++gathering->arrived;
  return *gathering;
}

[[noreturn, gnu::noinline]] void report_deadlock() {
  char report[512] = "";
  size_t length = 0;
  u32 exited = thread_count;
  for (const Gathering& gathering : gatherings) {
    u32 waiters = 0;
    for (u32 waiter = gathering.first_waiter; waiter != NOBODY; waiter = fibers[waiter].next_waiter) ++waiters;
    exited -= waiters;
    if (waiters && length < sizeof report) {
      length += snprintf(report + length, sizeof report - length, "%u wait at %s, ", waiters, gathering.what);
    }
  }
  fail("deadlock: of %u threads, %s%u have exited", thread_count, report, exited);
}

void wait_at(Gathering& gathering, const char* what) {
  Fiber& fiber = fibers[thread];
  fiber.waiting = what;
  fiber.next_waiter = std::exchange(gathering.first_waiter, thread);
  clear_runnable(fiber.rank);
  yield();
  if (fiber.waiting) report_deadlock();
}

void release(Gathering& gathering) {
  for (u32 waiter = gathering.first_waiter; waiter != NOBODY; waiter = fibers[waiter].next_waiter) {
    fibers[waiter].waiting = nullptr;
    fibers[waiter].votes = gathering.votes;
    set_runnable(fibers[waiter].rank);
  }
  fibers[thread].votes = gathering.votes;
  gathering = gatherings.back();
  gatherings.pop_back();
  yield();
}

bool is_complete(const Gathering& gathering) { return gathering.arrived == gathering.expected; }

void pass(Gathering& gathering, const char* what) {
  if (is_complete(gathering)) {
    release(gathering);
  } else {
    wait_at(gathering, what);
  }
}

Gathering& arrive_with_lanes(u32 width, u32 mask, const char* what) {
  if (!(mask >> thread % WARP & 1)) fail("the mask of %s leaves out the caller", what);
  const u32 first = thread & ~(width - 1), present = thread_count - first;
  const u32 lanes = present < WARP ? mask & ((1u << present) - 1) : mask;
  const u32 expected = width > WARP || lanes == ALL_LANES ? width : __builtin_popcount(lanes);
  Gathering& gathering = arrive(Gathering::LANES, u64(first + (width > WARP)) << 32 | mask, what, expected);
  if (gathering.what != what && strcmp(gathering.what, what)) {
    fail("some lanes are at %s and others at %s", gathering.what, what);
  }
  return gathering;
}

uint3 unflatten(u64 flat, uint3 size) {
  return {u32(flat % size.x), u32(flat / size.x % size.y), u32(flat / size.x / size.y)};
}

// 0 to count - 1, in the order.
std::vector<u32> arrange(u32 count, u32 order) {
  std::vector<u32> all(count);
  u64 random = order;
  for (u32 i = 0; i < count; ++i) {
    all[i] = order == REVERSE ? count - 1 - i : i;
    random = random * 6364136223846793005 + 1442695040888963407;
    if (order > REVERSE) std::swap(all[i], all[(random >> 33) % (i + 1)]);
  }
  return all;
}

u32 first_waiting() {
  for (u32 i = 0; i < thread_count; ++i) {
    if (fibers[i].waiting) return i;
  }
  return NOBODY;
}

[[gnu::noinline]] bool run_block() {
  gatherings.clear();
  clear_queues();
  poison_shared_memory();
  for (u32 i = 0; i < thread_count; ++i) {
    shown[i] = nullptr;
    set_runnable(i);
  }
  switch (_setjmp(outside)) {
    case RUNNING:
      switch_to(first_runnable());
    case IDLE:
      if (first_waiting() == NOBODY) return true;
      switch_to(first_waiting());  // it reports the deadlock, so that the report has its source lines
    default:
      return false;
  }
}

}  // namespace

bool run_grid(u32 order) {
  if (!stacks.start) {
    stacks.bytes = MAX_THREADS * STACK_BYTES;
    stacks.start = (char*)mmap(nullptr, stacks.bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
  gridDim = launch->grid;
  blockDim = launch->block;
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  u32 rank = 0;
  for (u32 flat : arrange(thread_count, order)) {
    fibers[flat].index = unflatten(flat, blockDim);
    fibers[flat].rank = rank;
    thread_of_rank[rank++] = flat;
  }
  for (u32 block : arrange(u64(gridDim.x) * gridDim.y * gridDim.z - launch->first_block, order)) {
    blockIdx = unflatten(launch->first_block + block, gridDim);
    if (!run_block()) return false;
  }
  return true;
}

void abandon_grid() {
  memset(fibers, 0, sizeof fibers);
  memset(runnable, 0, sizeof runnable);
  _longjmp(outside, FAILED);
}

void sleep(u64 key, const char* what) { wait_at(arrive(Gathering::SLEEP, key, what, 0), what); }

void wake(u64 key) {
  if (Gathering* sleepers = find_gathering(Gathering::SLEEP, key)) release(*sleepers);
}

void meet(u32 barrier, u32 count, const char* what, bool wait) {
  if (barrier >= BARRIERS) fail("there is no barrier %u", barrier);
  Gathering& gathering = arrive(Gathering::BARRIER, barrier, what, count);
  if (wait || is_complete(gathering)) pass(gathering, what);
}

u32 meet_and_count(bool vote) {
  Gathering& gathering = arrive(Gathering::BARRIER, 0, "__syncthreads", thread_count);
  gathering.votes += vote;
  pass(gathering, "__syncthreads");
  return fibers[thread].votes;
}

void converge(u32 width, u32 mask, const char* what) { pass(arrive_with_lanes(width, mask, what), what); }

u32 ballot(u32 mask, bool vote) {
  Gathering& gathering = arrive_with_lanes(WARP, mask, "a vote");
  gathering.votes |= u32(vote) << thread % WARP;
  pass(gathering, "a vote");
  return fibers[thread].votes;
}

void once_a_warp(const char* what, u32 mask, void* mine, void (*work)(void* const* lanes)) {
  shown[thread] = mine;
  Gathering& gathering = arrive_with_lanes(WARP, mask, what);
  if (is_complete(gathering)) {
    void* lanes[WARP];
    for (u32 lane = 0, other = thread / WARP * WARP; lane < WARP; ++lane, ++other) {
      lanes[lane] = mask >> lane & 1 && other < thread_count ? std::exchange(shown[other], nullptr) : nullptr;
    }
    work(lanes);
  }
  pass(gathering, what);
}

void show(const void* mine) { shown[thread] = const_cast<void*>(mine); }

const void* shown_by(u32 lane, u32 width, u32 mask, const char* what) {
  const u32 other = thread / width * width + lane;
  if (other >= thread_count || !shown[other] || !(mask >> lane % WARP & 1)) {
    fail("%s reads lane %u, which takes no part", what, lane);
  }
  return shown[other];
}

}  // namespace emu
