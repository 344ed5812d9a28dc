// Device and shared memory, and the check that g++ calls before each load and store of a kernel.
#include <dlfcn.h>
#include <sys/mman.h>

#include <map>

#include "runtime/runtime.h"

namespace emu {
namespace {

constexpr size_t PAGE_BYTES = 4096, GUARD_BYTES = 64 << 20;
constexpr size_t MAX_POISONED_BYTES =
    64 << 20;  // beyond this a page costs nothing until it is touched, and holds zeros
constexpr size_t BASE_ALIGNMENT = 256;
constexpr u32 SHARED_ALIGNMENT = 1024, FIRST_SHARED_ADDRESS = 1024, MAX_SHARED_BYTES = 256 << 10;
constexpr int PINNED = -1;  // in place of a device: host memory that every device reaches

struct Allocation {
  Range range;
  int device;
};

std::map<const char*, Allocation> allocations;
Range static_shared, dynamic_shared;
Range recent[4];  // allocations that this launch may use and lately has
u32 recent_count;

size_t round_up(size_t bytes, size_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

// Pages between two inaccessible regions, so that an overrun cannot land in a neighbour.
char* map_guarded(size_t bytes) {
  const size_t span = round_up(bytes, PAGE_BYTES);
  void* mapping = mmap(nullptr, span + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  char* pages = (char*)mapping + GUARD_BYTES;
  mprotect(pages, span, PROT_READ | PROT_WRITE);
  return pages;
}

bool is_near(const Range& range, const void* pointer) {
  return range.start && Range{range.start - GUARD_BYTES, range.bytes + 2 * GUARD_BYTES}.holds(pointer, 1);
}

const Allocation* allocation_near(const void* pointer) {
  auto after = allocations.upper_bound((const char*)pointer + GUARD_BYTES);
  return after != allocations.begin() && is_near((--after)->second.range, pointer) ? &after->second : nullptr;
}

[[noreturn]] void fail_outside(const Range& range, const char* name, const void* pointer, size_t bytes,
                               const char* access) {
  fail("out-of-bounds %s of %zu bytes at offset %td of %s, which has %zu bytes", access, bytes,
       (const char*)pointer - range.start, name, range.bytes);
}

[[gnu::noinline]] void check_unfamiliar(const void* pointer, size_t bytes, const char* access) {
  const Allocation* allocation = allocation_near(pointer);
  if (!allocation) {
    if (is_near(dynamic_shared, pointer)) fail_outside(dynamic_shared, "dynamic shared memory", pointer, bytes, access);
    if (launch->host_is_reachable) return;
    fail("out-of-bounds %s of %zu bytes at %p, which is freed, host or wild memory", access, bytes, pointer);
  }
  if (!allocation->range.holds(pointer, bytes)) fail_outside(allocation->range, "an array", pointer, bytes, access);
  if (allocation->device != launch->device && allocation->device != PINNED) {
    fail("%s of device %d's memory from device %d", access, allocation->device, launch->device);
  }
  recent[recent_count++ % 4] = allocation->range;
}

void check_allocated(const void* pointer, size_t bytes, const char* access) {
  for (const Range& range : recent) {
    if (range.start && range.holds(pointer, bytes)) return;
  }
  check_unfamiliar(pointer, bytes, access);
}

u32 dynamic_shared_address() { return FIRST_SHARED_ADDRESS + round_up(static_shared.bytes, SHARED_ALIGNMENT); }

[[gnu::noinline]] void check_off_stack(const void* pointer, size_t bytes, bool is_write) {
  if (dynamic_shared.holds(pointer, bytes) || static_shared.holds(pointer, bytes)) return;
  if (launch->module->image.holds(pointer, bytes) || runtime_image.holds(pointer, bytes) || !bytes) return;
  check_allocated(pointer, bytes, is_write ? "write" : "read");
  note_access((char*)pointer, bytes);  // reads too: g++ checks a cell that is read and then written only once
}

inline void check_access(const void* pointer, size_t bytes, bool is_write) {
  if (uintptr_t(pointer) - uintptr_t(stacks.start) >= stacks.bytes) check_off_stack(pointer, bytes, is_write);
}

}  // namespace

char* dynamic;

void map_memory() {
  if (!dynamic) dynamic = map_guarded(MAX_SHARED_BYTES);
  dynamic_shared = {dynamic, launch->dynamic_shared_bytes};
  static_shared = {};
  if (launch->module->static_shared_bytes) {
    dlsym(launch->module->handle, "emu_static_shared");  // makes this thread's copy of the segment
    dlinfo(launch->module->handle, RTLD_DI_TLS_DATA, &static_shared.start);
    static_shared.bytes = launch->module->static_shared_bytes;
  }
  for (Range& range : recent) range = {};
}

void poison_shared_memory() {
  if (static_shared.bytes) memset(static_shared.start, POISON, static_shared.bytes);
  memset(dynamic_shared.start, POISON, dynamic_shared.bytes);
}

u32 shared_address(const void* pointer, u32 bytes, u32 alignment) {
  if (uintptr_t(pointer) % alignment) fail("misaligned shared access: %p is no multiple of %u", pointer, alignment);
  const char* byte = (const char*)pointer;
  if (dynamic_shared.holds(byte, bytes)) return dynamic_shared_address() + (byte - dynamic_shared.start);
  if (static_shared.start && static_shared.holds(byte, bytes))
    return FIRST_SHARED_ADDRESS + (byte - static_shared.start);
  if (is_near(dynamic_shared, byte)) fail_outside(dynamic_shared, "dynamic shared memory", byte, bytes, "access");
  fail("out-of-bounds access of %u bytes at %p, which is not shared memory", bytes, pointer);
}

char* shared_pointer(u32 address, u32 bytes) {
  char* pointer = address >= dynamic_shared_address() ? dynamic_shared.start + (address - dynamic_shared_address())
                                                      : static_shared.start + address - FIRST_SHARED_ADDRESS;
  shared_address(pointer, bytes);
  return pointer;
}

void check_global(const void* pointer, size_t bytes, u32 alignment, bool is_write) {
  if (uintptr_t(pointer) % alignment) fail("misaligned global access: %p is no multiple of %u", pointer, alignment);
  check_allocated(pointer, bytes, is_write ? "write" : "read");
}

// The array ends as near the guard as its alignment allows. Returns null if the host has no room.
EXPORT char* emu_allocate(size_t bytes, int device) {
  char* pages = map_guarded(bytes);
  if (!pages) return nullptr;
  char* start = pages + (round_up(bytes, PAGE_BYTES) - bytes) / BASE_ALIGNMENT * BASE_ALIGNMENT;
  if (bytes <= MAX_POISONED_BYTES) memset(start, POISON, bytes);
  allocations[start] = {{start, bytes}, device};
  return start;
}

EXPORT void emu_free(char* start, size_t bytes) {
  allocations.erase(start);
  munmap(start - uintptr_t(start) % PAGE_BYTES - GUARD_BYTES, round_up(bytes, PAGE_BYTES) + 2 * GUARD_BYTES);
}

// What -fsanitize=kernel-address calls. Unlike AddressSanitizer proper it needs no shadow memory or preloaded library.
#define ACCESS_HOOKS(bytes)                                                                        \
  EXPORT void __asan_load##bytes##_noabort(void* pointer) { check_access(pointer, bytes, false); } \
  EXPORT void __asan_store##bytes##_noabort(void* pointer) { check_access(pointer, bytes, true); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
EXPORT void __asan_loadN_noabort(void* pointer, size_t bytes) { check_access(pointer, bytes, false); }
EXPORT void __asan_storeN_noabort(void* pointer, size_t bytes) { check_access(pointer, bytes, true); }
EXPORT void __asan_handle_no_return() {}
EXPORT void __asan_before_dynamic_init(const char*) {}
EXPORT void __asan_after_dynamic_init() {}

// The linker sends a kernel's calls here, since g++ does not instrument them.
EXPORT void* __wrap_memcpy(void* to, const void* from, size_t bytes) {
  check_access(from, bytes, false);
  check_access(to, bytes, true);
  return memmove(to, from, bytes);
}

EXPORT void* __wrap_memset(void* to, int value, size_t bytes) {
  check_access(to, bytes, true);
  return memset(to, value, bytes);
}

}  // namespace emu
