#pragma once

#include <cstdint>

// What tests may ask of the emulated driver.
extern "C" {

// Makes the next call of a driver function fail for lack of memory.
void emulator_fail_next(const char* function);

// One of "launches", "waits", "handles", "mappings", "reservations" and "pinned".
int64_t emulator_count(const char* what);

void emulator_allow_peer_access(bool allowed);

// While a graph is being captured, calls that wait for the GPU break a rule.
void emulator_set_capturing(bool capturing);

// Stands for a wait on a stream, which torch would make.
void emulator_wait();
}
