// Works out which variable or argument each address derives from, so that an overrun into a neighbour is a
// fault although the neighbour is valid memory. An address with any doubt about it is left alone.
#include "module/module.hpp"

namespace {

struct Roots : Object {
  bool doubtful;

  // Returns whether it has grown.
  bool add(const Roots& others) {
    const u32 before = count + doubtful + has_wide_offset;
    doubtful |= others.doubtful, has_wide_offset |= others.has_wide_offset;
    for (const Root* root = others.roots; root != others.roots + others.count; ++root)
      if (all_of(roots, roots + count, [&](const Root& own) { return !is_same(own, *root); })) {
        if (count == count_of(roots)) doubtful = true;
        else roots[count++] = *root;
      }
    return count + doubtful + has_wide_offset != before;
  }

  static bool is_same(const Root& a, const Root& b) {
    return a.variable == b.variable && a.begin == b.begin && a.end == b.end;
  }
};

// One way in which a register gets its value: as a sum or mask of two operands, as a copy of one, or
// otherwise.
struct Definition {
  i64 target;
  const Node* sources[2];
  bool is_number, is_part;  // it scales its sources; it is the product of a multiply-add
};

class Tracer {
 public:
  Tracer(const Image& image, const FunctionText& text, const List<u64>& addresses)
      : image(image),
        text(text),
        addresses(addresses),
        known(text.register_bits.size),
        only_writer(known.size()),
        writes(known.size()) {
    for (const Statement& statement : text.statements) note_writer(statement);
    for (const Statement& statement : text.statements)
      if (const Node* frame = frame_of(statement, false))
        frame_parts.push_back(addresses[frame->value] + operand(statement, 2).value);
    for (const Statement& statement : text.statements)
      if (image.has_result(statement)) note_definitions(statement);
    for (i64 each : text.parameters)
      if (image.nodes[each].tag == Tag::REGISTER) known[image.nodes[each].value].doubtful = true;
    propagate();
    // A register that is sometimes a number of unknown descent could then point anywhere.
    for (const Definition& each : definitions)
      if (known[each.target].count && !is_explained(each)) known[each.target].doubtful = true;
    propagate();
  }

  Roots roots_of(const Node* node) const {
    if (node && node->tag == Tag::REGISTER) return known[node->value];
    if (!node || node->tag != Tag::VARIABLE || image.variables[node->value].space == Space::PARAM) return {};
    const Variable& variable = image.variables[node->value];
    const u64 begin = addresses[node->value];
    return {{1,
             {{variable.space, u32(node->value), begin,
               variable.dynamic ? SPACE_BYTES : begin + variable.size}}}};
  }

  // The pointer that lies at this address, if that is a fixed place among the function's parameters.
  Roots argument_at(const Node& address) const {
    u64 offset = address.extra;
    const Node* parameter =
        address.tag == Tag::ADDRESS ? variable_behind(&image.nodes[address.parts[0]], 8, &offset) : nullptr;
    const auto is_other = [&](i64 own) {
      return image.nodes[own].tag != Tag::VARIABLE || image.nodes[own].value != parameter->value;
    };
    if (!parameter || all_of(text.parameters.begin(), text.parameters.end(), is_other)) return {};
    if (!text.is_kernel)
      return {{1,
               {{Space::GENERIC, u32(parameter->value),
                 addresses[parameter->value] + parameter->extra + offset}}}};
    return {{1,
             {{Space::PARAM, u32(parameter->value),
               addresses[parameter->value] - PARAM_BASE + parameter->extra + offset}}}};
  }

 private:
  const Image& image;
  const FunctionText& text;
  const List<u64>& addresses;
  List<Roots> known;
  List<const Statement*> only_writer;  // of each register that is written once
  List<u32> writes;
  List<Definition> definitions;
  List<u64> frame_parts;  // where each starts

  const Node& operand(const Statement& statement, size_t index) const {
    return image.nodes[statement.operands[index]];
  }

  bool is(const Statement& statement, std::initializer_list<const char*> prefixes) const {
    return !all_of(prefixes.begin(), prefixes.end(),
                   [&](const char* each) { return !image.starts_with(statement, each); });
  }

  void note_writer(const Statement& statement) {
    if (image.has_result(statement))
      image.for_leaves(statement.operands[0], [&](const Node& node) {
        if (node.tag == Tag::REGISTER) only_writer[node.value] = writes[node.value]++ ? nullptr : &statement;
      });
  }

  // The variable whose address the operand is, by at most that many steps. With `offset` they may add to it.
  const Node* variable_behind(const Node* node, int steps, u64* offset = nullptr) const {
    for (; node->tag == Tag::REGISTER && steps && only_writer[node->value]; --steps) {
      const Statement& writer = *only_writer[node->value];
      const bool adds = offset && writer.operands.size == 3 && is(writer, {"add."}) &&
                        operand(writer, 2).tag == Tag::INTEGER;
      if (operand(writer, 0).tag != Tag::REGISTER || !(adds || is(writer, {"mov.", "cvta."}))) break;
      if (adds) *offset += operand(writer, 2).value;
      node = &operand(writer, 1);
    }
    return node->tag == Tag::VARIABLE ? node : nullptr;
  }

  // Compilers keep all of a function's arrays in one variable, and take each one's address by adding its
  // offset to that. The generic form of the address is also used for places within them.
  const Node* frame_of(const Statement& statement, bool may_be_generic) const {
    if (statement.operands.size != 3 || !is(statement, {"add."}) || operand(statement, 2).tag != Tag::INTEGER)
      return nullptr;
    const Node* frame = variable_behind(&operand(statement, 1), 1 + may_be_generic);
    return frame && image.variables[frame->value].name.starts_with("__local_depot") ? frame : nullptr;
  }

  void note_frame_part(const Statement& statement, const Node& frame) {
    Roots part = roots_of(&frame);
    const u64 address = addresses[frame.value] + operand(statement, 2).value;
    Root& root = part.roots[0];
    for (u64 start : frame_parts)
      if (start <= address) root.begin = max(root.begin, start);
      else root.end = min(root.end, start);
    known[operand(statement, 0).value].add(part);
  }

  // Any 64-bit argument may be a pointer. Each launch finds out which are.
  bool note_arguments(const Statement& statement) {
    if (!is(statement, {"ld.param."}) || !strstr(image.strings[statement.opcode].c_str(), "64")) return false;
    Roots argument = argument_at(operand(statement, 1));
    if (!argument.count) return false;
    image.for_leaves(statement.operands[0], [&](const Node& node) {
      if (node.tag == Tag::REGISTER) known[node.value].add(argument);
      argument.roots[0].begin += 8;
    });
    return true;
  }

  void note_definitions(const Statement& statement) {
    const Node& target = operand(statement, 0);
    const size_t count = statement.operands.size;
    const auto define = [&](size_t first, size_t second = 0) {
      definitions.push_back(
          {target.value, {&operand(statement, first), second ? &operand(statement, second) : nullptr}});
    };
    if (note_arguments(statement)) return;
    if (target.tag == Tag::REGISTER && operand(statement, 1).tag != Tag::LIST) {
      if (const Node* frame = frame_of(statement, true)) return note_frame_part(statement, *frame);
      if (is(statement, {"mov.", "cvta.", "cvt.u", "cvt.s", "neg.", "not."})) return define(1);
      if (count == 3 && is(statement, {"add.", "sub.", "and.", "or.", "xor.", "min.", "max."}))
        return define(1, 2);
      if (count == 4 && is(statement, {"selp."})) return define(1), define(2);
      if (count >= 3 && is(statement, {"mad.", "mul.", "shl.", "shr.", "div.", "rem.", "bfe."})) {
        define(1, 2), definitions.back().is_number = true;
        if (count == 4 && is(statement, {"mad."}))
          define(3), definitions[definitions.size() - 2].is_part = true;
        return;
      }
    }
    // Whatever else gives 64 bits could be bringing a pointer.
    image.for_leaves(statement.operands[0], [&](const Node& node) {
      if (node.tag != Tag::REGISTER) return;
      definitions.push_back({node.value});
      known[node.value].doubtful |= text.register_bits[node.value] == 64 && !is_narrow_load(statement);
    });
  }

  bool is_narrow_load(const Statement& statement) const {
    return is(statement, {"ld."}) && !strstr(image.strings[statement.opcode].c_str(), "64");
  }

  bool is_explained(const Definition& each) const {
    const bool is_null = each.sources[0] && !each.sources[1] && each.sources[0]->tag == Tag::INTEGER;
    return each.is_number ? each.is_part
                          : is_null || roots_of(each.sources[0]).count || roots_of(each.sources[1]).count;
  }

  static Roots as_number(const Roots& scaled) {
    Roots number{};
    number.has_wide_offset =
        scaled.has_wide_offset || scaled.doubtful ||
        (scaled.count && (scaled.roots[0].space == Space::PARAM || scaled.roots[0].space == Space::GENERIC));
    return number;
  }

  void propagate() {
    // The text is nearly in the order of execution, so a few passes do, unless it was made to be slow.
    bool grew = true;
    for (int pass = 0; pass < 32 && exchange(grew, false); ++pass)
      for (const Definition& each : definitions)
        for (const Node* source : each.sources)
          if (source)
            grew |= known[each.target].add(each.is_number ? as_number(roots_of(source)) : roots_of(source));
    for (Roots& each : known) each.doubtful |= grew;
  }
};

// `if (x > *best) atomicMax(best, x)` reads a value that may be stale, and is right all the same.
void find_atomics_seeds(const Image& image, const FunctionText& text, Function& function) {
  SortedMap updated;
  for (size_t at = text.statements.size(); at--;) {
    const Statement& statement = text.statements[at];
    const char* opcode = image.strings[statement.opcode].c_str();
    const bool loads = image.starts_with(statement, "ld."), reduces = image.starts_with(statement, "red.");
    const bool settles =
        (reduces || image.starts_with(statement, "atom.")) &&
        (strstr(opcode, ".min") || strstr(opcode, ".max") || strstr(opcode, ".or") || strstr(opcode, ".and"));
    if (!(loads || settles) || statement.operands.size < 2) continue;
    const Node& address = image.nodes[statement.operands[!reduces]];
    if (address.tag != Tag::ADDRESS) continue;
    const Node& base = image.nodes[address.parts[0]];
    const u64 key = u64(base.tag) << 60 | base.value << 32 | u32(base.extra + address.extra);
    if (updated.find(key)) function.code[at].flags |= loads ? SEEDS_ATOMIC : 0;
    else if (settles) updated.insert(key, 0);
  }
}

void find_written_objects(const Image& image, const FunctionText& text, Function& function) {
  for (size_t at = 0; at < text.statements.size(); ++at) {
    const Statement& statement = text.statements[at];
    const Instruction& instruction = function.code[at];
    const auto is = [&](const char* prefix) { return image.starts_with(statement, prefix); };
    const bool is_unknown = is("call") || is("tensormap.");
    const bool writes = is("st.") || is("atom.") || is("red.") || is("wmma.store") ||
                        (is("cp.") && instruction.space == Space::GLOBAL);
    if (!is_unknown && (!writes || instruction.space > Space::GLOBAL)) continue;
    const u16 object = is_unknown ? 0 : instruction.objects[0];
    if (function.written_objects.empty() || function.written_objects.back() != object)
      function.written_objects.push_back(object);
  }
}

}  // namespace

void trace_pointers(const Image& image, const FunctionText& text, Function& function,
                    const List<u64>& addresses) {
  find_atomics_seeds(image, text, function);
  const Local<Tracer> tracer(image, text, addresses);
  for (size_t at = 0; at < text.statements.size(); ++at) {
    size_t seen = 0;
    for (i64 operand : text.statements[at].operands) {
      const Node& node = image.nodes[operand];
      if (node.tag != Tag::ADDRESS || ++seen > count_of(function.code[at].objects)) continue;
      // Here a tensor map starts with its tensor's address.
      const Roots roots =
          node.parts.size > 1 ? tracer.argument_at(node) : tracer.roots_of(&image.nodes[node.parts[0]]);
      if (roots.doubtful || !roots.count) continue;
      // Neighbouring accesses mostly share their roots.
      size_t number = function.objects.size();
      const size_t oldest = number - min<size_t>(number, 32);
      while (number > oldest && (function.objects[number - 1].count != roots.count ||
                                 function.objects[number - 1].has_wide_offset != roots.has_wide_offset ||
                                 Roots{function.objects[number - 1]}.add(roots)))
        --number;
      if (number == oldest) function.objects.push_back(roots), number = function.objects.size();
      function.code[at].objects[seen - 1] = number <= 0xFFFF ? number : 0;
    }
  }
  find_written_objects(image, text, function);
}
