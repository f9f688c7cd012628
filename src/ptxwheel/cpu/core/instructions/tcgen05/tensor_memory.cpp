#include "instructions/lanewise.hpp"

void check_tensor_memory_freed(const Block&) {}

const Opcode TENSOR_MEMORY_OPCODES[] = {{}}, TENSOR_PRODUCT_OPCODES[] = {{}};
