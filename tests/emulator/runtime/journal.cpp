// Remembers the global memory that a launch touches, so that it can run again from the same start and be compared.
#include <map>

#include "runtime/runtime.h"

namespace emu {
namespace {

constexpr size_t CHUNK_BYTES = 1024, RECENT = 61;  // a chunk never crosses a page

struct Chunk {
  char before[CHUNK_BYTES], after[CHUNK_BYTES];
};

bool is_journal_on;
std::map<char*, Chunk> chunks;
char* recent_chunks[RECENT];

}  // namespace

void start_journal(bool enabled) {
  is_journal_on = enabled;
  chunks.clear();
  for (char*& start : recent_chunks) start = nullptr;
}

void note_access(char* pointer, size_t bytes) {
  if (!is_journal_on) return;
  for (char* start = pointer - uintptr_t(pointer) % CHUNK_BYTES; start < pointer + bytes; start += CHUNK_BYTES) {
    char*& recent = recent_chunks[uintptr_t(start) / CHUNK_BYTES % RECENT];
    if (recent == start) continue;
    recent = start;
    const auto [entry, is_new] = chunks.try_emplace(start);
    if (!is_new) continue;
    memcpy(entry->second.before, start, CHUNK_BYTES);
    memcpy(entry->second.after, start, CHUNK_BYTES);
  }
}

void rewind_journal() {
  for (auto& [start, chunk] : chunks) {
    memcpy(chunk.after, start, CHUNK_BYTES);
    memcpy(start, chunk.before, CHUNK_BYTES);
  }
}

const char* first_difference() {
  for (const auto& [start, chunk] : chunks) {
    if (!memcmp(start, chunk.after, CHUNK_BYTES)) continue;
    for (size_t i = 0; i < CHUNK_BYTES; ++i) {
      if (start[i] != chunk.after[i]) return start + i;
    }
  }
  return nullptr;
}

}  // namespace emu
