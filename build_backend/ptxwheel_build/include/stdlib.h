// Stands in for <stdlib.h>, which NVRTC lacks.
#pragma once

// malloc, free and abs are built in.
#include <stddef.h>

#define EXIT_SUCCESS 0
#define EXIT_FAILURE 1
#define RAND_MAX 2147483647
