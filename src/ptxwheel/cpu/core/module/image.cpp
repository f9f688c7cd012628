// Reads what decoder/image.py wrote. The cache has checked that the words are whole.
#include "module/image.hpp"

namespace {

struct Reader {
  const i64* next;

  i64 number() { return *next++; }

  Words words() {
    const size_t size = number();
    next += size;
    return {next - size, size};
  }

  std::string bytes() {
    const size_t size = number();
    std::string text(reinterpret_cast<const char*>(next), size);
    next += (size + 7) / 8;
    return text;
  }
};

}  // namespace

Image::Image(const i64* words) {
  Reader in{words};
  strings.resize(in.number());
  for (std::string& text : strings) text = in.bytes();
  nodes.resize(in.number());
  for (Node& node : nodes) node = {Tag(in.number()), in.number(), in.number(), in.words()};

  variables.resize(in.number());
  for (Variable& variable : variables) {
    variable.name = in.bytes();
    variable.space = Space(in.number());
    variable.size = in.number(), variable.alignment = in.number();
    variable.function = in.number(), variable.dynamic = in.number();
    variable.initial = in.bytes();
    variable.relocations.resize(in.number());
    for (Relocation& each : variable.relocations)
      each = {in.number(), in.number(), in.number(), in.number(), in.number()};
  }

  functions.resize(in.number());
  for (FunctionText& function : functions) {
    function.name = in.bytes();
    function.is_kernel = in.number(), function.defined = in.number();
    function.bounds.most_threads = in.number();
    for (u32& size : function.bounds.required_block) size = in.number();
    for (u32& size : function.bounds.required_cluster) size = in.number();
    function.parameters = in.words(), function.results = in.words(), function.register_bits = in.words();
    function.statements.resize(in.number());
    for (Statement& each : function.statements)
      each = {u32(in.number()), u32(in.number()), in.number(), in.words()};
  }
}
