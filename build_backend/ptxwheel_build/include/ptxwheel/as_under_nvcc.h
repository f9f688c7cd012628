// Hides NVRTC from the header that is included next. The includer then defines the macro again.
#include <nv/target>

#include "../stdint.h"

#undef __CUDACC_RTC__
