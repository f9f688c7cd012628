// Allocates tensor memory, and moves data between it and registers.
#include "instructions/tcgen05/tensor_memory.hpp"

namespace {

u32 uniform_word(const Warp& w, Operand operand) {
  const u32 value = w.get(operand, 0);
  for (int lane = 1; lane < LANES; ++lane)
    if (u32(w.get(operand, lane)) != value)
      w.fault("divergence", lane, "the warp's lanes disagree on an operand that they must all share");
  return value;
}

// The pages of so many columns, from the first on.
u32 pages_of(const Warp& w, u32 columns) {
  if (columns < PAGE_COLUMNS || columns > TENSOR_COLUMNS || columns & (columns - 1))
    w.fault("bounds", 0,
            formatted("tensor memory comes in 32, 64, 128, 256 or 512 columns, not %u", columns));
  return low_bits(ALL_LANES, columns / PAGE_COLUMNS);
}

void claim_columns(Warp& w, Block& block, u32 column, u32 columns) {
  TensorMemory& memory = tensor_memory_of(block);
  memory.pages |= pages_of(w, columns) << column / PAGE_COLUMNS;
  memory.allocator = &w, memory.allocation = w.current;
  memset(memory.words[column], POISON, columns * sizeof memory.words[0]);
  memset(memory.origins[column], TENSOR_MEMORY, columns * sizeof memory.origins[0]);
  for (auto& strip : memory.doubtful) fill_n(strip + column, columns, true);
  for (auto& strip : memory.cells)
    for (u32 each = column; each < column + columns; ++each) strip[each].write.step = strip[each].readers = 0;
}

// The operands are where to put the address, and the columns. The first of a pair allocates for both.
void allocate_columns(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  TensorMemory& memory = tensor_memory_of(*w.block);
  if (memory.relinquished)
    w.fault("bounds", 0, "it allocates tensor memory after the block's tcgen05.relinquish_alloc_permit");
  const u32 columns = uniform_word(w, i.operands[1]), pages = pages_of(w, columns);
  Block& peer = i.elements == 2 ? peer_block(w, 0) : *w.block;
  u32 column = 0;
  if (!memory.from_peer.empty()) {
    column = memory.from_peer[0], memory.from_peer.erase(0);
  } else {
    const u32 taken = memory.pages | tensor_memory_of(peer).pages;
    while (column < TENSOR_COLUMNS && taken >> column / PAGE_COLUMNS & pages) column += columns;
    if (column == TENSOR_COLUMNS && w.timed_out)
      w.fault("deadlock", 0,
              formatted("deadlock: it waits for %u columns of tensor memory while its block holds %u of 512",
                        columns, __builtin_popcount(taken) * PAGE_COLUMNS));
    if (column == TENSOR_COLUMNS) return w.divert({&i, w.frame, lanes, Wait::PHASE});
    claim_columns(w, *w.block, column, columns);
    if (&peer != w.block)
      claim_columns(w, peer, column, columns), tensor_memory_of(peer).from_peer.push_back(column);
  }
  const Places places(w, i.space, i.operands[0], i.displacement, lanes, 4, true);
  if (places.shared != lanes) w.fault("bounds", 0, "the address of tensor memory must go to shared memory");
  u32 columns_of_lanes[LANES];
  fill_n(columns_of_lanes, LANES, column);
  places.store(w.accessor(Access::WRITE), reinterpret_cast<const u8*>(columns_of_lanes));
}

void free_columns(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  const u32 address = uniform_word(w, i.operands[0]), columns = uniform_word(w, i.operands[1]);
  const u32 pages = pages_of(w, columns);
  if (address % PAGE_COLUMNS || address >= TENSOR_COLUMNS)
    w.fault("bounds", 0, formatted("no allocation of tensor memory has the address %#x", address));
  const TensorAccess access(w, 0, TensorUse::STORE);
  for (u32 strip = 0; strip < STRIPS; ++strip) access.touch(*w.block, strip, address, columns, true);
  tensor_memory_of(*w.block).pages &= ~(pages << address / PAGE_COLUMNS);
  for (Warp* warp : w.block->cluster->warps) warp->wake(Wait::PHASE);
}

void relinquish(Warp& w, const Instruction&, u32 lanes) {
  if (w.converge_whole(lanes)) tensor_memory_of(*w.block).relinquished = true;
}

// Lanes by bits, in the order of bind_transfer's names.
enum TransferShape : u8 { SHAPE_32X32, SHAPE_16X32X2, SHAPE_16X64, SHAPE_16X128, SHAPE_16X256 };

// The operands are the address, how far the second half of .16x32bx2 lies from the first, and the registers.
// `elements` is 2 if a register packs the lower halves of two columns.
class Transfer {
 public:
  Transfer(Warp& w, const Instruction& i, TensorUse::Unit unit)
      : access(w, 0, unit),
        registers(i.count - 2),
        memory(tensor_memory_of(*w.block)),
        i(i),
        split(w.get(i.operands[1], 0)) {
    const u32 address = uniform_word(w, i.operands[0]) + i.displacement, own = w.index % 4 * LANES;
    const u32 lanes = i.mode == SHAPE_32X32 ? LANES : STRIP_LANES, given = lane_in(address);
    // A GPU takes the quarter from the warp's number, and some libraries leave it out of the address.
    first_lane = given < LANES && !w.launch->request.strict ? own + given : given;
    first_column = column_in(address);
    if (first_lane < own || first_lane + lanes > own + LANES)
      w.fault("bounds", 0,
              formatted("lanes %u to %u of tensor memory are out of bounds, as warp %u has lanes %u to %u",
                        given, given + lanes - 1, w.index, own, own + LANES - 1));
    if (first_lane % STRIP_LANES)
      w.fault("alignment", 0, formatted("lane %u of tensor memory is not a multiple of 16", given));
    const u32 columns = registers * i.elements * (i.mode >= SHAPE_16X64 ? 2 : 1);
    for (u32 half = 0; half < (i.mode >= SHAPE_16X64 ? 1 : 2); ++half) {
      const u32 strip = first_lane / STRIP_LANES + (i.mode == SHAPE_32X32 ? half : 0),
                first = first_column + half * split;
      access.touch(*w.block, strip, first, columns, unit == TensorUse::STORE);
      if (unit == TensorUse::STORE) memory.define(strip, first, columns);
      else is_doubtful |= memory.is_doubtful(strip, first, columns);
    }
  }

  bool is_plain() const { return i.mode == SHAPE_32X32 && i.elements == 1; }

  u32* word(u32 index, u32 thread) const {
    u32 lane = thread, column = index, offset = 0;
    if (i.mode == SHAPE_16X32X2) lane = thread % 16, offset = thread / 16 * split;
    if (i.mode == SHAPE_16X64) lane = thread / 4 + thread % 2 * 8, column = 2 * index + thread / 2 % 2;
    if (i.mode == SHAPE_16X128) lane = thread / 4 + index % 2 * 8, column = index / 2 * 4 + thread % 4;
    if (i.mode == SHAPE_16X256)
      lane = thread / 4 + index / 2 % 2 * 8, column = index / 4 * 8 + thread % 4 * 2 + index % 2;
    return &memory.words[first_column + offset + column * i.elements][first_lane + lane];
  }

  const TensorAccess access;
  const u32 registers;
  TensorMemory& memory;
  bool is_doubtful = false;  // a load may get undefined bytes

 private:
  const Instruction& i;
  const u32 split;
  u32 first_lane, first_column;
};

void mark_loaded(Warp& w, const Instruction& i, const Transfer& transfer, u32 index) {
  LaneBits bits;
  Mark mark{};
  for (u32 thread = 0; thread < LANES; ++thread) {
    const u32* own = &transfer.memory.origins_of(transfer.word(index, thread));
    const u32 origins = i.elements == 1 ? *own : u16(*own) | own[TENSOR_LANES] << 16;
    bits[thread] = bits_from_origins(i, reinterpret_cast<const u8*>(&origins), 4, mark);
  }
  if (mark) w.frame->undefined.set(i.operands[2 + index], ALL_LANES, bits, mark);
}

void mark_stored(const Warp& w, const Instruction& i, const Transfer& transfer, u32 index) {
  const UndefinedBits& undefined = w.frame->undefined;
  const Operand source = i.operands[2 + index];
  FOR_LANES(thread, undefined.lanes_in(source)) {
    u32 origins;
    u8 unused[4];
    origins_from_bits(undefined.bits(source, thread), undefined.mark_of(source), false, 4,
                      reinterpret_cast<u8*>(&origins), unused);
    const u32* word = transfer.word(index, thread);
    transfer.memory.set_origins(word, i.elements == 1 ? origins : u16(origins));
    if (i.elements == 2) transfer.memory.set_origins(word + TENSOR_LANES, origins >> 16);
  }
}

void load_columns(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  const Transfer transfer(w, i, TensorUse::LOAD);
  for (u32 index = 0; index < transfer.registers; ++index) {
    const Operand target = i.operands[2 + index];
    u32* const values = w.lanes_of<u32>(target);
    if (target.watched) w.watches[target.watched].loaded_at = transfer.access.use.step;
    if (transfer.is_plain()) memcpy(values, transfer.word(index, 0), 4 * LANES);
    else
      for (u32 thread = 0; thread < LANES; ++thread) {
        const u32* word = transfer.word(index, thread);
        values[thread] = i.elements == 1 ? *word : u16(*word) | word[TENSOR_LANES] << 16;
      }
    if (transfer.is_doubtful && !target.unread) mark_loaded(w, i, transfer, index);
  }
}

void store_columns(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  const Transfer transfer(w, i, TensorUse::STORE);
  for (u32 index = 0; index < transfer.registers; ++index) {
    const u32* values = w.lanes_of<u32>(i.operands[2 + index]);
    if (transfer.is_plain()) memcpy(transfer.word(index, 0), values, 4 * LANES);
    else
      for (u32 thread = 0; thread < LANES; ++thread) {
        u32* word = transfer.word(index, thread);
        if (i.elements == 1) *word = values[thread];
        else *word = u16(values[thread]), word[TENSOR_LANES] = values[thread] >> 16;
      }
    mark_stored(w, i, transfer, index);
  }
}

void bind_for_warp(Binder& b, Handler handler) { b.ignore({"sync", "aligned", "b32"}), use(b, handler); }

template <bool LOADS>
void bind_transfer(Binder& b) {
  Instruction& i = *b.instruction;
  i.mode = b.require({"32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b"});
  i.elements = 1 + b.take(LOADS ? "pack::16b" : "unpack::16b");
  const int repeats = 1 << b.require({"x1", "x2", "x4", "x8", "x16", "x32", "x64", "x128"});
  const bool splits = i.mode == SHAPE_16X32X2;
  i.displacement = b.address(b.operand(LOADS));
  b.read_constant(splits ? b.immediate(1 + LOADS, 0, TENSOR_COLUMNS - 1) : 0);
  for (const Node* node :
       b.elements(b.operand(LOADS ? 0 : 1 + splits), repeats << max(i.mode - SHAPE_16X64, 0)))
    if (LOADS) b.write(*node, B32);
    else b.carry(*node, B32);
  bind_for_warp(b, LOADS ? load_columns : store_columns);
}

template <TensorQueue TensorMemory::User::* QUEUE>
void wait_for_transfers(Warp& w, const Instruction&, u32 lanes) {
  if (w.converge_whole(lanes)) wait_for_tensor_queue(w, tensor_user(w).*QUEUE);
}

}  // namespace

void TensorMemory::define(u32 strip, u32 first, u32 columns) {
  if (!is_doubtful(strip, first, columns)) return;
  for (u32 column = first; column < first + columns; ++column)
    fill_n(origins[column] + strip * STRIP_LANES, STRIP_LANES, DEFINED), doubtful[strip][column] = false;
}

TensorMemory& tensor_memory_of(Block& block) {
  if (!block.tensor_memory) block.tensor_memory = Owned<Details>(Owned<TensorMemory>::make().release());
  return static_cast<TensorMemory&>(*block.tensor_memory);
}

Block& peer_block(Warp& w, int lane) {
  const List<Block*>& blocks = w.block->cluster->blocks;
  if (blocks.size() % 2)
    w.fault("bounds", lane,
            formatted(".cta_group::2 needs pairs of blocks, and the cluster has %zu", blocks.size()));
  Block& peer = *blocks[w.block->rank ^ 1];
  if (!peer.living_warps) w.fault("bounds", lane, "the other block of its pair has exited");
  return peer;
}

void bind_block_group(Binder& b) {
  b.instruction->elements = 1 + b.require({"cta_group::1", "cta_group::2"});
}

void check_tensor_memory_freed(const Block& block) {
  const auto* memory = static_cast<const TensorMemory*>(block.tensor_memory.get());
  if (!memory || !memory->pages) return;
  memory->allocator->current = memory->allocation;
  memory->allocator->fault(
      "leak", 0,
      formatted("%s ends with %u columns of tensor memory that no tcgen05.dealloc has freed",
                memory->allocator->block == &block ? "the block" : "its peer block",
                __builtin_popcount(memory->pages) * PAGE_COLUMNS));
}

const Opcode TENSOR_MEMORY_OPCODES[] = {
    {"tcgen05.alloc",
     [](Binder& b) {
       b.instruction->space = b.space(), b.instruction->displacement = b.address(b.operand(0));
       b.read(1, B32), bind_block_group(b), bind_for_warp(b, allocate_columns);
     }},
    {"tcgen05.dealloc",
     [](Binder& b) {
       b.read(size_t(0), B32), b.read(1, B32), bind_block_group(b), bind_for_warp(b, free_columns);
     }},
    {"tcgen05.relinquish_alloc_permit", [](Binder& b) { bind_block_group(b), bind_for_warp(b, relinquish); }},
    {"tcgen05.ld", bind_transfer<true>},
    {"tcgen05.st", bind_transfer<false>},
    {"tcgen05.wait::ld", [](Binder& b) { bind_for_warp(b, wait_for_transfers<&TensorMemory::User::loads>); }},
    {"tcgen05.wait::st",
     [](Binder& b) { bind_for_warp(b, wait_for_transfers<&TensorMemory::User::stores>); }},
    {"tcgen05.fence::before_thread_sync", [](Binder& b) { use(b, fence_before_sync); }},
    {"tcgen05.fence::after_thread_sync", [](Binder& b) { use(b, fence_after_sync); }},
    {},
};
