// A module as the decoder parsed it. decoder/program.py describes the fields.
#pragma once

#include "basics.hpp"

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
  std::string name, initial;
  Space space;
  u64 size, alignment;
  i64 function;
  bool dynamic;
  std::vector<Relocation> relocations;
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
  std::string name;
  bool is_kernel, defined;
  LaunchBounds bounds;
  Words parameters, results, register_bits;
  std::vector<Statement> statements;
};

// It points into the words that it was read from.
struct Image {
  explicit Image(const i64* words);

  std::vector<std::string> strings;
  std::vector<Node> nodes;
  std::vector<Variable> variables;
  std::vector<FunctionText> functions;

  // Calls `visit` with each node inside this one that has no parts.
  template <class Visit>
  void for_leaves(i64 index, Visit&& visit) const {
    const Node& node = nodes[index];
    if (node.tag < Tag::LIST) return visit(node);
    // A table of branch targets may name itself, so only its labels count.
    for (i64 part : node.parts)
      if (node.tag != Tag::LIST || nodes[part].tag < Tag::LIST) for_leaves(part, visit);
  }

  bool starts_with(const Statement& statement, const char* prefix) const {
    return strings[statement.opcode].compare(0, strlen(prefix), prefix) == 0;
  }
};
