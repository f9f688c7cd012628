// Stands in for <stdlib.h>, which NVRTC lacks.
#pragma once

// malloc, free and abs are built in.
#include <stddef.h>
