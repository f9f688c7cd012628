// Branches, calls and exits.
#include "instructions/lanewise.hpp"
#include "machine/memory.hpp"

namespace {

struct Call : Details {
  List<Argument> arguments, results;
  SystemCall system = nullptr;
};

struct Targets : Details {
  List<const Instruction*> targets;
};

// Calls `visit(value, lanes)` for each value that the operand has among the lanes.
template <class Visit>
void for_each_value(Warp& w, Operand operand, u32 lanes, Visit visit) {
  while (lanes) {
    const u64 value = w.get(operand, first_lane(lanes));
    u32 same = 0;
    FOR_LANES(lane, lanes) same |= u32(w.get(operand, lane) == value) << lane;
    visit(value, same);
    lanes &= ~same;
  }
}

void branch(Warp& w, const Instruction& i, u32 lanes) { w.jump(lanes, &i + i.displacement); }

void branch_by_index(Warp& w, const Instruction& i, u32 lanes) {
  const auto& targets = i.as<Targets>().targets;
  for_each_value(w, i.operands[0], lanes, [&](u64 index, u32 same) {
    if (index >= targets.size())
      w.fault("bounds", first_lane(same), "the index is out of bounds in the table of branch targets");
    w.jump(same, targets[index]);
  });
}

const Instruction* target_of(Binder& b, const Node& node) {
  if (node.tag != Tag::LABEL) b.invalid("its target is not a label");
  return &b.function->code[node.value];
}

// An argument's bytes for one lane, in the frame that owns it.
u8* bytes_of(Warp& w, const Frame& frame, const Argument& argument, int lane, u32& size) {
  size = min(size, argument.in_memory ? argument.size : argument.operand.bytes);
  if (argument.in_memory) return w.local_memory(lane) + frame.local_start + argument.offset;
  u8* bank = argument.operand.bank == REGISTERS ? frame.registers.data() : w.banks[argument.operand.bank];
  return bank + argument.operand.offset + lane * argument.operand.bytes;
}

void pass(Warp& w, u32 lanes, const Frame& from, const List<Argument>& sources, Frame& to,
          const List<Argument>& targets) {
  for (size_t index = 0; index < min(sources.size(), targets.size()); ++index) {
    if (!targets[index].in_memory) to.undefined.define(targets[index].operand, lanes);
    FOR_LANES(lane, lanes) {
      u32 size = ~0u;
      const u8* source = bytes_of(w, from, sources[index], lane, size);
      u8* target = bytes_of(w, to, targets[index], lane, size);
      memmove(target, source, size);
      if (!targets[index].in_memory) continue;
      if (sources[index].in_memory) memmove(target + w.local_bytes, source + w.local_bytes, size);
      else memset(target + w.local_bytes, DEFINED, size);
    }
  }
}

void call_system(Warp& w, const Instruction& i, u32 lanes) {
  const Call& call = i.as<Call>();
  FOR_LANES(lane, lanes) {
    u64 arguments[5] = {};
    for (size_t index = 0; index < min<size_t>(call.arguments.size(), 5); ++index) {
      u32 size = 8;
      const u8* source = bytes_of(w, *w.frame, call.arguments[index], lane, size);
      memcpy(&arguments[index], source, size);
    }
    const u64 result = call.system(w, lane, arguments);
    for (const Argument& each : call.results) {
      u32 size = 8;
      u8* target = bytes_of(w, *w.frame, each, lane, size);
      memcpy(target, &result, size);
      if (each.in_memory) memset(target + w.local_bytes, DEFINED, size);
      else w.frame->undefined.define(each.operand, 1u << lane);
    }
  }
}

void call_function(Warp& w, const Instruction& i, u32 lanes) {
  const List<Function>& functions = w.launch->module.functions;
  for_each_value(w, i.operands[0], lanes, [&](u64 address, u32 same) {
    const u64 index = address - FUNCTION_BASE;
    if (index >= functions.size() || functions[index].code.empty() || functions[index].is_kernel)
      w.fault("bounds", first_lane(same),
              formatted("it calls %#llx, which is no function of this module", (unsigned long long)address));
    Frame* frame = w.new_frame(functions[index], same);
    pass(w, same, *w.frame, i.as<Call>().arguments, *frame, functions[index].parameters);
    w.divert({functions[index].code.data(), frame, same, Wait::NONE});
  });
  w.take_turn();
}

void bind_call(Binder& b) {
  b.ignore({"uni"});
  Call& call = b.details<Call>();
  size_t next = 0;
  if (b.operand(0).tag == Tag::LIST)
    for (const Node* node : b.elements(b.operand(next++))) call.results.push_back(b.argument(*node, true));
  const Node& callee = b.operand(next++);
  if (next < b.operand_count() && b.operand(next).tag == Tag::LIST)
    for (const Node* node : b.elements(b.operand(next++))) call.arguments.push_back(b.argument(*node, false));
  if (next < b.operand_count()) b.operand(next);  // an indirect call's prototype
  b.read(callee, B64);
  // Only arguments in memory pass on undefined bytes.
  for (const Argument& each : call.arguments)
    if (!each.in_memory) b.function->operands.push_back(each.operand);
  use(b, call_function);
  if (callee.tag != Tag::FUNCTION || b.image.functions[callee.value].defined) return;
  const Text& name = b.image.functions[callee.value].name;
  if (!(call.system = find_system_call(name)))
    b.unsupported(formatted("the external function %s", name.c_str()));
  use(b, call_system);
}

void bind_bare(Binder& b, Handler handler) { b.ignore({"uni"}), use(b, handler); }

void trap(Warp& w, const Instruction&, u32 lanes) {
  w.fault("trap", first_lane(lanes), "the kernel trapped");
}

}  // namespace

void return_lanes(Warp& w, const Instruction&, u32 lanes) {
  Frame& frame = *w.frame;
  if (!frame.caller) return w.exit(lanes);
  pass(w, lanes, frame, frame.function->results, *frame.caller, frame.call->as<Call>().results);
  frame.lanes &= ~lanes;
  w.divert({frame.call + 1, frame.caller, lanes, Wait::NONE});
}

const Opcode CONTROL_OPCODES[] = {
    {"bra",
     [](Binder& b) {
       b.instruction->displacement = target_of(b, b.operand(0)) - b.instruction;
       b.instruction->flags |= BRANCHES, bind_bare(b, branch);
     }},
    {"brx.idx",
     [](Binder& b) {
       Targets& table = b.details<Targets>();
       for (const Node* node : b.elements(b.operand(1))) table.targets.push_back(target_of(b, *node));
       b.read(size_t(0), B32), bind_bare(b, branch_by_index);
     }},
    {"call", bind_call},
    {"ret", [](Binder& b) { bind_bare(b, return_lanes); }},
    {"exit",
     [](Binder& b) { use(b, Handler([](Warp& w, const Instruction&, u32 lanes) { w.exit(lanes); })); }},
    {"trap", [](Binder& b) { use(b, trap); }},
    {"brkpt", [](Binder& b) { use(b, trap); }},
    {"nanosleep.u32", [](Binder& b) { b.read(size_t(0), B32), use(b, do_nothing); }},
    // Each launch ends before the next begins.
    {"griddepcontrol", [](Binder& b) { b.require({"wait", "launch_dependents"}), use(b, do_nothing); }},
    {},
};
