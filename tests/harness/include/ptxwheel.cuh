// In place of the backend's header: constants are variables that Python sets, and exports are symbols.
#pragma once

#define PTXWHEEL_CONSTANT(name) constant_##name
#define PTXWHEEL_EXPORT(name, value) extern "C" const int export_##name = (value)
