// The operators that are both a method of Tensor and a function, as (name, schema, (arguments), parameters).
// The arguments after `self` are those of torch's schema, all of them, in order, and optional where they are.
// PTXWHEEL_IN_PLACE returns its tensor, and PTXWHEEL_RETURNING gives another result than one tensor.
// clang-format off

// Views and copies
PTXWHEEL_OPERATOR(as_strided, "as_strided", (size, stride, offset), IntArrayRef size, IntArrayRef stride,
                  optional<int64_t> offset = nullopt)
PTXWHEEL_OPERATOR(clone, "clone", (format), optional<MemoryFormat> format = nullopt)
PTXWHEEL_OPERATOR(detach, "detach", ())
PTXWHEEL_OPERATOR(expand, "expand", (size, implicit), IntArrayRef size, bool implicit = false)
PTXWHEEL_OPERATOR(expand_as, "expand_as", (other), const Tensor& other)
PTXWHEEL_OPERATOR(flatten, "flatten.using_ints", (first, last), int64_t first = 0, int64_t last = -1)
PTXWHEEL_OPERATOR(flip, "flip", (dims), IntArrayRef dims)
PTXWHEEL_OPERATOR(gather, "gather", (dim, index, false), int64_t dim, const Tensor& index)
PTXWHEEL_OPERATOR(index_select, "index_select", (dim, index), int64_t dim, const Tensor& index)
PTXWHEEL_OPERATOR(masked_select, "masked_select", (mask), const Tensor& mask)
PTXWHEEL_OPERATOR(narrow, "narrow", (dim, start, length), int64_t dim, int64_t start, int64_t length)
PTXWHEEL_OPERATOR(nonzero, "nonzero", ())
PTXWHEEL_OPERATOR(permute, "permute", (dims), IntArrayRef dims)
PTXWHEEL_OPERATOR(repeat, "repeat", (times), IntArrayRef times)
PTXWHEEL_OPERATOR(reshape, "reshape", (size), IntArrayRef size)
PTXWHEEL_OPERATOR(reshape_as, "reshape_as", (other), const Tensor& other)
PTXWHEEL_OPERATOR(select, "select.int", (dim, index), int64_t dim, int64_t index)
PTXWHEEL_OPERATOR(slice, "slice.Tensor", (dim, start, end, step), int64_t dim = 0,
                  optional<int64_t> start = nullopt, optional<int64_t> end = nullopt, int64_t step = 1)
PTXWHEEL_OPERATOR(squeeze, "squeeze", ())
PTXWHEEL_OPERATOR(squeeze, "squeeze.dim", (dim), int64_t dim)
PTXWHEEL_OPERATOR(t, "t", ())
PTXWHEEL_OPERATOR(transpose, "transpose.int", (a, b), int64_t a, int64_t b)
PTXWHEEL_OPERATOR(type_as, "type_as", (other), const Tensor& other)
PTXWHEEL_OPERATOR(unsqueeze, "unsqueeze", (dim), int64_t dim)
PTXWHEEL_OPERATOR(view, "view", (size), IntArrayRef size)
PTXWHEEL_OPERATOR(view, "view.dtype", (dtype), ScalarType dtype)
PTXWHEEL_OPERATOR(view_as, "view_as", (other), const Tensor& other)
PTXWHEEL_RETURNING(std::vector<Tensor>, chunk, "chunk", (count, dim), int64_t count, int64_t dim = 0)
PTXWHEEL_RETURNING(std::vector<Tensor>, split, "split.Tensor", (size, dim), int64_t size, int64_t dim = 0)
PTXWHEEL_RETURNING(std::vector<Tensor>, unbind, "unbind.int", (dim), int64_t dim = 0)
PTXWHEEL_IN_PLACE(copy_, "copy_", (source, non_blocking), const Tensor& source, bool non_blocking = false)
PTXWHEEL_IN_PLACE(masked_fill_, "masked_fill_.Scalar", (mask, value), const Tensor& mask, const Scalar& value)
PTXWHEEL_IN_PLACE(resize_, "resize_", (size, format), IntArrayRef size,
                  optional<MemoryFormat> format = nullopt)

// Element by element
#define PTXWHEEL_UNARY(name) PTXWHEEL_OPERATOR(name, #name, ()) PTXWHEEL_IN_PLACE(name##_, #name "_", ())
PTXWHEEL_UNARY(abs) PTXWHEEL_UNARY(ceil) PTXWHEEL_UNARY(cos) PTXWHEEL_UNARY(exp) PTXWHEEL_UNARY(floor)
PTXWHEEL_UNARY(log) PTXWHEEL_UNARY(neg) PTXWHEEL_UNARY(reciprocal) PTXWHEEL_UNARY(relu) PTXWHEEL_UNARY(round)
PTXWHEEL_UNARY(rsqrt) PTXWHEEL_UNARY(sigmoid) PTXWHEEL_UNARY(sin)
PTXWHEEL_UNARY(sqrt) PTXWHEEL_UNARY(square) PTXWHEEL_UNARY(tanh)
#undef PTXWHEEL_UNARY
#define PTXWHEEL_BINARY(name, Other, overload) \
  PTXWHEEL_OPERATOR(name, #name "." overload, (other), const Other& other) \
  PTXWHEEL_IN_PLACE(name##_, #name "_." overload, (other), const Other& other)
#define PTXWHEEL_WITH_EITHER(name) \
  PTXWHEEL_BINARY(name, Tensor, "Tensor") PTXWHEEL_BINARY(name, Scalar, "Scalar")
PTXWHEEL_WITH_EITHER(mul) PTXWHEEL_WITH_EITHER(div) PTXWHEEL_WITH_EITHER(eq) PTXWHEEL_WITH_EITHER(ne)
PTXWHEEL_WITH_EITHER(lt) PTXWHEEL_WITH_EITHER(le) PTXWHEEL_WITH_EITHER(gt) PTXWHEEL_WITH_EITHER(ge)
#undef PTXWHEEL_BINARY
#define PTXWHEEL_BINARY(name, Other, overload) \
  PTXWHEEL_OPERATOR(name, #name "." overload, (other, alpha), const Other& other, const Scalar& alpha = 1) \
  PTXWHEEL_IN_PLACE(name##_, #name "_." overload, (other, alpha), const Other& other, const Scalar& alpha = 1)
PTXWHEEL_WITH_EITHER(add) PTXWHEEL_WITH_EITHER(sub)
#undef PTXWHEEL_BINARY
#undef PTXWHEEL_WITH_EITHER
PTXWHEEL_OPERATOR(clamp, "clamp", (low, high), const optional<Scalar>& low,
                  const optional<Scalar>& high = nullopt)
PTXWHEEL_OPERATOR(clamp_min, "clamp_min", (low), const Scalar& low)
PTXWHEEL_OPERATOR(pow, "pow.Tensor_Scalar", (exponent), const Scalar& exponent)

// Reductions and products
#define PTXWHEEL_REDUCTION(name, overload) \
  PTXWHEEL_OPERATOR(name, #name, (dtype), optional<ScalarType> dtype = nullopt) \
  PTXWHEEL_OPERATOR(name, #name "." overload, (optional<IntArrayRef>(dims), keepdim, dtype), \
                    IntArrayRef dims, \
                    bool keepdim = false, optional<ScalarType> dtype = nullopt)
PTXWHEEL_REDUCTION(sum, "dim_IntList") PTXWHEEL_REDUCTION(mean, "dim")
#undef PTXWHEEL_REDUCTION
PTXWHEEL_OPERATOR(all, "all", ())
PTXWHEEL_OPERATOR(any, "any", ())
PTXWHEEL_OPERATOR(amax, "amax", (dims, keepdim), IntArrayRef dims = {}, bool keepdim = false)
PTXWHEEL_OPERATOR(argmax, "argmax", (dim, keepdim), optional<int64_t> dim = nullopt, bool keepdim = false)
PTXWHEEL_OPERATOR(argsort, "argsort", (dim, descending), int64_t dim = -1, bool descending = false)
PTXWHEEL_OPERATOR(argsort, "argsort.stable", (stable, dim, descending), bool stable, int64_t dim = -1,
                  bool descending = false)
PTXWHEEL_OPERATOR(bmm, "bmm", (other), const Tensor& other)
PTXWHEEL_OPERATOR(cumsum, "cumsum", (dim, dtype), int64_t dim, optional<ScalarType> dtype = nullopt)
PTXWHEEL_OPERATOR(matmul, "matmul", (other), const Tensor& other)
PTXWHEEL_OPERATOR(max, "max", ())
PTXWHEEL_OPERATOR(min, "min", ())
PTXWHEEL_OPERATOR(mm, "mm", (other), const Tensor& other)
PTXWHEEL_OPERATOR(softmax, "softmax.int", (dim, dtype), int64_t dim, optional<ScalarType> dtype = nullopt)
PTXWHEEL_RETURNING(bool, equal, "equal", (other), const Tensor& other)
PTXWHEEL_RETURNING(TwoTensors, max, "max.dim", (dim, keepdim), int64_t dim, bool keepdim = false)
PTXWHEEL_RETURNING(TwoTensors, min, "min.dim", (dim, keepdim), int64_t dim, bool keepdim = false)
PTXWHEEL_RETURNING(TwoTensors, sort, "sort", (dim, descending), int64_t dim = -1, bool descending = false)
PTXWHEEL_RETURNING(TwoTensors, sort, "sort.stable", (stable, dim, descending), optional<bool> stable,
                   int64_t dim = -1, bool descending = false)
PTXWHEEL_RETURNING(TwoTensors, topk, "topk", (k, dim, largest, sorted), int64_t k, int64_t dim = -1,
                   bool largest = true, bool sorted = true)
// clang-format on
