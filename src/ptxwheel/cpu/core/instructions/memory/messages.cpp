// Small writes that complete on an mbarrier: st.async, red.async and the answers of cluster launch control.
#include "instructions/lanewise.hpp"
#include "machine/memory.hpp"

namespace {

struct MessageBarrier : Details {
  i64 displacement = 0;
};

// The first two operands are the addresses of the data and of the mbarrier. Without `rank`, each has its own.
void deliver(Warp& w, const Instruction& i, int lane, const void* data, u32 bytes,
             const u8* origins = nullptr, int rank = -1) {
  const auto address = [&](int operand, i64 displacement) {
    const u64 given = w.get(i.operands[operand], lane) + displacement;
    return rank < 0 ? given : in_block(given, rank);
  };
  const Space space = rank < 0 || i.space == Space::GENERIC ? i.space : Space::CLUSTER;
  const Place place = locate(w, lane, space, address(0, i.displacement), bytes, bytes, true);
  if (!place.block) w.fault("bounds", lane, "it can only write to shared memory");
  Mbarrier& barrier = find_mbarrier(w, lane, space, address(1, i.as<MessageBarrier>().displacement));
  Accessor by = begin_copy(w, lane, barrier);
  if (i.has(STRONG)) {
    // Reductions that complete on the same phase do not race with each other.
    Local<Knowledge> known;
    known.learn(w.knowledge), known.learn(barrier.agent, barrier.step);
    by.knowledge = &known, by.stamp.lane = ANY_LANE;
    place.block->shadow.write(by, place.offset(), bytes, nullptr);
    // What was undefined stays so, which takes its poison.
    if (!place.undefined(bytes)) update_atomically(w, i, place.at, w.get(i.operands[2], lane), 0);
  } else {
    place.write(by, bytes, static_cast<const u8*>(data), origins);
  }
  complete_bytes(w, barrier, bytes);
}

void send_values(Warp& w, const Instruction& i, u32 lanes) {
  const u32 size = i.type.bits / 8;
  const UndefinedBits& undefined = w.frame->undefined;
  FOR_LANES(lane, lanes) {
    u8 data[16], origins[16];
    for (int element = 0; element < i.elements; ++element) {
      const Operand source = i.operands[2 + element];
      const u64 value = w.get(source, lane);
      memcpy(data + size * element, &value, size);
      origins_from_bits(undefined.bits(source, lane), undefined.mark_of(source), false, size,
                        origins + size * element, data + size * element);
    }
    deliver(w, i, lane, data, size * i.elements, origins);
  }
}

void bind_addresses(Binder& b, size_t mbarrier) {
  b.require({"mbarrier::complete_tx::bytes"}), b.instruction->space = b.space();
  b.instruction->displacement = b.address(b.operand(0));
  b.details<MessageBarrier>().displacement = b.address(b.operand(mbarrier));
}

template <bool REDUCES>
void bind_message(Binder& b) {
  Instruction& i = *b.instruction;
  b.ignore({"weak", "relaxed", "cluster"}), bind_addresses(b, 2);
  const bool wide = !REDUCES && b.take("b128");
  i.elements = wide ? 2 : b.vector(), i.type = wide ? B64 : b.type();
  b.expect(i.type.bits >= 32 && i.type.count == 1 && i.type.bits * i.elements <= 128);
  if (REDUCES) i.flags |= STRONG, bind_atomic_operation(b), b.expect(i.elements == 1);
  for (const Node* node : b.elements(b.operand(1), i.elements))
    if (REDUCES) b.read(*node, i.type);
    else b.carry(*node, i.type);
  use(b, send_values);
}

// It takes any cluster that has not started. The answer is that one's first block, and whether there was one.
void cancel_cluster(Warp& w, const Instruction& i, u32 lanes) {
  Launch& launch = *w.launch;
  FOR_LANES(lane, lanes) {
    u32 answer[4];
    u64 number;
    {
      SpinLock::Holder hold(launch.lock);
      answer[3] = launch.next_cluster < launch.cluster_count;
      number = answer[3] ? launch.next_cluster++ : 0;
    }
    u32 index[3];
    launch.block_index(number, 0, index), copy_n(index, 3, answer);
    if (!i.has(MULTICAST)) deliver(w, i, lane, answer, sizeof answer);
    else
      for (u32 rank = 0; rank < launch.blocks_per_cluster; ++rank)
        deliver(w, i, lane, answer, sizeof answer, nullptr, rank);
  }
}

void bind_cancel(Binder& b) {
  b.require({"async"}), b.require({"b128"}), b.flag("multicast::cluster::all", MULTICAST);
  bind_addresses(b, 1), use(b, cancel_cluster);
}

// The operands are the answer's halves, and a result for each of its words from `mode` on.
void query_answer(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    const u64 halves[2] = {w.get(i.operands[0], lane), w.get(i.operands[1], lane)};
    for (int result = 2, word = i.mode; result < i.count; ++result, ++word)
      w.set(i.operands[result], lane, u32(halves[word / 2] >> word % 2 * 32));
  }
}

void bind_query(Binder& b) {
  const int asked = b.require(
      {"get_first_ctaid::x", "get_first_ctaid::y", "get_first_ctaid::z", "is_canceled", "get_first_ctaid"});
  b.instruction->mode = asked % 4, b.ignore({"v4", "pred", "b32", "b128"});
  for (const Node* half : b.elements(b.operand(1), 2)) b.read(*half, B64);
  for (const Node* node : b.elements(b.operand(0), asked == 4 ? 4 : 1))
    b.write(*node, asked == 3 ? PRED : B32);
  use(b, query_answer);
}

}  // namespace

const Opcode MESSAGE_OPCODES[] = {
    {"st.async", bind_message<false>},
    {"red.async", bind_message<true>},
    {"clusterlaunchcontrol.try_cancel", bind_cancel},
    {"clusterlaunchcontrol.query_cancel", bind_query},
    {},
};
