// Small writes that complete on an mbarrier: st.async, red.async and the answers of cluster launch control.
#include "instructions/lanewise.hpp"
#include "machine/memory.hpp"

const Opcode MESSAGE_OPCODES[] = {{}};
