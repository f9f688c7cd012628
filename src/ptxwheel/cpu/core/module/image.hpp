// A module as the decoder parsed it. decoder/program.py describes the fields.
#pragma once

#include "containers.hpp"
#include "problems.hpp"

enum class Tag : u8 {
  REGISTER,
  INTEGER,
  FLOAT32,
  FLOAT64,
  VARIABLE,
  FUNCTION,
  LABEL,
  SPECIAL,
  SINK,
  LIST,
  ADDRESS,
  PAIR
};

// A run of the image's words.
struct Words {
  const i64* first = nullptr;
  size_t size = 0;

  const i64* begin() const { return first; }
  const i64* end() const { return first + size; }
  i64 operator[](size_t index) const { return first[index]; }
};

struct Bytes {
  const char* data;
  size_t size;
};

// An operand as it was written.
struct Node {
  Tag tag;
  i64 value, extra;
  Words parts;
};

struct Relocation {
  i64 offset, size, first_byte, node, generic;
};

struct Variable {
  Text name;
  Bytes initial;
  Space space;
  u64 size, alignment;
  i64 function;
  bool dynamic;
  List<Relocation> relocations;
};

struct Statement {
  u32 opcode, line;
  i64 guard;
  Words operands;
};

struct LaunchBounds {
  u32 most_threads, required_block[3], required_cluster[3];
};

struct FunctionText {
  Text name;
  bool is_kernel, defined;
  LaunchBounds bounds;
  Words parameters, results, register_bits;
  List<Statement> statements;
};

// It points into the words that it was read from.
struct Image {
  explicit Image(const i64* words);

  List<Text> strings;
  List<Node> nodes;
  List<Variable> variables;
  List<FunctionText> functions;

  // Calls `visit` with each node inside this one that has no parts.
  template <class Visit>
  void for_leaves(i64 index, const Visit& visit) const {
    for_leaves(index, &visit,
               [](const void* own, const Node& node) { (*static_cast<const Visit*>(own))(node); });
  }
  void for_leaves(i64 index, const void* context, void (*visit)(const void*, const Node&)) const;

  // Whether the statement's first operand is its result. The few exceptions only read a number.
  bool has_result(const Statement& statement) const {
    return statement.operands.size > 1 && nodes[statement.operands[0]].tag != Tag::ADDRESS;
  }

  bool starts_with(const Statement& statement, const char* prefix) const {
    return strings[statement.opcode].starts_with(prefix);
  }
};
