// What the driver supplies to device code: printf, assert, malloc and free.
#include <map>

#include "machine/memory.hpp"

namespace {

constexpr u64 HEAP_BYTES = 8 << 20;  // the driver's default
constexpr size_t LONGEST_STRING = 1 << 16, MOST_OUTPUT = 1 << 24;

// Like a context's heap, it outlasts launches and modules.
SpinLock heap_lock;
auto& heap_blocks = *new std::map<u64, u64>;
u64 heap_used = 0;

std::string read_string(Warp& w, int lane, u64 address, size_t longest = LONGEST_STRING) {
  if (!address) return "(null)";
  std::string text;
  while (text.size() < longest)
    if (const char next = *locate(w, lane, Space::GENERIC, address++, 1, 1, false).at) text += next;
    else break;
  return text;
}

u64 print(Warp& w, int lane, const u64* arguments) {
  const std::string format = read_string(w, lane, arguments[0]);
  u64 next = arguments[1], count = 0;
  const auto take = [&](u32 size) {
    u64 value = 0;
    next = round_up(next, size) + size, ++count;
    memcpy(&value, locate(w, lane, Space::GENERIC, next - size, size, size, false).at, size);
    return value;
  };
  std::string text;
  for (size_t at = 0; at < format.size(); ++at) {
    const size_t end =
        format[at] == '%' ? format.find_first_not_of("-+ #0123456789.*hlzjt", at + 1) : format.npos;
    if (end == format.npos) {
      text += format[at];
      continue;
    }
    std::string spec;
    bool is_long = false;
    for (char each : format.substr(at, end - at))
      if (each == '*') spec += std::to_string(std::clamp(i32(take(4)), -4096, 4096));
      else if (strchr("lzjt", each)) is_long = true;
      else spec += each;
    const char kind = format[end];
    const size_t point = spec.find('.'),
                 longest = point == spec.npos ? LONGEST_STRING : atoi(&spec[point + 1]);
    if (kind == '%') text += '%';
    else if (strchr("diouxX", kind) && is_long)
      text += formatted((spec + "ll" + kind).c_str(), (long long)take(8));
    else if (strchr("diouxXc", kind)) text += formatted((spec + kind).c_str(), int(take(4)));
    else if (strchr("aAeEfFgG", kind)) text += formatted((spec + kind).c_str(), bits_as<double>(take(8)));
    else if (kind == 's')
      text += formatted((spec + kind).c_str(), read_string(w, lane, take(8), longest).c_str());
    else if (kind == 'p') text += formatted((spec + kind).c_str(), reinterpret_cast<void*>(take(8)));
    else text += format.substr(at, end + 1 - at);
    at = end;
  }
  SpinLock::Holder hold(w.launch->lock);
  if (w.launch->output.size() < MOST_OUTPUT) w.launch->output += text;
  return count;
}

u64 fail_assertion(Warp& w, int lane, const u64* arguments) {
  w.fault("assert", lane,
          formatted("the assertion `%s` failed, at %s:%u", read_string(w, lane, arguments[0]).c_str(),
                    read_string(w, lane, arguments[1]).c_str(), u32(arguments[2])));
}

u64 allocate(Warp&, int, const u64* arguments) {
  const u64 size = arguments[0];
  SpinLock::Holder hold(heap_lock);
  if (size > HEAP_BYTES || heap_used + size + 16 > HEAP_BYTES) return 0;
  void* block = malloc(size + 16);  // the gap keeps an overrun from landing in the next block
  if (!block) return 0;
  memset(block, 0xFF, size);
  heap_blocks[u64(block)] = size, heap_used += size + 16;
  return u64(block);
}

u64 release(Warp& w, int lane, const u64* arguments) {
  if (!arguments[0]) return 0;
  SpinLock::Holder hold(heap_lock);
  const auto found = heap_blocks.find(arguments[0]);
  if (found == heap_blocks.end())
    w.fault("bounds", lane, "it frees an address that malloc did not return, or frees it twice");
  heap_used -= found->second + 16;
  heap_blocks.erase(found);
  free(reinterpret_cast<void*>(arguments[0]));
  return 0;
}

}  // namespace

bool find_in_heap(u64 address, Region& region) {
  SpinLock::Holder hold(heap_lock);
  auto after = heap_blocks.upper_bound(address);
  if (after == heap_blocks.begin()) return false;
  --after;
  return region = {after->first, after->first + after->second, true}, true;
}

SystemCall find_system_call(const std::string& name) {
  return name == "vprintf"        ? print
         : name == "__assertfail" ? fail_assertion
         : name == "malloc"       ? allocate
         : name == "free"         ? release
                                  : nullptr;
}
