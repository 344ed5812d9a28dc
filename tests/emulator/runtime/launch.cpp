// Loads kernel libraries and runs launches in the caller's process, turning every fault into a report.
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>

#include "runtime/runtime.h"

namespace emu {

const Launch* launch;
Range runtime_image;

namespace {

constexpr size_t MAX_ARGUMENTS = 32, ARGUMENT_BYTES = 4096;

char failure[2048];  // the reason, then on a second line the calls that led to it, as offsets into the module
struct alignas(128) Argument {
  char bytes[ARGUMENT_BYTES];
} arguments[MAX_ARGUMENTS];

void report(const char* format, va_list values) {
  const size_t length = strlen(failure);
  vsnprintf(failure + length, sizeof failure - length, format, values);
}

[[gnu::format(printf, 1, 2)]] void report(const char* format, ...) {
  va_list values;
  va_start(values, format);
  report(format, values);
  va_end(values);
}

// Measures the library that holds the address in `image.start`.
int measure(dl_phdr_info* library, size_t, void* result) {
  Module measured = *static_cast<Module*>(result);
  const void* inside = measured.image.start;
  measured.image = {(char*)library->dlpi_addr, 0};
  measured.static_shared_bytes = 0;
  for (const auto* header = library->dlpi_phdr; header < library->dlpi_phdr + library->dlpi_phnum; ++header) {
    if (header->p_type == PT_LOAD) measured.image.bytes = header->p_vaddr + header->p_memsz;
    if (header->p_type == PT_TLS) measured.static_shared_bytes = header->p_memsz;
  }
  if (!measured.image.holds(inside, 1)) return 0;
  *static_cast<Module*>(result) = measured;
  return 1;
}

Module module_around(void* handle, void* address) {
  Module module = {handle, {(char*)address, 0}, 0};
  dl_iterate_phdr(measure, &module);
  return module;
}

void on_signal(int signal, siginfo_t* details, void*) {
  if (signal == SIGVTALRM) fail("still running after %u s", launch->seconds);
  if (signal == SIGFPE) fail("integer division by zero");
  if (stacks.holds(details->si_addr, 1)) fail("stack overflow");
  fail("out-of-bounds access at %p", details->si_addr);
}

// Catches crashes and endless loops while it lives, and then gives Python its handlers back.
class Watchdog {
 public:
  Watchdog() {
    static char handler_stack[128 << 10];
    const stack_t stack = {handler_stack, 0, sizeof handler_stack};
    sigaltstack(&stack, &old_stack);
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;  // the handler never returns, so it must block nothing
    for (int i = 0; i < COUNT; ++i) sigaction(SIGNALS[i], &action, &old_actions[i]);

    sigevent event = {};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = SIGVTALRM;
    event._sigev_un._tid = gettid();
    timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer);
    const itimerspec limit = {{}, {launch->seconds, 0}};
    timer_settime(timer, 0, &limit, nullptr);
  }

  ~Watchdog() {
    timer_delete(timer);
    for (int i = 0; i < COUNT; ++i) sigaction(SIGNALS[i], &old_actions[i], nullptr);
    sigaltstack(&old_stack, nullptr);
  }

 private:
  static constexpr int COUNT = 3, SIGNALS[COUNT] = {SIGSEGV, SIGFPE, SIGVTALRM};
  struct sigaction old_actions[COUNT];
  stack_t old_stack;
  timer_t timer;
};

void copy_arguments() {
  const char* next = launch->arguments;
  for (u32 i = 0; i < launch->argument_count && i < MAX_ARGUMENTS; ++i) {
    memcpy(arguments[i].bytes, next, launch->argument_bytes[i]);
    next += launch->argument_bytes[i];
  }
}

bool run_every_order() {
  start_journal(launch->order_count > 1);
  for (u32 i = 0; i < launch->order_count; ++i) {
    rewind_journal();
    if (!run_grid(launch->orders[i])) return false;
    if (const char* difference = i ? first_difference() : nullptr) {
      report("the result depends on the order of the threads: orders %u and %u differ at %p", launch->orders[i - 1],
             launch->orders[i], difference);
      return false;
    }
  }
  return true;
}

}  // namespace

void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  report(format, values);
  va_end(values);
  report(", in block (%u, %u, %u), thread %u\n", blockIdx.x, blockIdx.y, blockIdx.z, thread);
  void* calls[64];
  const Range& image = launch->module->image;
  for (int i = 0, count = backtrace(calls, 64); i < count; ++i) {
    if (image.holds(calls[i], 1)) report("%tx ", (char*)calls[i] - 1 - image.start);
  }
  abandon_grid();
}

void expect_arguments(u32 count) {
  if (count != launch->argument_count || count > MAX_ARGUMENTS) {
    fail("the kernel takes %u arguments and was given %u", count, launch->argument_count);
  }
}

const void* argument(u32 index, size_t bytes) {
  if (bytes != launch->argument_bytes[index]) {
    fail("argument %u should have %zu bytes and has %u", index, bytes, launch->argument_bytes[index]);
  }
  return arguments[index].bytes;
}

// What -fsanitize=alignment,bounds-strict,return,shift-exponent calls.
EXPORT void __ubsan_handle_type_mismatch_v1(void*, void* pointer) { fail("misaligned access at %p", pointer); }
EXPORT void __ubsan_handle_out_of_bounds(void*, int index) { fail("out-of-bounds array index %d", index); }
EXPORT void __ubsan_handle_shift_out_of_bounds(void*, void*, int bits) {
  fail("a shift by %d bits, which a GPU clamps and a CPU wraps", bits);
}
EXPORT void __ubsan_handle_missing_return(void*) { fail("a function ended without returning a value"); }

EXPORT const Module* emu_describe(void* handle) {
  if (!runtime_image.start) runtime_image = module_around(nullptr, failure).image;
  return new Module(module_around(handle, dlsym(handle, "emu_kernel_count")));
}

// Returns null, or the report of a failure.
EXPORT const char* emu_launch(const Launch* request) {
  launch = request;
  failure[0] = 0;
  copy_arguments();
  map_memory();
  const Watchdog watchdog;
  const bool succeeded = run_every_order();
  fflush(stdout);
  return succeeded ? nullptr : failure;
}

}  // namespace emu
