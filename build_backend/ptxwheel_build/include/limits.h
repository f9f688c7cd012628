// Stands in for <limits.h>, which NVRTC lacks.
#pragma once

#include <cuda/std/climits>

// libcu++ gives these the right values and the wrong types.
#undef LONG_MAX
#undef ULONG_MAX
#undef ULLONG_MAX
#define LONG_MAX 9223372036854775807L
#define ULONG_MAX 18446744073709551615UL
#define ULLONG_MAX 18446744073709551615ULL
