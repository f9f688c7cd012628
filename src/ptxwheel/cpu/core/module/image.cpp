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

  Bytes bytes() {
    const size_t size = number();
    return {reinterpret_cast<const char*>(exchange(next, next + (size + 7) / 8)), size};
  }

  Text text() {
    const Bytes characters = bytes();
    return Text(characters.data, characters.size);
  }
};

}  // namespace

Image::Image(const i64* words) {
  Reader in{words};
  strings.resize(in.number());
  for (Text& text : strings) text = in.text();
  nodes.resize(in.number());
  for (Node& node : nodes) node = {Tag(in.number()), in.number(), in.number(), in.words()};

  variables.resize(in.number());
  for (Variable& variable : variables) {
    variable.name = in.text();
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
    function.name = in.text();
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

void Image::for_leaves(i64 index, const void* context, void (*visit)(const void*, const Node&)) const {
  const Node& node = nodes[index];
  if (node.tag < Tag::LIST) return visit(context, node);
  // A table of branch targets may name itself, so only its labels count.
  for (i64 part : node.parts)
    if (node.tag != Tag::LIST || nodes[part].tag < Tag::LIST) for_leaves(part, context, visit);
}
