// Turns a statement into an Instruction. Each opcode's own function takes the modifiers and operands that it
// understands, and anything left over refuses the kernels that reach it, so nothing is ever skipped.
#pragma once

#include "module/module.hpp"

class Binder;

struct Opcode {
  const char* name;
  void (*bind)(Binder&);
};

// Each file of instructions has a table that ends with an empty name.
extern const Opcode INTEGER_OPCODES[], BITWISE_OPCODES[], FLOAT_OPCODES[], CONVERSION_OPCODES[],
    COMPARISON_OPCODES[], MOVE_OPCODES[], LOAD_OPCODES[], ATOMIC_OPCODES[], CONTROL_OPCODES[],
    COLLECTIVE_OPCODES[], BARRIER_OPCODES[], MBARRIER_OPCODES[], COPY_OPCODES[], TENSOR_OPCODES[],
    MATRIX_OPCODES[], WGMMA_OPCODES[], WIDE_OPCODES[], MESSAGE_OPCODES[], TENSOR_MEMORY_OPCODES[],
    TENSOR_PRODUCT_OPCODES[];

using Choices = std::initializer_list<const char*>;

// Some nodes of an image.
struct Nodes {
  struct Iterator {
    const Nodes& all;
    size_t index;

    const Node* operator*() const { return all[index]; }
    void operator++() { ++index; }
    bool operator!=(const Iterator& other) const { return index != other.index; }
  };

  const Node* base;
  Words places;  // from `base`

  size_t size() const { return places.size; }
  const Node* operator[](size_t index) const { return base + places[index]; }
  Iterator begin() const { return {*this, 0}; }
  Iterator end() const { return {*this, size()}; }
};

class Binder {
 public:
  Binder(const Image& image, Module& module, const List<u64>& addresses);
  void bind_function(size_t index);
  void store_constants();

  const Image& image;
  Module& module;
  Function* function = nullptr;
  Instruction* instruction = nullptr;

  // Modifiers. Each is taken once.
  bool take(const char* word);
  int choose(Choices words);  // its place among the choices, or -1
  int require(Choices words);
  void ignore(Choices words);  // only for those that cannot change a result here
  bool flag(const char* word, Flag flag);
  Type optional_type();
  Type type();
  bool rounding();
  Space space();
  int vector();
  void shape(int& m, int& n, int& k);
  // Takes a memory order and a scope, and flags what they mean.
  void ordering();
  // Takes the hints for caches. Returns whether one of them brings an operand.
  bool cache_hints();

  // Operands. Each call appends to the instruction's own.
  size_t operand_count() const { return statement->operands.size; }
  const Node& operand(size_t index);
  const Node& part(const Node& node, size_t index);
  bool is_predicate(const Node& node) const { return node.tag == Tag::REGISTER && !places[node.value].bytes; }
  // The elements of a vector operand, which has no braces if there is only one.
  Nodes elements(const Node& node, int count = -1);
  void read(const Node& node, Type type, bool may_be_wider = false);
  void write(const Node& node, Type type, bool may_be_wider = false);
  void read(size_t index, Type type) { read(operand(index), type); }
  void write(size_t index, Type type) { write(operand(index), type); }
  // As `read`, for a value that the handler passes on together with its undefined bits.
  void carry(const Node& node, Type type, bool may_be_wider = false);
  void read_constant(u64 value, Type type = B32);
  void write_nowhere(Type type);
  // `d` or `d|p`, as two operands.
  void write_pair(size_t index, Type type);
  // One result, then all the sources.
  void operands(Type result, std::initializer_list<Type> sources);
  // Appends the base, and returns the displacement.
  i64 address(const Node& node);
  i64 immediate(size_t index, i64 least, i64 most);
  Argument argument(const Node& node, bool written);

  template <class T>
  T& details() {
    T* const made = Owned<T>::make().release();
    module.details.push_back(Owned<Details>(made));
    return instruction->details = made, *made;
  }

  void expect(bool supported) {
    if (!supported) unsupported();
  }
  [[noreturn]] void unsupported(const char* what = nullptr);
  [[noreturn]] void invalid(const char* why);

 private:
  struct Word {
    Text text;
    Type type;
  };
  struct Form {
    List<Word> words;
    const Opcode* opcode = nullptr;
    u32 flags = 0;
    u32 own_words = 0;  // a bit for each that is part of the opcode's name
  };

  const List<u64>& addresses;
  List<Form> forms;
  List<u32> constant_words;
  SortedMap constant_offsets[3];  // for lanes of 0, 4 and 8 bytes
  const FunctionText* text = nullptr;
  List<Operand> places;
  const Statement* statement = nullptr;
  const Form* form = nullptr;
  u32 taken_words = 0;
  u64 taken_operands = 0;

  const Form& form_of(u32 opcode);
  void bind_statement();
  void bind_or_refuse();
  [[noreturn]] void refuse(const char* kind, const char* message);
  const char* subject() const;
  Operand source(const Node& node, Type type, bool may_be_wider);
  Operand register_operand(const Node& node, Type type, bool may_be_wider);
  Operand constant(u64 value, Type type);
  Operand special(Special wanted, Type type);
  Operand variable_address(const Node& node, Type type);
};
