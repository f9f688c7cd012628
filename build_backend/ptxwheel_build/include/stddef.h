// Stands in for <stddef.h>, which NVRTC lacks.
#pragma once

// size_t, ptrdiff_t and NULL are built in.
#undef offsetof  // the one in libcu++ is no constant expression
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
