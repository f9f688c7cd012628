// A forward kernel's source also makes the modules for dropout and for quantised caches. These take a second
// parameter block, so the plain modules hold none of their code.
#pragma once

#ifndef DROPOUT
#define DROPOUT 0
#endif
#ifndef QUANTISED
#define QUANTISED 0
#endif

#if DROPOUT
#include "dropout.cuh"
#define VARIANT_PARAMETER , const GRID_CONSTANT Dropout dropout
#elif QUANTISED
#include "../quantised/formats.cuh"
#define VARIANT_PARAMETER , const GRID_CONSTANT CacheScales scales
#else
#define VARIANT_PARAMETER
#endif
