// The Binder's operands. Widths are checked here, since handlers trust them.
#include "module/binder.hpp"
#include "numbers.hpp"

namespace {

u8 lane_bytes(Type type) { return type.kind == Kind::PREDICATE ? 0 : type.width() > 32 ? 8 : 4; }

Operand operand_in(Bank bank, u32 offset, Type type) {
  return {offset, 0, bank, false, false, false, false, Role::CONTROL, lane_bytes(type)};
}

u64 literal_as(const Node& node, Type type) {
  if (type.kind == Kind::PREDICATE) return node.value != 0;
  const Kind own = node.tag == Tag::FLOAT32 ? Kind::F32 : Kind::F64;
  if (node.tag == Tag::INTEGER || !type.is_float() || type.count > 1 || own == type.kind) return node.value;
  return narrow(widen(node.value, own), type.kind);
}

}  // namespace

const Node& Binder::operand(size_t index) {
  if (index >= operand_count()) invalid("it has too few operands");
  taken_operands |= u64(1) << index;
  return image.nodes[statement->operands[index]];
}

const Node& Binder::part(const Node& node, size_t index) {
  if (index >= node.parts.size) invalid("an operand has too few parts");
  return image.nodes[node.parts[index]];
}

Nodes Binder::elements(const Node& node, int count) {
  static constexpr i64 ITSELF = 0;
  const Nodes found =
      node.tag == Tag::LIST ? Nodes{image.nodes.data(), node.parts} : Nodes{&node, {&ITSELF, 1}};
  if (count >= 0 && found.size() != size_t(count))
    invalid(formatted("a vector has %zu elements and needs %d", found.size(), count));
  return found;
}

Operand Binder::register_operand(const Node& node, Type type, bool may_be_wider) {
  if (node.tag != Tag::REGISTER) invalid("an operand must be a register");
  Operand place = places[node.value];
  const i64 bits = text->register_bits[node.value];
  if (bits < type.width() || (place.bytes != lane_bytes(type) && !(may_be_wider && lane_bytes(type))))
    invalid(formatted("a register has %d bits where %d are needed", int(bits), type.width()));
  if ((place.negated = node.extra) && place.bytes) invalid("only a predicate can be negated");
  return place;
}

Operand Binder::constant(u64 value, Type type) {
  const u8 bytes = lane_bytes(type);
  SortedMap& offsets = constant_offsets[bytes / 4];
  if (const auto* known = offsets.find(value)) return operand_in(CONSTANTS, known->value, type);
  const u32 offset = 4 * constant_words.size();
  offsets.insert(value, offset);
  for (int lane = 0; lane < LANES; ++lane) {
    constant_words.push_back(bytes ? value : -value);
    if (bytes == 8) constant_words.push_back(value >> 32);
  }
  return operand_in(CONSTANTS, offset, type);
}

void Binder::store_constants() {
  copy_n(constant_words.data(), constant_words.size(),
         reinterpret_cast<u32*>(module.constants.reserve(4 * constant_words.size())));
}

Operand Binder::special(Special wanted, Type type) {
  module.uses_reserved_shared |= wanted.is_reserved_memory;
  if (wanted.is_clock) instruction->flags |= READS_CLOCK;
  for (const Special& each : module.specials)
    if (each.value == wanted.value && each.argument == wanted.argument && each.addend == wanted.addend &&
        each.operand.bytes == lane_bytes(type))
      return each.operand;
  wanted.operand = operand_in(SPECIALS, module.special_bytes, type);
  module.special_bytes += 8 * LANES;
  module.specials.push_back(wanted);
  return wanted.operand;
}

Operand Binder::variable_address(const Node& node, Type type) {
  const Space space = image.variables[node.value].space;
  const u64 address = addresses[node.value] + node.extra;
  if (space == Space::SHARED) return special({shared_variable_address, node.value, node.extra}, type);
  if (space != Space::LOCAL) return constant(address, type);
  for (const LocalAddress& each : function->local_addresses)
    if (each.offset == address && each.operand.bytes == lane_bytes(type)) return each.operand;
  function->local_addresses.push_back({operand_in(REGISTERS, function->register_bytes, type), address});
  function->register_bytes += 8 * LANES;
  return function->local_addresses.back().operand;
}

Operand Binder::source(const Node& node, Type type, bool may_be_wider) {
  switch (node.tag) {
    case Tag::INTEGER:
    case Tag::FLOAT32:
    case Tag::FLOAT64:
      return constant(literal_as(node, type), type);
    case Tag::VARIABLE:
      return variable_address(node, type);
    case Tag::FUNCTION:
      return constant(FUNCTION_BASE + node.value, type);
    case Tag::SPECIAL:
      if (Special found{}; find_special(image.strings[node.value], found)) return special(found, type);
      unsupported(formatted("the special or undeclared register %s", image.strings[node.value].c_str()));
    case Tag::LIST:
      if (node.parts.size == 1 && part(node, 0).tag != Tag::LIST)
        return source(part(node, 0), type, may_be_wider);
      [[fallthrough]];
    default:
      return register_operand(node, type, may_be_wider);
  }
}

void Binder::read(const Node& node, Type type, bool may_be_wider) {
  const Operand found = source(node, type, may_be_wider);
  function->operands.push_back(found);
}

void Binder::carry(const Node& node, Type type, bool may_be_wider) {
  read(node, type, may_be_wider);
  function->operands.back().role = Role::DATA;
}

void Binder::read_constant(u64 value, Type type) { function->operands.push_back(constant(value, type)); }

void Binder::write(const Node& node, Type type, bool may_be_wider) {
  const Node& only = *elements(node, 1)[0];
  if (only.tag == Tag::SINK) return write_nowhere(type);
  if (only.tag == Tag::SPECIAL)
    invalid(formatted("%s is not a declared register", image.strings[only.value].c_str()));
  function->operands.push_back(register_operand(only, type, may_be_wider));
  function->operands.back().written = true;
}

void Binder::write_nowhere(Type type) { function->operands.push_back(operand_in(REGISTERS, 0, type)); }

void Binder::write_pair(size_t index, Type type) {
  const Node& node = operand(index);
  if (node.tag == Tag::PAIR) write(part(node, 0), type), write(part(node, 1), PRED);
  else write(node, type), write_nowhere(PRED);
}

void Binder::operands(Type result, std::initializer_list<Type> sources) {
  write(size_t(0), result);
  size_t index = 1;
  for (Type each : sources) read(index++, each);
}

i64 Binder::address(const Node& node) {
  if (node.tag != Tag::ADDRESS) invalid("an address must be in square brackets");
  const Node& base = part(node, 0);
  read(base, base.tag == Tag::REGISTER ? B32 : B64, base.tag == Tag::REGISTER);
  function->operands.back().role = Role::POINTER;
  // A variable's name stands for its generic address where no state space is given.
  const bool windowed = base.tag == Tag::VARIABLE && image.variables[base.value].space != Space::GLOBAL;
  return node.extra + (windowed ? WINDOW : 0);
}

i64 Binder::immediate(size_t index, i64 least, i64 most) {
  const Node& node = operand(index);
  if (node.tag != Tag::INTEGER || node.value < least || node.value > most)
    invalid(formatted("operand %zu must be a number from %lld to %lld", index + 1, (long long)least,
                      (long long)most));
  return node.value;
}

Argument Binder::argument(const Node& node, bool written) {
  if (node.tag == Tag::VARIABLE && image.variables[node.value].space == Space::LOCAL)
    return {true, u32(addresses[node.value]), u32(image.variables[node.value].size)};
  const Type type = node.tag != Tag::REGISTER ? B64 : Type{Kind::BITS, u8(text->register_bits[node.value])};
  return {false, 0, 8, written ? register_operand(node, type, false) : source(node, type, false)};
}
