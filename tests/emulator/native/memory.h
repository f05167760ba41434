// Device memory is host address space. Pages cost nothing until they are written.
#pragma once

#include <cstddef>

namespace emulator {

constexpr size_t kGranularity = 2 << 20;

// Counts bytes against a device, or returns false if it has too few free.
bool charge(int device, size_t bytes);
void refund(int device, size_t bytes);

// An address range on the current device, inaccessible until `back` is called on it.
void* reserve(size_t bytes);
void release(void* start);
void back(void* start, size_t bytes);
void discard(void* start, size_t bytes);

bool is_pageable(const void* pointer);

}  // namespace emulator
