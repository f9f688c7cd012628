// Gives each register its place. A compiler makes thousands that live for a few instructions, and unless
// those share places, a warp's registers outgrow the host's caches.
#include "module/module.hpp"

namespace {

constexpr u32 SINK_BYTES = 8 * LANES;  // at offset 0, for results that nobody wants

struct Life {
  i64 first = -1, last = -1;
  int uses = 0, writes = 0;
  bool brief = false;  // it is written before it is read, with no label between that and its last use
};

List<Life> find_lives(const Image& image, const FunctionText& text, const Function& function) {
  List<Life> lives(text.register_bits.size);
  i64 label = 0;
  for (i64 at = 0; at < i64(text.statements.size()); ++at) {
    const Statement& statement = text.statements[at];
    if (function.code[at].joins) label = at;
    const auto use = [&](i64 operand, bool writes) {
      image.for_leaves(operand, [&](const Node& node) {
        if (node.tag != Tag::REGISTER) return;
        Life& life = lives[node.value];
        if (life.first < 0) life.first = at, life.brief = writes;
        life.brief &= life.first >= label;
        life.last = at, ++life.uses, life.writes += writes;
      });
    };
    if (statement.guard >= 0) use(statement.guard, false);
    for (size_t index = statement.operands.size; index--;)
      use(statement.operands[index], index == 0 && statement.guard < 0 &&
                                         !image.starts_with(statement, "wgmma") &&
                                         image.nodes[statement.operands[0]].tag != Tag::ADDRESS);
  }
  for (Words declared : {text.parameters, text.results})
    for (i64 operand : declared)
      if (image.nodes[operand].tag == Tag::REGISTER) lives[image.nodes[operand].value] = {0, 0, 2, 1, false};
  return lives;
}

}  // namespace

// The registers that wgmma works on or tcgen05.ld fills, and those that are copied from them.
void watch_products(const Image& image, const FunctionText& text, Module& module, List<Operand>& places) {
  bool grew = false;
  const auto watch = [&](const Node& node) {
    if (node.tag != Tag::REGISTER || places[node.value].watched) return;
    if (module.watched_registers > 0xFFFF)
      raise_problem(make_problem("unsupported", "so many wgmma registers in a module"));
    places[node.value].watched = module.watched_registers++, grew = true;
  };
  for (const Statement& statement : text.statements)
    if (image.starts_with(statement, "wgmma.mma_async"))
      for (i64 operand : statement.operands)
        if (image.nodes[operand].tag == Tag::LIST) image.for_leaves(operand, watch);
  for (const Statement& statement : text.statements)
    if (image.starts_with(statement, "tcgen05.ld") && statement.operands.size)
      image.for_leaves(statement.operands[0], watch);
  while (grew) {
    grew = false;
    for (const Statement& statement : text.statements) {
      if (statement.operands.size != 2 || !image.starts_with(statement, "mov.")) continue;
      bool copies = false;
      image.for_leaves(statement.operands[1], [&](const Node& node) {
        copies |= node.tag == Tag::REGISTER && places[node.value].watched;
      });
      if (copies) image.for_leaves(statement.operands[0], watch);
    }
  }
}

List<Operand> place_registers(const Image& image, const FunctionText& text, Function& function) {
  const List<Life> lives = find_lives(image, text, function);
  List<Operand> places(lives.size());
  List<u64> order;  // the first use, and in the lower half the register
  for (u32 index = 0; index < lives.size(); ++index) {
    places[index].bytes = text.register_bits[index] == 1 ? 0 : text.register_bits[index] <= 32 ? 4 : 8;
    places[index].unread = lives[index].uses == 1, places[index].merged = lives[index].writes > 1;
    if (lives[index].first >= 0) order.push_back(u64(lives[index].first) << 32 | index);
  }
  sort_by_first_word(order.data(), order.size(), sizeof(u64));

  // Diverged lanes use one place at the same time, so only registers of one width may share it.
  List<u32> unused[3];
  List<List<u32>> ending(text.statements.size() + 1);
  u32 end = SINK_BYTES;
  i64 released = 0;
  for (u32 index : order) {
    for (; released < lives[index].first; ++released)
      for (u32 done : ending[released]) unused[places[done].bytes / 4].push_back(places[done].offset);
    Operand& place = places[index];
    List<u32>& pool = unused[place.bytes / 4];
    if (lives[index].brief && !pool.empty()) {
      place.offset = pool.back(), pool.pop_back();
    } else {
      place.offset = round_up(end, place.bytes ? 64 : 4);
      end = place.offset + place.size();
    }
    if (lives[index].brief) ending[lives[index].last].push_back(index);
  }
  function.register_bytes = round_up(end, 64);
  return places;
}

// Liveness at the function's entry, with a bit for each place. Only these registers start as undefined.
void find_unwritten_reads(Function& function) {
  const size_t blocks = function.successors.size();
  // Most places are only ever read by the block that wrote them, and need no bit.
  List<u32> bit_of(function.register_bytes / 4), written_in(bit_of.size());
  List<Operand> exposed;
  const auto for_uses = [&](auto read, auto write) {
    fill_n(written_in.data(), written_in.size(), ~0u);
    for (const Instruction& i : function.code) {
      const auto use = [&](Operand each) {
        if (each.bank == REGISTERS && each.offset && written_in[each.offset / 4] != i.rank)
          read(i.rank, each);
      };
      if (i.guarded) use(i.guard);
      for (int index = 0; index < i.count; ++index)
        if (!i.operands[index].written || i.has(IS_WGMMA)) use(i.operands[index]);
      for (int index = 0; index < i.count && !i.guarded; ++index)
        if (const Operand each = i.operands[index]; each.written)
          written_in[each.offset / 4] = i.rank, write(i.rank, each);
    }
  };
  for_uses(
      [&](u32, Operand each) {
        if (!bit_of[each.offset / 4]) exposed.push_back(each), bit_of[each.offset / 4] = exposed.size();
      },
      [](u32, Operand) {});
  for (const LocalAddress& each : function.local_addresses) bit_of[each.operand.offset / 4] = 0;

  const size_t words = exposed.size() / 64 + 1;
  List<u64> live(blocks * words), written(blocks * words);
  const auto into = [&](List<u64>& sets) {
    return [&, first = sets.data()](u32 block, Operand each) {
      const u32 bit = bit_of[each.offset / 4];
      first[block * words + bit / 64] |= u64(1) << bit % 64;
    };
  };
  for_uses(into(live), into(written));
  // The first path to a read need not repeat a block, but it may have to go round a loop's end.
  for (u64 grew = true; exchange(grew, 0);)
    for (size_t block = blocks; block--;)
      for (u32 next : function.successors[block])
        for (size_t word = 0; word < words; ++word) {
          u64& own = live[block * words + word];
          const u64 more = live[next * words + word] & ~written[block * words + word] & ~own;
          own |= more, grew |= more;
        }
  const u64* at_entry = &live[function.code[0].rank * words];
  for (size_t bit = 1; bit <= exposed.size(); ++bit)
    if (at_entry[bit / 64] >> bit % 64 & 1) function.read_unwritten.push_back(exposed[bit - 1]);

  // Those often stay marked for long, so they share no bit of the filter with the rest.
  List<u8>& bits = function.filter_bits;
  bits.resize(bit_of.size());
  for (u32 word = 0; word < bits.size(); ++word) bits[word] = word * 0x9E3779B1u >> 27;
  for (size_t index = 0; index < function.read_unwritten.size(); ++index)
    bits[function.read_unwritten[index].offset / 4] = 32 + index % 31;
  for (Instruction& i : function.code) {
    const auto touch = [&](Operand each) {
      if (each.bank == REGISTERS && each.offset) i.touches |= u64(1) << bits[each.offset / 4];
    };
    touch(i.guard), i.touches |= i.needs_care ? IN_EVERY_FILTER : 0;
    for (int index = 0; index < i.count; ++index) touch(i.operands[index]);
  }
}
