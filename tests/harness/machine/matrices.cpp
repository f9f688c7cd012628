// Matrix instructions. A wgmma only takes effect at its wait; until then its sums read as NaN.
#include <algorithm>
#include <array>
#include <deque>

#include "internal.hpp"

namespace machine {
namespace {

// Where a lane's i-th element of an A operand or of a sum lies in the warp's 16 rows.
int row_of(int lane, int i) { return lane / 4 + i / 2 % 2 * 8; }
int column_of(int lane, int i) { return lane % 4 * 2 + i % 2 + i / 4 * 8; }
u16 element(const u32* registers, int i) { return registers[i / 2] >> i % 2 * 16; }

constexpr int MAX_N = 256;
using Left = float[16][16];

// sums (16xN) += a (16 x depth) * b (depth x N), with the sums in the lanes' registers.
template <int WIDTH, class Sums>
void multiply(const Left& a, const float (*b)[WIDTH], int depth, int n, Sums sums) {
  float product[16][WIDTH];
  for (int row = 0; row < 16; ++row)
    for (int first = 0; first < n; first += 8) {
      float eight[8] = {};
      for (int k = 0; k < depth; ++k)
        for (int j = 0; j < 8; ++j) eight[j] += a[row][k] * b[k][first + j];
      std::copy_n(eight, 8, product[row] + first);
    }
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < n / 2; ++i) sums(lane)[i] += product[row_of(lane, i)][column_of(lane, i)];
}

struct Product {
  Wgmma operands;
  u64 issued;
  int group;
  std::array<float*, 32> sums;
  std::array<const u32*, 32> a_registers;
  u32 a_at_issue[32][4];
  std::vector<float> sums_at_issue;  // empty if an earlier product holds them
};

struct WarpProducts {
  std::deque<Product> pending;
  int groups;
  bool fenced;
} products[MAX_WARPS];

struct Descriptor {
  u32 start, leading, stride;

  explicit Descriptor(u64 bits) : start(field(bits)), leading(field(bits >> 16)), stride(field(bits >> 32)) {
    if (bits >> 46 != 1 << 16)
      fail("only the 128-byte swizzle is emulated, and the descriptor is %llx", bits);
  }

  static u32 field(u64 bits) { return (bits & 0x3FFF) << 4; }

  // Of eight elements that run along k, and of eight that run along m or n.
  u32 along_depth(int mn, int k) const { return swizzle(start + mn % 8 * 128 + mn / 8 * stride + k * 2); }
  u32 along_width(int mn, int k) const {
    return swizzle(start + mn % 64 * 2 + mn / 64 * leading + k % 8 * 128 + k / 8 * stride);
  }
};

void read_operands(const Product& product, Left& a, float (*b)[MAX_N]) {
  const Wgmma& operands = product.operands;
  const float* widened = widening_table(operands.bfloat);
  const auto read = [&](u32 address, float* first, int step) {
    const auto* eight = static_cast<const u16*>(shared_for_async_read(address, product.issued));
    for (int i = 0; i < 8; ++i) first[i * step] = widened[eight[i]];
  };
  const Descriptor right(operands.b_descriptor);
  if (operands.a_registers) {
    for (int lane = 0; lane < 32; ++lane) {
      if (memcmp(product.a_registers[lane], product.a_at_issue[lane], 16))
        fail("wgmma's A changed before its wait");
      for (int i = 0; i < 8; ++i)
        a[row_of(lane, i)][column_of(lane, i)] = widened[element(product.a_at_issue[lane], i)];
    }
    for (int k = 0; k < 16; ++k)
      for (int n = 0; n < operands.n; n += 8) read(right.along_width(n, k), &b[k][n], 1);
    return;
  }
  const Descriptor left(operands.a_descriptor);
  for (int k = 0; k < 16; k += 8) {
    for (int row = 0; row < 16; ++row) read(left.along_depth(warp() % 4 * 16 + row, k), &a[row][k], 1);
    for (int n = 0; n < operands.n; ++n) read(right.along_depth(n, k), &b[k][n], MAX_N);
  }
}

void complete(const Product& product) {
  const int count = product.operands.n / 2;
  for (int lane = 0; lane < 32; ++lane) {
    float* sums = product.sums[lane];
    if (!product.sums_at_issue.empty()) {
      if (!std::all_of(sums, sums + count, [](float x) { return x != x; }))
        fail("wgmma's sums changed before its wait");
      std::copy_n(&product.sums_at_issue[lane * count], count, sums);
    }
    if (!product.operands.add) std::fill_n(sums, count, 0.0f);
  }
  Left a;
  float b[16][MAX_N];
  read_operands(product, a, b);
  multiply(a, b, 16, product.operands.n, [&](int lane) { return product.sums[lane]; });
}

}  // namespace

void load_matrices(u32* registers, u32 row_address, bool transposed) {
  struct {
    u32* registers;
    const u16* row;
  } own{registers, static_cast<const u16*>(shared_for_read(row_address, 16))};
  as_warp("ldmatrix", own, [=](auto lanes) {
    for (int lane = 0; lane < 32; ++lane)
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto at = [&](int row, int column) -> u32 {
          return transposed ? lanes[8 * matrix + column]->row[row] : lanes[8 * matrix + row]->row[column];
        };
        lanes[lane]->registers[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
      }
  });
}

void store_matrices(const u32* registers, u32 row_address) {
  struct {
    const u32* registers;
    u32* row;
  } own{registers, static_cast<u32*>(shared_for_write(row_address, 16))};
  as_warp("stmatrix", own, [](auto lanes) {
    for (int lane = 0; lane < 32; ++lane)
      for (int matrix = 0; matrix < 4; ++matrix)
        lanes[8 * matrix + lane / 4]->row[lane % 4] = lanes[lane]->registers[matrix];
  });
}

void mma(float* d, const u32* a, const u32* b, int depth, bool bfloat) {
  struct { float* d; const u32 *a, *b; } own{d, a, b};
  as_warp("mma", own, [=](auto lanes) {
    const float* widened = widening_table(bfloat);
    Left left;
    float right[16][8];
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < depth / 2; ++i)
        left[row_of(lane, i)][column_of(lane, i)] = widened[element(lanes[lane]->a, i)];
      for (int i = 0; i < depth / 4; ++i)
        right[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] = widened[element(lanes[lane]->b, i)];
    }
    multiply(left, right, depth, 8, [&](int lane) { return lanes[lane]->d; });
  });
}

void wgmma(const Wgmma& operands) {
  Wgmma own = operands;
  as_warp("wgmma", own, [&](auto lanes) {
    WarpProducts& state = products[warp()];
    if (!state.fenced) fail("wgmma with no fence since the last wait");
    const bool held = std::any_of(state.pending.begin(), state.pending.end(),
                                  [&](const Product& earlier) { return earlier.sums[0] == lanes[0]->d; });
    Product& product = state.pending.emplace_back(Product{own, now(), state.groups});
    for (int lane = 0; lane < 32; ++lane) {
      const Wgmma& other = *lanes[lane];
      if (other.a_descriptor != own.a_descriptor || other.b_descriptor != own.b_descriptor)
        fail("the lanes disagree on wgmma's descriptors");
      product.sums[lane] = other.d, product.a_registers[lane] = other.a_registers;
      if (other.a_registers) memcpy(product.a_at_issue[lane], other.a_registers, 16);
      if (held) continue;
      product.sums_at_issue.insert(product.sums_at_issue.end(), other.d, other.d + own.n / 2);
      memset(other.d, POISON_BYTE, own.n / 2 * sizeof(float));
    }
  });
}

// The hardware may or may not hold a warp until the rest of its warpgroup comes, so try both.
void wgmma_fence() {
  if (block_coin()) barrier(FIRST_INTERNAL_BARRIER + warp() / 4, 128, true);
  if (gather_warp("wgmma.fence", nullptr)) products[warp()].fenced = true;
}

void wgmma_commit() {
  if (gather_warp("wgmma.commit_group", nullptr)) ++products[warp()].groups;
}

void wgmma_wait(int pending) {
  if (!gather_warp("wgmma.wait_group", nullptr)) return;
  WarpProducts& state = products[warp()];
  for (; !state.pending.empty() && state.pending.front().group < state.groups - pending;
       state.pending.pop_front())
    complete(state.pending.front());
  state.fenced = false;
}

void reset_products() {
  for (u32 index = 0; index < blockDim.x / 32; ++index)
    products[index].pending.clear(), products[index].fenced = false;
}

void check_products_idle() {
  for (u32 index = 0; index < blockDim.x / 32; ++index)
    if (!products[index].pending.empty()) fail("warp %u ends with a wgmma in flight", index);
}

}  // namespace machine
