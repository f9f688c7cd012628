// Reductions over a workgroup. They use no subgroup operation, since a subgroup may have 4 to 128 lanes.
module reduction;

public static const uint THREADS = 128;  // the most that every device allows

public enum Operation { Largest, Sum }

groupshared float partial[THREADS];

// Every thread calls this, and gets the result.
public float reduce(Operation operation, float value, uint thread) {
  partial[thread] = value;
  for (uint step = THREADS / 2; step > 0; step /= 2) {
    GroupMemoryBarrierWithGroupSync();
    if (thread < step) {
      const float other = partial[thread + step];
      partial[thread] = operation == Operation.Sum ? partial[thread] + other : max(partial[thread], other);
    }
  }
  GroupMemoryBarrierWithGroupSync();
  const float result = partial[0];
  GroupMemoryBarrierWithGroupSync();  // before the next call writes
  return result;
}
