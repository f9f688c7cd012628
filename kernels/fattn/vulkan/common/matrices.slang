// Cooperative matrices of fp16 with fp32 sums. A shape cannot be a specialization constant, so there is a
// module for each: M x K times K x N. Nothing depends on which lane holds which element.
#pragma once

#include "elements.slang"

using namespace linalg;

// The pipeline is made for subgroups of exactly this size.
[SpecializationConstant] const int SUBGROUP_SIZE = 32;
static const int SUBGROUPS = THREADS / SUBGROUP_SIZE;

typealias Left = CoopMat<half, MemoryScope.Subgroup, M, K, CoopMatMatrixUse.MatrixA>;
typealias Right = CoopMat<half, MemoryScope.Subgroup, K, N, CoopMatMatrixUse.MatrixB>;
typealias Sums = CoopMat<float, MemoryScope.Subgroup, M, N, CoopMatMatrixUse.MatrixAccumulator>;

static const CoopMatMatrixLayout BY_ROW = CoopMatMatrixLayout.RowMajor;
static const CoopMatMatrixLayout BY_COLUMN = CoopMatMatrixLayout.ColumnMajor;

Sums add_product(Sums sums, Left left, Right right) { return coopMatMulAdd<float, false>(left, right, sums); }

int subgroup() {
  return spirv_asm {
    OpCapability GroupNonUniform;
    result:$$int = OpLoad builtin(SubgroupId:int)
  };
}
