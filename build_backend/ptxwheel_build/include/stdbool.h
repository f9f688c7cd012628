// Stands in for <stdbool.h>, which NVRTC lacks.
#pragma once

// bool is built in.
