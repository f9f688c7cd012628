// Special registers.
#include "machine/machine.hpp"

namespace {

#define VALUE(expression)                                        \
  [](const Warp& w, int lane, const Special& special) -> u64 {   \
    [[maybe_unused]] const Request& request = w.launch->request; \
    [[maybe_unused]] const i64 axis = special.argument;          \
    return expression;                                           \
  }

u64 thread_index(const Warp& w, int lane, const Special& special) {
  u32 thread = w.index * LANES + lane;
  for (int axis = 0; axis < special.argument; ++axis) thread /= w.launch->request.block[axis];
  return thread % w.launch->request.block[special.argument];
}

// The driver tells cooperative groups in two of these where a cooperative grid's barrier is.
u64 environment(const Warp& w, int, const Special& special) {
  const u64 workspace = w.launch->request.cooperative ? u64(w.launch->grid_workspace) : 0;
  return special.argument == 1 ? workspace >> 32 : special.argument == 2 ? u32(workspace) : 0;
}

// Cooperative groups keep their own barriers in a part of shared memory that the driver sets aside.
u64 reserved_memory(const Warp& w, int, const Special&) {
  return SHARED_BASE + w.block->shared_bytes - RESERVED_SHARED_BYTES;
}

struct Named {
  const char* name;
  decltype(Special::value) value;
};

const Named VECTORS[] = {
    {"%tid", thread_index},
    {"%ntid", VALUE(request.block[axis])},
    {"%ctaid", VALUE(w.block->index[axis])},
    {"%nctaid", VALUE(request.grid[axis])},
    {"%clusterid", VALUE(w.block->index[axis] / request.cluster[axis])},
    {"%nclusterid", VALUE(request.grid[axis] / request.cluster[axis])},
    {"%cluster_ctaid", VALUE(w.block->index[axis] % request.cluster[axis])},
    {"%cluster_nctaid", VALUE(request.cluster[axis])},
};

const Named SCALARS[] = {
    {"%laneid", VALUE(lane)},
    {"%warpid", VALUE(w.index)},
    {"%nwarpid", VALUE(64)},
    {"%smid",
     VALUE((w.block->index[0] + u64(w.block->index[1]) * request.grid[0]) % request.multiprocessors)},
    {"%nsmid", VALUE(request.multiprocessors)},
    {"%lanemask_eq", VALUE(1u << lane)},
    {"%lanemask_lt", VALUE((1u << lane) - 1)},
    {"%lanemask_le", VALUE((2u << lane) - 1)},
    {"%lanemask_gt", VALUE(~((2u << lane) - 1))},
    {"%lanemask_ge", VALUE(~((1u << lane) - 1))},
    {"%cluster_ctarank", VALUE(w.block->rank)},
    {"%cluster_nctarank", VALUE(w.launch->blocks_per_cluster)},
    {"%is_explicit_cluster",
     VALUE(w.launch->blocks_per_cluster > 1 || w.launch->kernel.bounds.required_cluster[0])},
    {"%dynamic_smem_size", VALUE(request.dynamic_shared)},
    {"%total_smem_size", VALUE(w.launch->kernel.static_shared + request.dynamic_shared)},
};

// All of them count the host's nanoseconds.
const Named CLOCKS[] = {
    {"%clock", VALUE(u32(nanoseconds()))},          {"%clock64", VALUE(nanoseconds())},
    {"%clock_hi", VALUE(nanoseconds() >> 32)},      {"%globaltimer", VALUE(nanoseconds())},
    {"%globaltimer_lo", VALUE(u32(nanoseconds()))}, {"%globaltimer_hi", VALUE(nanoseconds() >> 32)},
};

}  // namespace

bool find_special(const Text& name, Special& special) {
  for (const Named& each : VECTORS)
    for (int axis = 0; axis < 3 && name.starts_with(each.name); ++axis)
      if (name == formatted("%s.%c", each.name, "xyz"[axis])) special = {each.value, axis};
  for (const Named& each : SCALARS)
    if (name == each.name) special = {each.value};
  for (const Named& each : CLOCKS)
    if (name == each.name) special = {each.value, 0, 0, {}, true};
  if (name == "%reserved_smem_offset_1") special = {reserved_memory, 0, 0, {}, false, true};
  for (int number = 0; number < 32 && name.starts_with("%envreg"); ++number)
    if (name == formatted("%%envreg%d", number)) special = {environment, number};
  special.varies_by_lane = name.starts_with("%tid") || name.starts_with("%lane");
  return special.value;
}

u64 shared_variable_address(const Warp& w, int, const Special& special) {
  return (w.block->rank << RANK_SHIFT) + w.launch->kernel.shared_offsets[special.argument] + special.addend;
}
