// Included before every source that NVRTC compiles. It has what nvcc provides without being asked.
#pragma once

#include "../math.h"

#define __extension__
