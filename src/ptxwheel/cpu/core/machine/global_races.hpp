// Finds accesses to global memory that nothing orders, within a cluster and between clusters.
//
// Within a cluster, what a warp knows decides, as in races.hpp. Between clusters there is one clock. A fence
// or a release publishes all that its warp knows, at the clock's next tick. A later write leaves that time
// with its flag, a strong read of the flag moves the reader's horizon there, and all that was published by
// then is in order.
#pragma once

#include "machine/races.hpp"

// Bytes that neighbouring lanes touch in turn.
struct Run {
  u8* at;
  u64 bytes;
  u8 lane;            // the first, or SEVERAL_LANES plus that if they all touch every byte, or ANY_LANE
  u8 lane_bytes_log;  // WHOLE_RUN unless the lanes take turns
  bool is_alone;      // no other lane runs the instruction

  static constexpr u8 WHOLE_RUN = 7;
};

class GlobalShadow {
 public:
  explicit GlobalShadow(u64 expected_bytes);
  GlobalShadow(const GlobalShadow&) = delete;
  ~GlobalShadow();

  // With `data` it also stores that, since two writes of one value are no race, and says if memory changed.
  bool touch(Warp& w, Access access, const Run& run, const u8* data = nullptr);
  // Without a fence, a flag still says that the reads before it are over, which CUB relies on.
  void publish(Warp& w, bool only_reads);
  // Before a write that may set a flag, and after a read of one. An atomic does both, around its update and
  // holding `atomics_lock`, so that it can tell other warps' times from its own.
  void leave_time(const Warp& w, const u8* flag, u32 bytes, bool is_atomic);
  void take_time(Warp& w, const u8* flag, u32 bytes, bool of_atomics);

  SpinLock atomics_lock;

 private:
  struct Page;
  class Visit;

  Buffer<Page*> buckets;
  u32 bucket_bits, page_count = 0;
  SpinLock lock;              // guards the rest
  SortedMap publications[2];  // their times, by cluster, warp and step: of all uses, and of reads alone
  u32 clock = 1;
  u32 flag_times[2][1024] = {};  // left by stores and by atomics; flags that share an entry hide races

  Page& page_of(u64 address);
};
