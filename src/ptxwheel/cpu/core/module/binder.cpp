// Finds each statement's opcode, and hands out its modifiers.
#include "module/binder.hpp"

#include "machine/machine.hpp"

void return_lanes(Warp&, const Instruction&, u32 lanes);

namespace {

const Opcode* const TABLES[] = {
    FLOAT_OPCODES,   INTEGER_OPCODES,  BITWISE_OPCODES, CONVERSION_OPCODES,    COMPARISON_OPCODES,
    MOVE_OPCODES,    LOAD_OPCODES,     ATOMIC_OPCODES,  CONTROL_OPCODES,       COLLECTIVE_OPCODES,
    BARRIER_OPCODES, MBARRIER_OPCODES, COPY_OPCODES,    TENSOR_OPCODES,        MATRIX_OPCODES,
    WGMMA_OPCODES,   WIDE_OPCODES,     MESSAGE_OPCODES, TENSOR_MEMORY_OPCODES, TENSOR_PRODUCT_OPCODES,
};

u32 flags_of(const Opcode* table) {
  for (const Opcode* each : {BITWISE_OPCODES, MOVE_OPCODES, WIDE_OPCODES})
    if (table == each) return PURE | MOVES_BITS;
  for (const Opcode* each : {FLOAT_OPCODES, INTEGER_OPCODES, CONVERSION_OPCODES, COMPARISON_OPCODES})
    if (table == each) return PURE;
  return 0;
}

// Only a pointer to a function, left by another kernel, can lead here.
void refuse_launch(Warp& w, const Instruction& i, u32 lanes) {
  w.fault("unsupported", first_lane(lanes), i.as<Refusal>().what.c_str());
}

Type type_named(const char* start, size_t length) {
  static const struct {
    const char* name;
    Type type;
  } NAMED[] = {
      {"pred", PRED},
      {"f16", {Kind::F16, 16}},
      {"bf16", {Kind::BF16, 16}},
      {"tf32", {Kind::TF32, 32}},
      {"f32", F32},
      {"f64", {Kind::F64, 64}},
      {"e4m3", {Kind::E4M3, 8}},
      {"e5m2", {Kind::E5M2, 8}},
      {"b1", {Kind::BITS, 1}},
      {"s4", {Kind::SIGNED, 4}},
      {"u4", {Kind::UNSIGNED, 4}},
  };
  const bool paired = length > 2 && !memcmp(start + length - 2, "x2", 2);
  const Text word(start, length - 2 * paired);
  Type type;
  for (const auto& [name, named] : NAMED)
    if (word == name) type = named;
  const Kind integer = *start == 'b' ? Kind::BITS : *start == 'u' ? Kind::UNSIGNED : Kind::SIGNED;
  if (*start == 'b' || *start == 'u' || *start == 's')
    for (const char* bits : {"8", "16", "32", "64"})
      if (!strcmp(word.c_str() + 1, bits)) type = {integer, u8(atoi(bits))};
  type.count += paired;
  return type.width() > 64 ? Type{} : type;
}

}  // namespace

Binder::Binder(const Image& image, Module& module, const List<u64>& addresses)
    : image(image), module(module), addresses(addresses), forms(image.strings.size()) {}

const Binder::Form& Binder::form_of(u32 opcode) {
  Form& made = forms[opcode];
  if (!made.words.empty()) return made;
  const char* const dotted = image.strings[opcode].c_str();
  bool has_float = false;
  for (const char* start = dotted;; ++start) {
    const size_t length = strcspn(start, ".");
    has_float |= made.words.push_back({Text(start, length), type_named(start, length)}).type.is_float();
    if (!*(start += length)) break;
  }
  // The longest name wins. Of two alike, such as `add`, the type decides.
  size_t longest = 0;
  for (const Opcode* table : TABLES)
    for (const Opcode* each = table; each->name && (has_float || table != FLOAT_OPCODES); ++each) {
      const size_t length = strlen(each->name);
      if (length <= longest || strncmp(dotted, each->name, length)) continue;
      if (dotted[length] && dotted[length] != '.') continue;
      longest = length, made.opcode = each, made.flags = flags_of(table), made.own_words = 1;
      for (const char* dot = each->name; (dot = strchr(dot + 1, '.'));)
        made.own_words = 2 * made.own_words + 1;
    }
  return made;
}

void Binder::bind_function(size_t index) {
  function = &module.functions[index], text = &image.functions[index];
  function->code.resize(text->statements.size() + 1);
  order_blocks(image, *text, *function);
  places = place_registers(image, *text, *function);
  watch_products(image, *text, module, places);

  Local<List<size_t>> first_operands;
  for (size_t at = 0; at < text->statements.size(); ++at) {
    statement = &text->statements[at], instruction = &function->code[at];
    first_operands.push_back(function->operands.size());
    bind_or_refuse();
    if (function->operands.size() - first_operands[at] > 0xFFFF) invalid("it has too many operands");
    instruction->count = function->operands.size() - first_operands[at];
  }
  for (size_t at = 0; at < text->statements.size(); ++at) {
    Instruction& each = function->code[at];
    each.operands = function->operands.data() + first_operands[at];
    each.needs_care = each.has(READS_CLOCK);
    for (int n = 0; n < each.count && !each.has(IS_WGMMA); ++n)
      each.needs_care |= each.operands[n].watched != 0;
  }

  // A function may end without `ret`.
  Instruction& last = function->code.back();
  last.run = return_lanes, last.opcode = module.opcodes.size();
  last.line = text->statements.empty() ? 0 : text->statements.back().line;
  module.opcodes.push_back(Text("ret"));
  for (Instruction& each : function->code)
    each.index = module.instructions.size(), module.instructions.push_back(&each);
  statement = nullptr;
  find_unwritten_reads(*function), find_steering(image, *text, *function, places);
  trace_pointers(image, *text, *function, addresses);
  if (function->is_kernel) return;
  for (i64 node : text->parameters) function->parameters.push_back(argument(image.nodes[node], true));
  for (i64 node : text->results) function->results.push_back(argument(image.nodes[node], false));
}

// What the device cannot run refuses only the kernels that reach it.
void Binder::bind_or_refuse() {
  const size_t first_operand = function->operands.size();
  const u32 flags_of_flow = exchange(instruction->flags, 0);  // opcodes compare their own flags as a whole
  if (Problem problem; attempt(problem, [&] { bind_statement(); })) {
    instruction->flags |= form->flags;
  } else if (strcmp(problem.kind, "unsupported")) {
    raise_problem(problem);
  } else {
    function->operands.resize(first_operand);
    instruction->flags = 0, instruction->run = refuse_launch, details<Refusal>().what = Text(problem.message);
    if (!function->refused) function->refused = instruction;
  }
  instruction->flags |= flags_of_flow;
}

void Binder::bind_statement() {
  form = &form_of(statement->opcode);
  instruction->line = statement->line, instruction->opcode = statement->opcode;
  if (operand_count() > 63) invalid("it has too many operands");
  taken_words = form->own_words, taken_operands = 0;
  if ((instruction->guarded = statement->guard >= 0))
    instruction->guard = register_operand(image.nodes[statement->guard], PRED, false);
  if (!form->opcode || form->words.size() > 31) unsupported();
  form->opcode->bind(*this);
  for (size_t index = 0; index < form->words.size(); ++index)
    if (!(taken_words >> index & 1))
      unsupported(formatted("the modifier .%s", form->words[index].text.c_str()));
  if (taken_operands != (u64(1) << operand_count()) - 1) invalid("it has too many operands");
}

const char* Binder::subject() const {
  return statement ? formatted("`%s`", image.strings[statement->opcode].c_str()) : function->name.c_str();
}

void Binder::refuse(const char* kind, const char* message) {
  Problem problem = make_problem(kind, message);
  problem.line = statement ? statement->line : 0;
  raise_problem(problem);
}

void Binder::unsupported(const char* what) {
  refuse("unsupported", what ? formatted("%s in %s", what, subject()) : subject());
}

void Binder::invalid(const char* why) {
  refuse("invalid", formatted("%s is not valid, as %s", subject(), why));
}

bool Binder::take(const char* word) { return choose({word}) == 0; }

int Binder::choose(Choices words) {
  FOR_LANES(index, ~taken_words & ((1u << form->words.size()) - 1))
    for (const char* const& word : words)
      if (form->words[index].text == word) return taken_words |= 1u << index, int(&word - words.begin());
  return -1;
}

int Binder::require(Choices words) {
  const int chosen = choose(words);
  expect(chosen >= 0);
  return chosen;
}

void Binder::ignore(Choices words) {
  while (choose(words) >= 0) {
  }
}

bool Binder::flag(const char* word, Flag flag) {
  if (!take(word)) return false;
  instruction->flags |= flag;
  return true;
}

Type Binder::optional_type() {
  for (size_t index = 0; index < form->words.size(); ++index)
    if (!(taken_words >> index & 1) && form->words[index].type.kind != Kind::NONE)
      return taken_words |= 1u << index, form->words[index].type;
  return {};
}

Type Binder::type() {
  const Type found = optional_type();
  expect(found.kind != Kind::NONE);
  return found;
}

bool Binder::rounding() {
  const int chosen = choose({"rn", "rz", "rm", "rp", "rna"});
  instruction->rounding = Rounding(max(chosen, 0));
  return chosen >= 0;
}

Space Binder::space() {
  const int chosen = choose({"global", "shared", "const", "local", "param", "shared::cluster", "shared::cta",
                             "param::entry", "param::func"});
  return chosen < 6 ? Space(chosen + 1) : chosen == 6 ? Space::SHARED : Space::PARAM;
}

int Binder::vector() { return 1 << (choose({"v2", "v4", "v8"}) + 1); }

void Binder::shape(int& m, int& n, int& k) {
  for (size_t index = 0; index < form->words.size(); ++index)
    if (int end = 0; sscanf(form->words[index].text.c_str(), "m%3dn%3dk%3d%n", &m, &n, &k, &end) == 3 &&
                     size_t(end) == form->words[index].text.size()) {
      taken_words |= 1u << index;
      return;
    }
  unsupported();
}

void Binder::ordering() {
  const int order = choose({"weak", "relaxed", "volatile", "acquire", "release", "acq_rel", "sc"});
  if (order >= 1) instruction->flags |= STRONG;
  if (order >= 2) instruction->flags |= order == 2 ? VOLATILE : ORDERS;
  if (choose({"cta", "cluster"}) >= 0) instruction->flags |= ONE_BLOCK;
  ignore({"gpu", "sys", "mmio"});
}

bool Binder::cache_hints() {
  ignore({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L1::evict_normal", "L1::evict_unchanged",
          "L1::evict_first", "L1::evict_last", "L1::no_allocate", "L2::evict_normal", "L2::evict_first",
          "L2::evict_last", "L2::64B", "L2::128B", "L2::256B"});
  return take("L2::cache_hint");
}
