// One translation unit, since parsing the headers takes most of the time.
#include "calls.cpp"
#include "cuda.cpp"
#include "library.cpp"
#include "module.cpp"
#include "python.cpp"
#include "tensor.cpp"
