// Asynchronous work, which lands as late as is legal.
#include <alloca.h>

#include <map>
#include <vector>

#include "runtime/runtime.h"

namespace emu {
namespace {

struct Queue {
  struct Work {
    void (*run)(void*);
    size_t offset, bytes;  // of its closure
    u32 group;
  };
  std::vector<Work> work;
  std::vector<char> closures;
  size_t landed = 0;
  u32 committed = 0;

  void clear() {
    work.clear();
    closures.clear();
    landed = committed = 0;
  }
};

Queue thread_queues[PRODUCTS + MAX_THREADS];
std::map<u64, Queue> other_queues;
bool any_queue_used;

Queue& queue_of(u64 key) {
  any_queue_used = true;
  return key < PRODUCTS + MAX_THREADS ? thread_queues[key] : other_queues[key];
}

// The closure moves to the stack, which kernel code may read, and which stays put if the work queues more.
[[gnu::noinline]] void run_next(Queue& queue) {
  const Queue::Work work = queue.work[queue.landed++];
  void* closure = __builtin_alloca_with_align(work.bytes, 128 * 8);
  memcpy(closure, queue.closures.data() + work.offset, work.bytes);
  if (queue.landed == queue.work.size()) queue.clear();
  work.run(closure);
}

}  // namespace

void clear_queues() {
  if (!any_queue_used) return;
  for (Queue& queue : thread_queues) queue.clear();
  other_queues.clear();
  any_queue_used = false;
}

void enqueue(u64 key, void (*run)(void*), const void* closure, size_t bytes) {
  Queue& queue = queue_of(key);
  queue.work.push_back({run, queue.closures.size(), bytes, queue.committed});
  queue.closures.insert(queue.closures.end(), (const char*)closure, (const char*)closure + bytes);
}

void commit(u64 key) { ++queue_of(key).committed; }

void land(u64 key, u32 keep) {
  Queue& queue = queue_of(key);
  while (queue.landed < queue.work.size() && queue.work[queue.landed].group + keep < queue.committed) run_next(queue);
}

void start_copy(void* to, const void* from, u32 bytes, u32 alignment) {
  if (bytes % alignment) fail("a copy of %u bytes is no multiple of %u", bytes, alignment);
  shared_address(to, bytes, alignment);
  if (from) check_global(from, bytes, alignment);
  memset(to, POISON, bytes);
}

void copy_later(void* to, const void* from, u32 bytes) {
  start_copy(to, from, bytes, bytes);
  char data[16] = {};
  if (from) memcpy(data, from, bytes);
  later(COPIES + thread, [=] { memcpy(to, data, bytes); });
}

}  // namespace emu
