// Stands in for <string.h>, which NVRTC lacks.
#pragma once

// memcpy and memset are built in.
