// One compilation for all the kernels with bugs, and one with -DMENDED for their twins.
#include <cuda/barrier>
#include <cuda/semaphore>

#include "addresses.cuh"
#include "races.cuh"
#include "synchronisation.cuh"
#include "undefined.cuh"
