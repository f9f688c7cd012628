// What the driver supplies to device code: printf, assert, malloc and free.

#include "machine/memory.hpp"

namespace {

constexpr u64 HEAP_BYTES = 8 << 20;  // the driver's default
constexpr size_t LONGEST_STRING = 1 << 16, MOST_OUTPUT = 1 << 24;

// Like a context's heap, it outlasts launches and modules.
SpinLock heap_lock;
union Heap {         // which is never destroyed
  SortedMap blocks;  // their sizes, by address
  constexpr Heap() : blocks() {}
  ~Heap() {}
} heap;
u64 heap_used = 0;
// Freed blocks wait here for a while, so that a stale pointer does not land in a new one.
Region freed[64];
u32 frees = 0;
const u8 HEAP_FLAG[1] = {};

struct KernelString : Local<Text> {
  KernelString(Warp& w, int lane, u64 address, size_t longest = LONGEST_STRING) {
    if (!address) append("(null)", 6);
    while (address && size() < longest)
      if (const char next = *locate(w, lane, Space::GENERIC, address++, 1, 1, false).at) append(&next, 1);
      else break;
  }
};

u64 print(Warp& w, int lane, const u64* arguments) {
  const KernelString format(w, lane, arguments[0]);
  u64 next = arguments[1], count = 0;
  const auto take = [&](u32 size) {
    u64 value = 0;
    next = round_up(next, size) + size, ++count;
    const Place place = locate(w, lane, Space::GENERIC, next - size, size, size, false);
    if (const u8* origins = place.undefined(1))
      report_undefined(w, lane, "it prints an undefined value", {*origins});
    memcpy(&value, place.at, size);
    return value;
  };
  Local<Text> text;
  for (const char* at = format.c_str(); *at; ++at) {
    const char* const end = *at == '%' ? at + 1 + strspn(at + 1, "-+ #0123456789.*hlzjt") : "";
    const char kind = *end;
    if (!kind) {
      text.append(at, 1);
      continue;
    }
    Local<Text> spec;
    bool is_long = false;
    for (const char* each = at; each != end; ++each)
      if (*each == '*') spec.append_formatted("%d", clamp(i32(take(4)), -4096, 4096));
      else if (strchr("lzjt", *each)) is_long = true;
      else spec.append(each, 1);
    const char* const point = strchr(spec.c_str(), '.');
    const size_t longest = point ? atoi(point + 1) : LONGEST_STRING;
    is_long = is_long && strchr("diouxX", kind);
    spec.append_formatted("%s%c", is_long ? "ll" : "", kind);
    if (kind == '%') text.append(end, 1);
    else if (is_long) text.append_formatted(spec.c_str(), (long long)take(8));
    else if (strchr("diouxXc", kind)) text.append_formatted(spec.c_str(), int(take(4)));
    else if (strchr("aAeEfFgG", kind)) text.append_formatted(spec.c_str(), bits_as<double>(take(8)));
    else if (kind == 's')
      text.append_formatted(spec.c_str(), KernelString(w, lane, take(8), longest).c_str());
    else if (kind == 'p') text.append_formatted(spec.c_str(), reinterpret_cast<void*>(take(8)));
    else text.append(at, end + 1 - at);
    at = end;
  }
  SpinLock::Holder hold(w.launch->lock);
  if (w.launch->output.size() < MOST_OUTPUT) w.launch->output.append(text.c_str(), text.size());
  return count;
}

u64 fail_assertion(Warp& w, int lane, const u64* arguments) {
  const KernelString assertion(w, lane, arguments[0]), file(w, lane, arguments[1]);
  w.fault(
      "assert", lane,
      formatted("the assertion `%s` failed, at %s:%u", assertion.c_str(), file.c_str(), u32(arguments[2])));
}

u64 allocate(Warp& w, int, const u64* arguments) {
  const u64 size = arguments[0];
  SpinLock::Holder hold(heap_lock);
  if (size > HEAP_BYTES || heap_used + size + 16 > HEAP_BYTES) return 0;
  // Its origins follow it, and so keep an overrun from landing in the next block.
  u8* block = static_cast<u8*>(malloc(2 * size + 1));
  if (!block) return 0;
  memset(block, POISON, size), memset(block + size, NEW_MEMORY, size);
  acquire_flags(w), w.launch->global.take_time(w, HEAP_FLAG, 1, false);  // from its last owner
  heap.blocks.insert(u64(block), size), heap_used += size + 16;
  return u64(block);
}

u64 release(Warp& w, int lane, const u64* arguments) {
  if (!arguments[0]) return 0;
  release_flags(w), release_to_grid(w), w.launch->global.leave_time(w, HEAP_FLAG, 1, false);
  SpinLock::Holder hold(heap_lock);
  const auto* found = heap.blocks.find(arguments[0]);
  if (!found) w.fault("bounds", lane, "it frees an address that malloc did not return, or frees it twice");
  heap_used -= found->value + 16;
  const Region oldest =
      exchange(freed[frees++ % count_of(freed)], Region{found->key, found->key + found->value});
  heap.blocks.erase(arguments[0]);
  free(reinterpret_cast<void*>(oldest.begin));
  return 0;
}

}  // namespace

bool find_in_heap(u64 address, Region& region) {
  SpinLock::Holder hold(heap_lock);
  const auto* block = heap.blocks.at_most(address);
  if (block)
    region = {block->key, block->key + block->value, true, reinterpret_cast<u8*>(block->key + block->value)};
  return block;
}

const char* place_in_heap(u64 address) {
  constexpr u64 NEAR = 16;
  SpinLock::Holder hold(heap_lock);
  const auto place_in = [&](u64 begin, u64 size, const char* state) {
    return begin && address + NEAR - begin < 2 * size + 2 * NEAR
               ? formatted("byte %lld of a block of %llu bytes from malloc%s", (long long)(address - begin),
                           (unsigned long long)size, state)
               : nullptr;
  };
  for (const Region& each : freed)
    if (address - each.begin < each.end - each.begin)
      return place_in(each.begin, each.end - each.begin, ", which has been freed,");
  const auto* block = heap.blocks.at_most(address + NEAR);
  return block ? place_in(block->key, block->value, "") : nullptr;
}

SystemCall find_system_call(const Text& name) {
  return name == "vprintf"        ? print
         : name == "__assertfail" ? fail_assertion
         : name == "malloc"       ? allocate
         : name == "free"         ? release
                                  : nullptr;
}
