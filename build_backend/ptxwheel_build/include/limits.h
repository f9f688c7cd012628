// Stands in for <limits.h>, which NVRTC lacks.
#pragma once

#include <cuda/std/climits>
