// Lays out a module's variables, and binds its functions.
#include "module/binder.hpp"

namespace {

// Keeps an access just past a variable from landing in the next.
constexpr u64 GAP_BETWEEN_GLOBALS = 256;

u64 place(u64& end, const Variable& variable) {
  end = round_up(end, variable.alignment) + variable.size;
  return end - variable.size;
}

[[noreturn]] void too_large(const Text& name) {
  raise_problem(make_problem("invalid", formatted("%s does not fit in its state space", name.c_str())));
}

// Each variable's address in its own space. Local ones count from their frame, and shared ones come later.
void lay_out(const Image& image, Module& module, List<u64>& addresses) {
  u64 global_bytes = 0;
  for (const Variable& variable : image.variables) {
    u64 unused = 0, *end = &unused;
    if (variable.space == Space::GLOBAL) end = &(global_bytes += GAP_BETWEEN_GLOBALS);
    if (variable.space == Space::CONST) end = &module.constant_space_bytes;
    if (variable.space == Space::LOCAL) end = &module.functions[variable.function].local_bytes;
    if (variable.space == Space::PARAM) end = &module.functions[variable.function].parameter_bytes;
    addresses.push_back(place(*end, variable));
    if (variable.space != Space::GLOBAL && *end > 1 << 20) too_large(variable.name);
  }
  module.globals.reserve(global_bytes), module.constant_space.reserve(module.constant_space_bytes);
  for (size_t index = 0; index < addresses.size(); ++index) {
    const Variable& variable = image.variables[index];
    u64& address = addresses[index];
    if (variable.space == Space::PARAM) address += PARAM_BASE;
    if (variable.space != Space::GLOBAL && variable.space != Space::CONST) continue;
    u8* data = (variable.space == Space::GLOBAL ? module.globals : module.constant_space).data() + address;
    address = variable.space == Space::GLOBAL ? u64(data) : address + CONST_BASE;
    if (variable.space == Space::GLOBAL) module.regions.push_back({address, address + variable.size, true});
    module.variables.push_back({Text(variable.name.c_str()), data, variable.size});
    memcpy(data, variable.initial.data, variable.initial.size);
  }
}

void relocate(const Image& image, Module& module, const List<u64>& addresses) {
  auto stored = module.variables.begin();
  for (const Variable& variable : image.variables) {
    if (variable.space != Space::GLOBAL && variable.space != Space::CONST) continue;
    for (const Relocation& each : variable.relocations) {
      const Node& node = image.nodes[each.node];
      const Space space = node.tag == Tag::VARIABLE ? image.variables[node.value].space : Space::GENERIC;
      if (node.tag != Tag::FUNCTION && space != Space::GLOBAL && space != Space::CONST)
        raise_problem(make_problem(
            "unsupported", formatted("the address in the initial value of %s", variable.name.c_str())));
      u64 address =
          node.tag == Tag::FUNCTION ? FUNCTION_BASE + node.value : addresses[node.value] + node.extra;
      if (each.generic && space == Space::CONST) address |= WINDOW;
      address >>= 8 * each.first_byte;
      memcpy(stored->data + each.offset, &address, each.size);
    }
    ++stored;
  }
}

// Only the variables that a kernel can reach take room in its blocks, and only such functions can refuse it.
void link_kernel(const Image& image, Module& module, size_t kernel) {
  Function& function = module.functions[kernel];
  Local<List<bool>> reached(image.functions.size()), used(image.variables.size());
  Local<List<size_t>> waiting;
  const auto reach = [&](size_t index) {
    if (!reached[index]) reached[index] = true, waiting.push_back(index);
  };
  const auto note = [&](const Node& node) {
    if (node.tag == Tag::FUNCTION) reach(node.value);
    if (node.tag != Tag::VARIABLE || used[node.value]) return;
    used[node.value] = true;
    for (const Relocation& each : image.variables[node.value].relocations)
      if (image.nodes[each.node].tag == Tag::FUNCTION) reach(image.nodes[each.node].value);
  };
  for (reach(kernel); !waiting.empty();) {
    const FunctionText& text = image.functions[waiting.back()];
    if (!function.refused) function.refused = module.functions[waiting.back()].refused;
    waiting.pop_back();
    for (const Statement& statement : text.statements)
      for (i64 operand : statement.operands) image.for_leaves(operand, note);
  }

  u64 end = SHARED_BASE, dynamic_alignment = 16;
  function.shared_offsets.resize(used.size());
  for (size_t index = 0; index < used.size(); ++index) {
    const Variable& variable = image.variables[index];
    if (!used[index] || variable.space != Space::SHARED) continue;
    if (variable.dynamic) dynamic_alignment = max(dynamic_alignment, variable.alignment);
    else function.shared_offsets[index] = place(end, variable);
    if (end > 1 << RANK_SHIFT) too_large(variable.name);
  }
  for (size_t index = 0; index < used.size(); ++index)
    if (used[index] && image.variables[index].dynamic)
      function.shared_offsets[index] = end = round_up(end, dynamic_alignment);
  function.static_shared = end - SHARED_BASE;
}

}  // namespace

Problem Function::refusal() const {
  Problem problem = make_problem("unsupported", refused->as<Refusal>().what.c_str());
  return problem.line = refused->line, problem;
}

void Module::load(const Image& image) {
  for (const Text& each : image.strings) opcodes.push_back(Text(each.c_str()));
  for (const Variable& each : image.variables) {
    if (each.space == Space::SHARED && !each.dynamic)
      shared_variables.push_back({Space::SHARED, u32(variable_names.size()), 0, each.size});
    variable_names.push_back(Text(each.name.c_str()));
  }
  functions.resize(image.functions.size());
  for (size_t index = 0; index < functions.size(); ++index) {
    const FunctionText& text = image.functions[index];
    functions[index].name = Text(text.name.c_str()), functions[index].is_kernel = text.is_kernel;
    functions[index].bounds = text.bounds;
  }
  Local<List<u64>> addresses;
  lay_out(image, *this, addresses);
  relocate(image, *this, addresses);
  Local<Binder> binder(image, *this, addresses);
  for (size_t index = 0; index < functions.size(); ++index)
    if (image.functions[index].defined) binder.bind_function(index);
  const Function* refused = nullptr;
  bool can_run = false;
  for (size_t index = 0; index < functions.size(); ++index) {
    if (!image.functions[index].defined || !functions[index].is_kernel) continue;
    link_kernel(image, *this, index);
    can_run |= !functions[index].refused;
    if (!refused && functions[index].refused) refused = &functions[index];
  }
  if (refused && !can_run) raise_problem(refused->refusal());
  binder.store_constants();
}
