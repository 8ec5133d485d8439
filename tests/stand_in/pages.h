// The pages behind device memory, laid out to expose stray accesses.
//
// Bytes end as close to an inaccessible page as their alignment allows, what is left of their pages
// is checked when they are freed, and their addresses then stay inaccessible for a good while.
// Called with the lock held.
#pragma once

#include <cstddef>

namespace stand_in::pages {

// A memfd with room for `size` bytes and, behind them, `annex` bytes for the stand-in itself; or -1.
int create(size_t size, size_t annex);
// Maps the annex of such a file, or ends the process. `munmap` undoes this.
void* map_annex(int file, size_t size, size_t annex);
// Maps `size` bytes of such a file, or of fresh memory if `file` is -1. Throws if it cannot.
char* map(int file, size_t size);
// Fills the ends of new bytes, and the slack around them, with garbage.
void poison(char* start, size_t size);
// Ends the process if the slack has changed.
void check_slack(const char* start, size_t size);
void unmap(char* start, size_t size);

// Whether ordinary memory is mapped from `start` for `size` bytes.
bool are_mapped(const void* start, size_t size);

}  // namespace stand_in::pages
