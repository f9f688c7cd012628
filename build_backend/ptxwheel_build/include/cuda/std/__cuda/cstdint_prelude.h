// Takes the place of the header in which libcu++ defines the integer types for NVRTC, so that there is one
// definition of them, and it is the one that nvcc would use.
#pragma once

#include <cuda/std/climits>

#include "../../../stdint.h"
