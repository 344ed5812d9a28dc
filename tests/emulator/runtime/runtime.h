// What the parts of the runtime share. They are built once, as one optimised library.
#pragma once
#include <cstdint>
#include <cstring>

#include "include/emulator.h"

#define EXPORT extern "C"

namespace emu {

constexpr int POISON = 0xff;  // NaN in every float format

struct Range {
  char* start = nullptr;
  size_t bytes = 0;

  bool holds(const void* pointer, size_t count) const {
    const size_t offset = uintptr_t(pointer) - uintptr_t(start);
    return offset <= bytes && count <= bytes - offset;
  }
};

// A loaded kernel library.
struct Module {
  void* handle;
  Range image;
  u32 static_shared_bytes;
};

// runtime.py mirrors this.
struct Launch {
  const Module* module;
  const Entry* entry;
  uint3 grid, block;
  u32 dynamic_shared_bytes;
  int device;
  bool host_is_reachable;
  u64 first_block;
  u32 argument_count;
  const u32* argument_bytes;
  const char* arguments;  // end to end
  u32 order_count;
  const u32* orders;
  u32 seconds;
};
extern const Launch* launch;
extern Range runtime_image;  // kernels read the built-in variables and their arguments there

// scheduler.cpp
enum Order : u32 { FORWARD, REVERSE };  // any larger number seeds a shuffle
extern Range stacks;
bool run_grid(u32 order);  // false once a thread has failed
[[noreturn]] void abandon_grid();
// The warp's lanes in `mask` each show `mine`. The last to arrive runs `work` for all, on what each showed, or null.
void once_a_warp(const char* what, u32 mask, void* mine, void (*work)(void* const* lanes));

// queues.cpp
void clear_queues();

// memory.cpp
void map_memory();
void poison_shared_memory();

// journal.cpp
void start_journal(bool enabled);
void note_access(char* pointer, size_t bytes);
void rewind_journal();           // keeps what was written, and puts back what was there before
const char* first_difference();  // between memory now and at the last rewind, or null

}  // namespace emu
