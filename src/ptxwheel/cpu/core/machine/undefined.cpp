#include "machine/machine.hpp"

namespace {

constexpr u32 MOST_OPERANDS = 32, WIDEST_REGISTER = 8 * LANES;

u64 bits_of_lane(const u8* bytes, Operand operand, int lane) {
  return operand.bytes == 4 ? reinterpret_cast<const u32*>(bytes)[lane]
         : operand.bytes    ? reinterpret_cast<const u64*>(bytes)[lane]
                            : has_lane(*reinterpret_cast<const u32*>(bytes), lane);
}

// No instruction has a rule of its own. Each is run with other values in place of the undefined bits: zeros,
// NaN or -1, and large numbers of both signs, which differ between sources so that they do not cancel.
constexpr u8 TRIALS[][2] = {{0, 0}, {0xFF, 0xFF}, {0x7B, 0}, {0, 0x7B}, {0xFB, 0xFB}};

// In arithmetic, a bit affects all those above it in its element.
u64 spread_upwards(u64 bits, Type type) {
  if (type.count == 1) return bits | -bits;
  u64 spread = 0;
  for (int shift = 0; shift < type.width(); shift += type.bits)
    spread |= low_bits(bits >> shift | -(bits >> shift), type.bits) << shift;
  return spread;
}

void run_pure(Warp& w, const Instruction& i, u32 lanes) {
  if (i.has(ALIGNED) && lanes != ALL_LANES) return i.run(w, i, lanes);  // it only waits for the others
  UndefinedBits& undefined = w.frame->undefined;
  // Compilers copy a variable round a loop before anything has set it.
  if (i.has(COPIES_REGISTERS) && i.count == 2 && lanes == ALL_LANES && i.operands[0].written &&
      i.operands[0].bytes)
    return undefined.copy(i.operands[0], i.operands[1]), i.run(w, i, lanes);
  Unknown sources[MOST_OPERANDS];
  int count = 0;
  for (const Operand* each = i.operands; each != i.operands + i.count; ++each) {
    u8* const values = w.lanes_of<u8>(*each);
    if (each->written || !(undefined.lanes_in(*each) & lanes) ||
        !all_of(sources, sources + count, [&](const Unknown& other) { return other.values != values; }))
      continue;
    Mark mark = undefined.mark_of(*each);
    if (!each->bytes) mark.origin |= COMPUTED;
    sources[count++] = {values, undefined.shadow(*each), each->size(), mark};
  }
  // An exclusive scan is the inclusive one less the lane's own input, whatever that was.
  const bool cancels = i.has(CANCELS) && count == 2 && sources[0].mark.origin & COMPUTED;
  const u32 cancelled =
      cancels ? undefined.lanes_in(i.operands[1]) & undefined.lanes_in(i.operands[2]) & lanes : 0;
  run_in_trials(w, i, lanes, i.run, sources, count);
  if (cancelled) undefined.define(i.operands[0], cancelled);
}

}  // namespace

void UndefinedBits::reset(const Function& function) {
  this->function = &function;
  const u32 words = function.register_bytes / 128 + 1;
  fill_n(marked_places.reserve(words), words, 0);
  if (exchange(filter, 0)) fill_n(in_filter, count_of(in_filter), 0);
  shadows.reserve(function.register_bytes), marks.reserve(function.register_bytes / 4);
  for (Operand each : function.read_unwritten)
    memset(shadow(each), 0xFF, each.size()), set_mark(each, {REGISTER});
}

u64 UndefinedBits::bits(Operand operand, int lane) const {
  return mark_of(operand) ? bits_of_lane(shadow(operand), operand, lane) : 0;
}

u32 UndefinedBits::lanes_in_shadow(Operand operand) const {
  const u32* words = reinterpret_cast<const u32*>(shadow(operand));
  if (!operand.bytes) return *words;
  u32 lanes = 0;
  if (operand.bytes == 4)
    for (u32 lane = 0; lane < LANES; ++lane) lanes |= u32(words[lane] != 0) << lane;
  else
    for (u32 lane = 0; lane < LANES; ++lane)
      lanes |= u32((words[2 * lane] | words[2 * lane + 1]) != 0) << lane;
  return lanes;
}

void UndefinedBits::set(Operand operand, u32 lanes, const LaneBits& bits, Mark mark) {
  if (!operand.offset) return;  // the sink
  u32* const words = reinterpret_cast<u32*>(shadow(operand));
  if (!is_marked(operand)) memset(words, 0, operand.size());
  u64 any = 0;
  FOR_LANES(lane, lanes)
    if (operand.bytes == 8) any |= reinterpret_cast<u64*>(words)[lane] = bits[lane];
    else if (operand.bytes) any |= words[lane] = bits[lane];
    else *words = (*words & ~(1u << lane)) | (bits[lane] & 1) << lane, any |= bits[lane] & 1;
  if (any || !lanes_in_shadow(operand)) set_mark(operand, any ? mark : Mark{});
}

void UndefinedBits::set_mark(Operand operand, Mark mark) {
  marks[operand.offset / 4] = mark;
  if (is_marked(operand) == bool(mark)) return;
  marked_places[operand.offset / 128] ^= 1u << operand.offset / 4 % 32;
  const int bit = function->filter_bits[operand.offset / 4];
  in_filter[bit] += mark ? 1 : -1;
  filter = (filter & ~(u64(1) << bit)) | u64(in_filter[bit] != 0) << bit;
}

void UndefinedBits::define(Operand operand, u32 lanes) {
  static const LaneBits NONE = {};
  if (!is_marked(operand)) return;
  if (lanes == ALL_LANES) set_mark(operand, {});
  else set(operand, lanes, NONE, {});
}

void UndefinedBits::copy(Operand target, Operand source) {
  if (is_marked(source)) memmove(shadow(target), shadow(source), target.size());
  set_mark(target, mark_of(source));
}

void run_in_trials(Warp& w, const Instruction& i, u32 lanes, Handler compute, const Unknown* sources,
                   int count) {
  UndefinedBits& undefined = w.frame->undefined;
  Operand results[MOST_OPERANDS];
  int result_count = 0;
  for (int index = 0; index < i.count; ++index)
    if (i.operands[index].written) results[result_count++] = i.operands[index];
  if (!count) {
    compute(w, i, lanes);
    for (int index = 0; index < result_count; ++index) undefined.define(results[index], lanes);
    return;
  }

  using Bytes = u8[MOST_OPERANDS][WIDEST_REGISTER];
  alignas(64) Bytes given, before, first, differences;
  Mark mark{};
  for (int index = 0; index < count; ++index)
    memcpy(given[index], sources[index].values, sources[index].bytes), mark.join(sources[index].mark);
  for (int index = 0; index < result_count; ++index)
    memcpy(before[index], w.lanes_of<u8>(results[index]), results[index].size());
  if (!mark.instruction) mark = Mark::at(i, mark.origin);
  if (!i.has(MOVES_BITS)) mark.origin |= COMPUTED;

  // A comparison gets one more trial, in which its two sides are as equal as they can be.
  const int trials = !(mark.origin & COMPUTED) && count == 1 ? 2 : count_of(TRIALS) + i.has(COMPARES);
  const u32 carry = w.carry;
  for (int trial = 0; trial < trials; ++trial) {
    for (int index = 0; index < count; ++index) {
      const Unknown& source = sources[index];
      alignas(64) u8 others[WIDEST_REGISTER];
      if (trial < int(count_of(TRIALS))) {
        const u8 byte = TRIALS[trial][index % 2];
        memset(others, source.bytes == 4 && byte ? 0xFF : byte, source.bytes);
      } else {
        const u8 *left = w.lanes_of<u8>(i.operands[2]), *right = w.lanes_of<u8>(i.operands[3]);
        memcpy(others, source.values == left ? right : left, source.bytes);
      }
      for (u32 at = 0; at < source.bytes; ++at)
        source.values[at] = (given[index][at] & ~source.bits[at]) | (others[at] & source.bits[at]);
    }
    compute(w, i, lanes);
    for (int index = 0; index < result_count; ++index) {
      u8* const values = w.lanes_of<u8>(results[index]);
      const u32 bytes = results[index].size();
      if (!trial) memcpy(first[index], values, bytes), memset(differences[index], 0, bytes);
      for (u32 at = 0; at < bytes; ++at) differences[index][at] |= values[at] ^ first[index][at];
      memcpy(values, before[index], bytes);
    }
    for (int index = 0; index < count; ++index)
      memcpy(sources[index].values, given[index], sources[index].bytes);
    w.carry = carry;
  }

  compute(w, i, lanes);
  for (int index = 0; index < result_count; ++index) {
    LaneBits bits;
    FOR_LANES(lane, lanes) {
      bits[lane] = bits_of_lane(differences[index], results[index], lane);
      if (!i.has(MOVES_BITS) && results[index].bytes)
        bits[lane] = spread_upwards(bits[lane], i.has(COMPARES) ? B64 : i.type);
    }
    undefined.set(results[index], lanes, bits, mark);
  }
}

void run_among_undefined(Warp& w, const Instruction& i, u32 lanes) {
  UndefinedBits& undefined = w.frame->undefined;
  const u32 doubtful = i.guarded ? undefined.lanes_in(i.guard) & w.active : 0;
  const Mark guard = undefined.mark_of(i.guard);
  const Operand *const operands = i.operands, *const end = operands + i.count;
  if (i.has(PURE)) {
    if (lanes) run_pure(w, i, lanes);
    if (!doubtful) return;
    LaneBits all;
    fill_n(all, LANES, ~u64(0));
    for (const Operand* each = operands; each != end; ++each)
      if (each->written)
        undefined.set(*each, doubtful, all, {u32(guard.origin | COMPUTED), guard.instruction});
    return;
  }

  if (doubtful && i.has(BRANCHES) && take_both_ways(w, i, doubtful, guard)) lanes &= ~doubtful;
  else if (doubtful) report_undefined(w, first_lane(doubtful), "its condition is an undefined value", guard);
  if (!lanes) return;
  bool carries = false;
  for (const Operand* each = operands; each != end; ++each) {
    carries |= each->role == Role::DATA;
    if (each->written || each->role == Role::DATA) continue;
    if (const u32 bad = undefined.lanes_in(*each) & lanes)
      report_undefined(
          w, first_lane(bad),
          each->role == Role::POINTER ? "its address is an undefined value" : "it uses an undefined value",
          undefined.mark_of(*each));
  }
  // An instruction that carries data marks its own results.
  for (const Operand* each = operands; each != end && !carries; ++each)
    if (each->written) undefined.define(*each, lanes);
  i.run(w, i, lanes);
}

Problem describe_undefined(const Warp& w, int lane, const char* use, Mark mark, u64 address) {
  static const char* const ORIGINS[] = {
      "",
      "newly allocated memory that nothing has written",
      "shared memory that nothing has written",
      "local memory that nothing has written",
      "tensor memory that nothing has written",
      "a variable that was never given a value",
      "a lane that has exited, does not exist or is not in the member mask",
  };
  const Module& module = w.launch->module;
  const Instruction* source = source_of(w, mark);
  const char* message = formatted("%s, which comes from %s", use, ORIGINS[mark.origin & ~COMPUTED]);
  if (source && source != w.current)
    message = formatted("%s, by way of `%s`", message, module.opcodes[source->opcode].c_str());
  return w.describe("uninitialised", lane, message, source == w.current ? nullptr : source, address);
}

const Instruction* source_of(const Warp& w, Mark mark) {
  return mark.instruction ? w.launch->module.instructions[mark.instruction - 1] : nullptr;
}

void report_undefined(const Warp& w, int lane, const char* use, Mark mark) {
  if (w.is_suppressed(source_of(w, mark)) || __atomic_load_n(&w.launch->suspected_at, __ATOMIC_RELAXED))
    return;
  const Problem problem = describe_undefined(w, lane, use, mark, 0);
  if (const u8 origin = mark.origin & ~COMPUTED; origin == LOCAL_MEMORY || origin >= REGISTER)
    raise_problem(problem);
  w.launch->suspect(problem);
}

u64 bits_from_origins(const Instruction& i, const u8* origins, u32 bytes, Mark& mark) {
  u64 bits = 0;
  for (u32 at = 0; at < bytes; ++at)
    if (origins[at]) bits |= u64(0xFF) << 8 * at, mark.join(Mark::at(i, origins[at]));
  return bits;
}

// A byte with some bits set, as by a bit field's assignment, counts as defined until it becomes a result.
void origins_from_bits(u64 bits, Mark mark, bool is_result, u32 bytes, u8* origins, u8* data) {
  for (u32 at = 0; at < bytes; ++at) {
    const u8 byte = bits >> 8 * at;
    origins[at] = byte == 0xFF                                    ? mark.origin
                  : byte && (is_result || mark.origin & COMPUTED) ? mark.origin | COMPUTED
                                                                  : DEFINED;
    if (origins[at]) data[at] = POISON;
  }
}
