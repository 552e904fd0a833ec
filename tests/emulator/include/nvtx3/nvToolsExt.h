// Emulated: hides the toolkit's header, so that tests can hear the ranges.
#pragma once

// Both return the range's depth, from 0. Popping with no range open returns -1.
int nvtxRangePushA(const char* message);
int nvtxRangePop();
