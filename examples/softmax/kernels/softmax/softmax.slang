// Softmax over rows, in fp32. A workgroup takes one row at a time, and a thread every THREADS-th column.
import reduction;

[SpecializationConstant] const bool LOG = false;

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void softmax(uniform ELEMENT* y, uniform ELEMENT* x, uniform uint rows, uniform uint columns,
             uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  for (uint row = group; row < rows; row += WorkgroupCount().x) {
    const uint64_t first = uint64_t(row) * columns;
    float largest = x[first], sum = 0;
    for (uint i = thread; i < columns; i += THREADS) largest = max(largest, float(x[first + i]));
    largest = reduce(Operation.Largest, largest, thread);
    for (uint i = thread; i < columns; i += THREADS) sum += exp(x[first + i] - largest);
    sum = reduce(Operation.Sum, sum, thread);
    for (uint i = thread; i < columns; i += THREADS) {
      const float shifted = x[first + i] - largest;
      y[first + i] = ELEMENT(LOG ? shifted - log(sum) : exp(shifted) / sum);
    }
  }
}
