// Tries what matrix.slang relies on, since some drivers report a subgroup size or matrices that they lack.
// It counts the threads that found everything right.
#include "common/matrices.slang"

static const int PITCH = 2;  // chunks, of which a row of any shape has at most two

groupshared uint4 operands[16 * PITCH];
groupshared float factors[M];
groupshared float results[SUBGROUPS * M * N];

float operand(int row, int column) { return (row + 2 * column) % 5; }

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void probe(uniform uint* passed, int thread: SV_GroupIndex) {
  if (thread < 16 * PITCH) {
    const int row = thread / PITCH, first = thread % PITCH * 8;
    uint4 pairs;
    for (int i = 0; i < 4; ++i)
      pairs[i] = packHalf2x16(float2(operand(row, first + 2 * i), operand(row, first + 2 * i + 1)));
    operands[thread] = pairs;
  }
  if (thread < M) factors[thread] = thread + 1;
  for (int i = thread; i < SUBGROUPS * M * N; i += THREADS) results[i] = -1;
  barrier();

  bool is_right = WaveActiveCountBits(true) == SUBGROUP_SIZE;
  const Left left = Left.Load<BY_ROW>(operands, 0, PITCH);
  Sums sums = add_product(Sums(0.0), left, Right.Load<BY_ROW>(operands, 0, PITCH));
  sums = add_product(sums, left, Right.Load<BY_COLUMN>(operands, 0, PITCH));
  sums = sums * Sums.Load<BY_COLUMN>(factors, 0, 0);
  sums.Store<BY_ROW>(results, min(subgroup(), SUBGROUPS - 1) * M * N, N);
  barrier();

  for (int i = thread; i < SUBGROUPS * M * N; i += THREADS) {
    const int row = i / N % M, column = i % N;
    float expected = 0;
    for (int k = 0; k < K; ++k) expected += operand(row, k) * (operand(k, column) + operand(column, k));
    if (results[i] != expected * (row + 1)) is_right = false;
  }
  if (is_right) InterlockedAdd(*passed, 1);
}
