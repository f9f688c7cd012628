#include "lanewise.hpp"

void blend(u32* target, const u32* values, u32 lanes) {
  FOR_LANES(lane, lanes) target[lane] = values[lane];
}
void blend(u64* target, const u64* values, u32 lanes) {
  FOR_LANES(lane, lanes) target[lane] = values[lane];
}

void in_each_lane(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    u64 sources[4] = {};
    for (int index = 1; index < i.count; ++index) sources[index - 1] = w.get(i.operands[index], lane);
    w.set(i.operands[0], lane, i.scalar(i, {sources[0], sources[1], sources[2], sources[3]}));
  }
}
