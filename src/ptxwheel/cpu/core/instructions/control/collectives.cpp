// Instructions by which the lanes of a warp trade values. Each lane offers its value and waits for the lanes
// in its member mask, which may be at another instruction of the same kind. Then `finish` gives it its
// result.
#include "instructions/lanewise.hpp"

namespace {

// The last two operands are the lane's offer and its member mask.
void offer(Warp& w, const Instruction& i, u32 lanes) {
  const Operand value = i.operands[i.count - 2];
  const u32* masks = w.lanes_of<u32>(i.operands[i.count - 1]);
  if (lanes == ALL_LANES && value.bytes == 4 && !i.has(ALIGNED)) {
    copy_n(w.lanes_of<u32>(value), LANES, w.offered), copy_n(masks, LANES, w.members);
  } else {
    FOR_LANES(lane, lanes)
      w.offered[lane] = w.get(value, lane), w.members[lane] = i.has(ALIGNED) ? lanes : masks[lane];
  }
  w.undefined_offers &= ~lanes;
  if (const UndefinedBits& undefined = w.frame->undefined; i.touches & undefined.filter)
    FOR_LANES(lane, undefined.lanes_in(value) & lanes) {
      w.offered_bits[lane] = undefined.bits(value, lane), w.undefined_offers |= 1u << lane;
      w.offered_mark = undefined.mark_of(value), w.offered_mark.origin |= value.bytes ? 0 : COMPUTED;
    }
  w.meet(lanes);
}

// Finishes an instruction that combines the offers.
template <Handler COMBINE>
void with_undefined_offers(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.undefined_offers && !(i.touches & w.frame->undefined.filter)) return COMBINE(w, i, lanes);
  FOR_LANES(lane, ~w.undefined_offers) w.offered_bits[lane] = 0;
  const Unknown offers{reinterpret_cast<u8*>(w.offered), reinterpret_cast<u8*>(w.offered_bits),
                       sizeof w.offered, w.offered_mark};
  run_in_trials(w, i, lanes, COMBINE, &offers, w.undefined_offers != 0);
}

// Before PTX 6.0 there was no mask, and whichever lanes were there took part.
void take_members(Binder& b, size_t index, Handler finish, bool has_mask = true) {
  b.function->operands.back().role = Role::DATA;
  if (has_mask) b.read(index, B32);
  else b.read_constant(0), b.instruction->flags |= ALIGNED;
  b.instruction->run = offer, b.instruction->finish = finish;
}

enum Shuffle : u8 { UP, DOWN, BUTTERFLY, INDEX };

void finish_shuffle(Warp& w, const Instruction& i, u32 lanes) {
  const u32 *b = w.lanes_of<u32>(i.operands[2]), *c = w.lanes_of<u32>(i.operands[3]);
  alignas(64) u32 results[LANES], sources[LANES];
  u32 in_range = 0, absent = 0;
  const u32 mode = i.mode, alive = w.alive;
  for (int lane = 0; lane < LANES; ++lane) {
    const int step = b[lane] & 31, segment = c[lane] >> 8 & 31,
              limit = (lane & segment) | (c[lane] & 31 & ~segment);
    const auto when = [&](u32 own, int value) { return value & -int(mode == own); };
    const int wanted = when(UP, lane - step) | when(DOWN, lane + step) | when(BUTTERFLY, lane ^ step) |
                       when(INDEX, (lane & segment) | (step & ~segment));
    const int valid = when(UP, wanted >= limit) | (int(mode != UP) & int(wanted <= limit));
    sources[lane] = (wanted & -valid) | (lane & (valid - 1));
    in_range |= u32(valid) << lane, absent |= (~(w.members[lane] & alive) >> sources[lane] & 1) << lane;
  }
  for (int lane = 0; lane < LANES; ++lane) results[lane] = w.offered[sources[lane]];
  FOR_LANES(lane, absent &= lanes) results[lane] = 0;
  put(w, i.operands[0], results, lanes), w.set_mask(i.operands[1], in_range, lanes);

  UndefinedBits& undefined = w.frame->undefined;
  if (!absent && !w.undefined_offers && !(i.touches & undefined.filter)) return;
  LaneBits bits;
  FOR_LANES(lane, lanes)
    bits[lane] = has_lane(absent, lane)                        ? ~0u
                 : has_lane(w.undefined_offers, sources[lane]) ? w.offered_bits[sources[lane]]
                                                               : 0;
  undefined.set(i.operands[0], lanes, bits, absent ? Mark::at(i, ABSENT_LANE) : w.offered_mark);
  undefined.define(i.operands[1], lanes);
}

void bind_shuffle(Binder& b) {
  b.instruction->mode = b.require({"up", "down", "bfly", "idx"}), b.require({"b32"});
  b.write_pair(0, B32), b.read(2, B32), b.read(3, B32), b.read(1, B32);
  take_members(b, 4, finish_shuffle, b.take("sync"));
}

void finish_vote(Warp& w, const Instruction& i, u32 lanes) {
  u32 votes = 0;
  for (int lane = 0; lane < LANES; ++lane) votes |= u32(w.offered[lane] & 1) << lane;
  FOR_LANES(lane, lanes) {
    const u32 voters = w.members[lane] & w.alive, ballot = votes & voters;
    const u32 outcomes[] = {ballot == voters, ballot != 0, ballot == voters || !ballot, ballot};
    w.set(i.operands[0], lane, outcomes[i.mode]);
  }
}

void bind_vote(Binder& b) {
  const bool ballot = (b.instruction->mode = b.require({"all", "any", "uni", "ballot"})) == 3;
  b.require({ballot ? "b32" : "pred"}), b.instruction->flags |= MOVES_BITS;
  b.operands(ballot ? B32 : PRED, {PRED});
  take_members(b, 2, with_undefined_offers<finish_vote>, b.take("sync"));
}

void finish_match(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    const u32 peers = w.members[lane] & w.alive;
    u32 same = 0;
    FOR_LANES(other, peers) same |= u32(w.offered[other] == w.offered[lane]) << other;
    w.set(i.operands[0], lane, i.mode && same != peers ? 0 : same), w.set(i.operands[1], lane, same == peers);
  }
}

void bind_match(Binder& b) {
  b.instruction->mode = b.require({"any", "all"}), b.require({"sync"});
  b.write_pair(0, B32), b.read(1, b.require({"b32", "b64"}) ? B64 : B32);
  take_members(b, 2, with_undefined_offers<finish_match>);
}

void finish_reduction(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    i64 total = i.type.extend(w.offered[lane]);
    FOR_LANES(other, w.members[lane] & w.alive & ~(1u << lane)) {
      const i64 value = i.type.extend(w.offered[other]);
      const i64 outcomes[] = {total + value, min(total, value), max(total, value),
                              total & value, total | value,     total ^ value};
      total = outcomes[i.mode];
    }
    w.set(i.operands[0], lane, total);
  }
}

// `mode` is 1 for the larger, plus 2 for magnitudes. A NaN loses to a number, and -0 is less than +0.
void finish_float_reduction(Warp& w, const Instruction& i, u32 lanes) {
  constexpr u32 MAGNITUDE = 0x7FFFFFFF, INFINITE = 0x7F800000;  // the former is also the canonical NaN
  const auto rank = [](u32 bits) { return i32(bits >> 31 ? bits ^ MAGNITUDE : bits); };
  FOR_LANES(lane, lanes) {
    u32 best = MAGNITUDE;
    bool has_nan = false;
    FOR_LANES(other, w.members[lane] & w.alive) {
      const u32 bits = w.offered[other] & (i.mode & 2 ? MAGNITUDE : ~0u);
      if ((bits & MAGNITUDE) > INFINITE) has_nan = true;
      else if (best == MAGNITUDE || (rank(bits) > rank(best)) == (i.mode & 1)) best = bits;
    }
    w.set(i.operands[0], lane, has_nan && i.has(KEEP_NAN) ? MAGNITUDE : best);
  }
}

void bind_reduction(Binder& b) {
  if (b.take("f32")) {
    b.instruction->mode = b.require({"min", "max"}) + 2 * b.take("abs"), b.flag("NaN", KEEP_NAN);
    return b.operands(F32, {F32}), take_members(b, 2, with_undefined_offers<finish_float_reduction>);
  }
  b.instruction->mode = b.require({"add", "min", "max", "and", "or", "xor"});
  const Type type = b.instruction->type = b.type();
  b.expect(type.is_integer() && type.bits == 32);
  b.operands(B32, {B32}), take_members(b, 2, with_undefined_offers<finish_reduction>);
}

void finish_election(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    const u32 leader = first_lane(w.members[lane] & w.alive);
    w.set(i.operands[0], lane, leader), w.set(i.operands[1], lane, lane == leader);
  }
}

void active_mask(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) w.set(i.operands[0], lane, lanes);
}

}  // namespace

const Opcode COLLECTIVE_OPCODES[] = {
    {"shfl", bind_shuffle},
    {"vote", bind_vote},
    {"match", bind_match},
    {"redux.sync", bind_reduction},
    {"elect.sync",
     [](Binder& b) {
       b.write_pair(0, B32), b.read_constant(0), take_members(b, 1, with_undefined_offers<finish_election>);
     }},
    {"bar.warp.sync", [](Binder& b) { b.read_constant(0), take_members(b, 0, do_nothing); }},
    {"activemask.b32", [](Binder& b) { b.write(size_t(0), B32), use(b, active_mask); }},
    {},
};
