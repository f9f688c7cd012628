// Stands in for <inttypes.h>, which NVRTC lacks.
#pragma once

#include <stdint.h>
