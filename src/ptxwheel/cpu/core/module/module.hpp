// A module that is ready to run: each instruction has its handler, and each operand its place.
#pragma once

#include "module/image.hpp"

struct Warp;
struct Instruction;
struct Function;

// Addresses in every space but the global one fit in 32 bits, and tell their space. A generic address
// adds WINDOW, which no host pointer has.
constexpr u64 WINDOW = u64(0xF7) << 56;
constexpr u32 SHARED_BASE = 1024, RANK_SHIFT = 24, RESERVED_SHARED_BYTES = 1024;
constexpr u32 PARAM_BASE = 0x30000000, LOCAL_BASE = 0x40000000, CONST_BASE = 0x50000000;
constexpr u32 FUNCTION_BASE = 0x70000000, SPACE_BYTES = 0x10000000;

// The 32 lanes of a register lie side by side, 4 or 8 bytes each. A predicate is one mask.
enum Bank : u8 { REGISTERS, CONSTANTS, SPECIALS };

// Undefined values pass through DATA. An instruction that is not PURE must have no other undefined source.
enum Role : u8 { CONTROL, POINTER, DATA };

struct Operand {
  u32 offset;
  u16 watched;  // its number among the registers that wgmma uses, from 1
  Bank bank : 2;
  bool negated : 1, written : 1;
  bool unread : 1, merged : 1;  // nothing reads the register; several instructions write it
  Role role : 2;
  u8 bytes;  // of a lane, or 0 for a predicate

  u32 size() const { return max(bytes * LANES, 4); }  // for the whole warp
};

// A set of registers is approximated by 63 bits. The last bit is in every set.
constexpr u64 IN_EVERY_FILTER = u64(1) << 63;

struct Values {
  u64 a, b, c, d;
};

using Handler = void (*)(Warp&, const Instruction&, u32 lanes);
using Scalar = u64 (*)(const Instruction&, Values);

// The opcode's modifiers, where they matter to a handler.
enum Flag : u32 {
  FLUSH = 1 << 0,
  SATURATE = 1 << 1,
  FINITE = 1 << 2,
  RELU = 1 << 3,
  KEEP_NAN = 1 << 4,
  XOR_SIGN = 1 << 5,
  INTEGRAL = 1 << 6,
  CARRY_IN = 1 << 7,
  CARRY_OUT = 1 << 8,
  STRONG = 1 << 9,
  ORDERS = 1 << 10,
  ALIGNED = 1 << 11,
  TRANSPOSED = 1 << 12,
  HAS_RESULT = 1 << 13,
  HAS_COUNT = 1 << 14,
  MULTICAST = 1 << 15,
  COPIES_REGISTERS = 1 << 16,
  READS_CLOCK = 1 << 17,
  IS_WGMMA = 1 << 18,
  PARITY = 1 << 19,
  CLUSTER_WIDE = 1 << 20,
  VOLATILE = 1 << 21,
  POLLS = 1 << 22,
  PURE = 1 << 23,        // its results depend only on its operands, and it has no other effect
  MOVES_BITS = 1 << 24,  // it copies, masks or rearranges them, and so may be handling a struct's padding
  COMPARES = 1 << 25,
  ONE_BLOCK = 1 << 26,     // its scope reaches no other cluster
  SEEDS_ATOMIC = 1 << 27,  // a load whose address an atomic then updates, and which may be stale
  LEAVES_LOOP = 1 << 28,
  STEERS = 1 << 29,     // it helps to decide when a loop ends
  CANCELS = 1 << 30,    // it may take an undefined term out of a sum again
  BRANCHES = 1u << 31,  // to the instruction that is `displacement` away
};

// What a few instructions need beyond the fields of Instruction.
struct Details {
  virtual ~Details() = default;
  static void operator delete(void* memory) { free(memory); }
};

struct Refusal : Details {
  Text what;
};

struct Instruction {
  Handler run;
  const Operand* operands;
  u64 touches;  // a filter of its registers
  Operand guard;
  bool guarded;
  bool joins;  // a branch leads here, so diverged lanes may meet
  bool starts_block;
  bool needs_care;  // it reads a clock, or touches a register that wgmma uses
  Space space;
  u32 flags;
  u32 index;       // in the module
  u16 count;       // of operands
  u16 objects[2];  // what its first two addresses point into, among the function's and counted from 1
  u8 mode, elements;
  Rounding rounding;
  Type type, source_type;
  u32 rank;  // of diverged lanes, those at the lowest rank run first
  i64 displacement;
  union {
    Scalar scalar;
    double (*real)(const Instruction&, double, double, double);
    Handler finish;
    const Details* details;
  };
  u32 line, opcode;

  bool has(Flag flag) const { return flags & flag; }
  template <class T>
  const T& as() const {
    return *static_cast<const T*>(details);
  }
};

// A parameter or result of a call: a variable in the frame's local memory, or else an operand.
struct Argument {
  bool in_memory;
  u32 offset, size;
  Operand operand;
};

// A register that holds the address of a local variable from the function's start.
struct LocalAddress {
  Operand operand;
  u64 offset;
};

// A variable, a part of a frame, or what a parameter points into: PARAM for a kernel's, and else GENERIC.
struct Root {
  Space space;
  u32 variable;
  u64 begin, end;  // in its state space; `begin` of a parameter is where the pointer lies
};

constexpr u32 NO_VARIABLE = ~0u;

// An address that derives from some roots must stay within them.
struct Object {
  u32 count;
  Root roots[3];
  bool has_wide_offset;  // a 64-bit number from outside, which may be the distance to another allocation
};

struct Function {
  Text name;
  bool is_kernel;
  LaunchBounds bounds;
  List<Instruction> code;  // empty if another module would define it
  List<Operand> operands;
  List<Argument> parameters, results;
  List<LocalAddress> local_addresses;
  List<Operand> read_unwritten;  // the registers that some path reads before it writes them
  List<u8> filter_bits;          // of each register, by its offset in words
  List<Operand> steering;        // those that decide when a loop ends
  List<Object> objects;
  List<u16> written_objects;  // of what may be writes to global memory, with 0 for any that are unknown
  // The first instruction that the device cannot run. A kernel has that of any function that it can reach.
  const Instruction* refused = nullptr;
  List<List<u32>> successors;  // of each basic block, all by rank
  u32 register_bytes = 0;
  u64 local_bytes = 0, parameter_bytes = 0;
  // Of a kernel: where each shared variable lies, and how much they take.
  List<u64> shared_offsets;
  u64 static_shared = 0;

  Problem refusal() const;
};

// A value that a warp works out when its block starts: a special register, or a shared variable's address.
struct Special {
  u64 (*value)(const Warp&, int lane, const Special&);
  i64 argument, addend;
  Operand operand;
  bool is_clock, is_reserved_memory, varies_by_lane;
};

// memory.py declares the same fields.
struct Region {
  u64 begin, end, writable;
  u8* origins;     // of each byte, if the memory started undefined
  u64 is_scratch;  // it may be a workspace, in which garbage is no result
};

struct ModuleVariable {
  Text name;
  u8* data;
  u64 size;
};

struct Module {
  void load(const Image& image);

  List<Text> opcodes, variable_names;
  List<Root> shared_variables;  // the static ones
  List<Function> functions;
  List<const Instruction*> instructions;
  List<Owned<Details>> details;
  Buffer<u8> constants, globals, constant_space;
  u64 constant_space_bytes = 0;
  List<Special> specials;
  bool uses_reserved_shared = false;
  u32 special_bytes = 0, watched_registers = 1;
  List<ModuleVariable> variables;
  List<Region> regions;
};

// Where each register of a function lives, and which of them wgmma uses. See registers.cpp.
List<Operand> place_registers(const Image&, const FunctionText&, Function&);
void watch_products(const Image&, const FunctionText&, Module&, List<Operand>& places);
// Sets `read_unwritten`, `filter_bits` and each instruction's `touches`.
void find_unwritten_reads(Function&);
// Sets `joins`, `rank` and LEAVES_LOOP, and then `steering` and STEERS. See flow.cpp.
void order_blocks(const Image&, const FunctionText&, Function&);
void find_steering(const Image&, const FunctionText&, Function&, const List<Operand>& places);
// Sets `objects`, `written_objects` and SEEDS_ATOMIC. See pointers.cpp.
void trace_pointers(const Image&, const FunctionText&, Function&, const List<u64>& addresses);
bool find_special(const Text& name, Special& special);
u64 shared_variable_address(const Warp&, int lane, const Special&);
