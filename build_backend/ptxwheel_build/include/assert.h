// Stands in for <assert.h>, which NVRTC lacks.
#pragma once

// assert is built in.
