// What a tensor says of itself, and how new ones are made.
#include "python_c.h"
#include "torch_c.h"

using namespace ptxwheel::aten;

namespace c10 {
size_t elementSize(ScalarType dtype) {
  TORCH_CHECK(dtype != ScalarType::Undefined, "An undefined tensor has no element size");
  return aoti_torch_dtype_element_size(int32_t(dtype));
}

std::ostream& operator<<(std::ostream& out, DeviceType type) {
  if (type == kCPU || type == kCUDA || type == kMeta)
    return out << (type == kCPU ? "cpu" : type == kCUDA ? "cuda" : "meta");
  return out << "device type " << int(type);
}

Device::Device(const std::string& name) {
  uint32_t type;
  int32_t index;
  check(torch_parse_device_string(name.c_str(), &type, &index), "Invalid device string: '", name, "'");
  *this = Device(DeviceType(type), index);
}

caffe2::TypeMeta get_default_dtype() {
  return scalarTypeToTypeMeta(askTorch<ScalarType>("setting", "get_default_dtype"));
}

void Scalar::overflow(ScalarType wanted) {
  AT_ERROR("value cannot be converted to type ", scalarTypeToTypeMeta(wanted), " without overflow");
}

bool GradMode::is_enabled() { return aoti_torch_grad_mode_is_enabled(); }
void GradMode::set_enabled(bool enabled) { aoti_torch_grad_mode_set_enabled(enabled); }
}  // namespace c10

std::string_view caffe2::TypeMeta::name() const {
  using namespace c10;
  static const std::map<ScalarType, std::string_view> compilers_names = {
      {kByte, "unsigned char"},      {kChar, "signed char"},          {kShort, "short int"},
      {kLong, "long int"},           {kUInt16, "short unsigned int"}, {kUInt32, "unsigned int"},
      {kUInt64, "long unsigned int"}};
  if (compilers_names.count(dtype_)) return compilers_names.at(dtype_);
#define PTXWHEEL_NAME(type, name, number) \
  if (dtype_ == ScalarType::name) return #type;
  PTXWHEEL_FOR_SCALAR_TYPES(PTXWHEEL_NAME)
  return toString(dtype_);
}

void ptxwheel::aten::warn(const char* function, const char* file, int line, const std::string& message) {
  aoti_torch_warn(function, file, line, message.c_str());
}

namespace at {
namespace {
constexpr const char* kNoShape = "This tensor has no plain sizes and strides";
constexpr const char* kNoData = "Cannot access data pointer of Tensor that doesn't have storage";

inline int64_t wrapped(IntArrayRef values, int64_t dim) {
  int64_t dims = values.size();
  TORCH_CHECK_INDEX(dims, "Dimension specified as ", dim, " but tensor has no dimensions");
  TORCH_CHECK_INDEX(-dims <= dim && dim < dims, "Dimension out of range (expected to be in range of [", -dims,
                    ", ", dims - 1, "], but got ", dim, ")");
  return values[dim < 0 ? dim + dims : dim];
}

std::vector<int64_t> contiguousStrides(IntArrayRef size) {
  std::vector<int64_t> strides(size.size(), 1);
  for (size_t i = size.size(); i > 1; --i)
    strides[i - 2] = uint64_t(strides[i - 1]) * std::max<int64_t>(size[i - 1], 1);
  return strides;
}

// `options`, with what they leave open taken from `like`.
TensorOptions completed(TensorOptions options, const Tensor& like) {
  if (!options.chosen.dtype) options.chosen.dtype = like.scalar_type();
  if (!options.chosen.device) options.chosen.device = like.device();
  return options;
}

// A tensor can be filled only before it requires a gradient.
Tensor finished(Tensor tensor, const TensorOptions& options) {
  if (options.chosen.requires_grad) tensor.set_requires_grad(true);
  return tensor;
}

optional<MemoryFormat> either(const TensorOptions& options, optional<MemoryFormat> format) {
  TORCH_CHECK(!format || !options.chosen.format,
              "Cannot set memory_format both in TensorOptions and explicit argument");
  return format ? format : options.chosen.format;
}
}  // namespace

Tensor Tensor::adopt(Handle handle) {
  Tensor tensor;
  tensor.handle_ = handle;
  if (!get<bool>(kNoShape, aoti_torch_is_defined, handle)) tensor.reset();
  return tensor;
}

Handle Tensor::handle() const {
  if (handle_) return handle_;
  static std::atomic<Handle> undefined;
  if (!undefined) undefined = get<Handle>(kNoShape, aoti_torch_new_uninitialized_tensor);
  return undefined;
}

Handle Tensor::share() const { return get<Handle>(kNoShape, aoti_torch_new_tensor_handle, handle()); }

void Tensor::reset() {
  // A static tensor outlives Python, which may not have been asked for this function yet.
  if (Handle handle = std::exchange(handle_, nullptr); handle && Py_IsInitialized())
    aoti_torch_delete_tensor_object(handle);
}

int64_t Tensor::dim() const { return get<int64_t>(kNoShape, aoti_torch_get_dim, handle()); }
int64_t Tensor::numel() const { return get<int64_t>(kNoShape, aoti_torch_get_numel, handle()); }
int64_t Tensor::storage_offset() const {
  return get<int64_t>(kNoShape, aoti_torch_get_storage_offset, handle());
}
IntArrayRef Tensor::sizes() const {
  return {get<int64_t*>(kNoShape, aoti_torch_get_sizes, handle()), size_t(dim())};
}
IntArrayRef Tensor::strides() const {
  return {get<int64_t*>(kNoShape, aoti_torch_get_strides, handle()), size_t(dim())};
}
int64_t Tensor::size(int64_t dim) const { return wrapped(sizes(), dim); }
int64_t Tensor::stride(int64_t dim) const { return wrapped(strides(), dim); }
Layout Tensor::layout() const { return Layout(get<int32_t>(kNoShape, aoti_torch_get_layout, handle())); }
void* Tensor::data_ptr() const { return get<void*>(kNoData, torch_get_mutable_data_ptr, handle()); }
const void* Tensor::const_data_ptr() const {
  return get<const void*>(kNoData, torch_get_const_data_ptr, handle());
}

ScalarType Tensor::scalar_type() const {
  return handle_ ? ScalarType(get<int32_t>(kNoShape, aoti_torch_get_dtype, handle_)) : ScalarType::Undefined;
}

void Tensor::expect(ScalarType dtype) const {
  TORCH_CHECK(scalar_type() == dtype, "expected scalar type ", dtype, " but found ", scalar_type());
}

Device Tensor::device() const {
  constexpr const char* none = "tensor does not have a device";
  TORCH_CHECK(handle_, none);
  return Device(DeviceType(get<int32_t>(none, aoti_torch_get_device_type, handle_)),
                get<int32_t>(none, aoti_torch_get_device_index, handle_));
}

bool Tensor::is_contiguous(MemoryFormat format) const {
  if (format != MemoryFormat::Contiguous) return askTorch<bool>("is_contiguous", *this, format);
  return get<bool>(kNoShape, aoti_torch_is_contiguous, handle());
}

bool Tensor::requires_grad() const { return defined() && askTorch<bool>("requires_grad", *this); }

const Tensor& Tensor::set_requires_grad(bool required) const {
  TORCH_CHECK(!required || is_floating_point() || is_complex(),
              "Only Tensors of floating point and complex dtype can require gradients");
  check(torch_set_requires_grad(handle(), required),
        "This tensor cannot change whether it requires a gradient");
  return *this;
}

Scalar Tensor::item() const { return callFor<Scalar>("item", {*this}); }

Tensor Tensor::to(TensorOptions options, bool non_blocking, bool copy, optional<MemoryFormat> format) const {
  auto& chosen = options.chosen;
  TORCH_CHECK(!chosen.requires_grad,
              "Tensor::to takes no requires_grad: call set_requires_grad on its result");
  return call("to.dtype_layout", {*this, chosen.dtype, nullopt, chosen.device, chosen.pinned, non_blocking,
                                  copy, either(options, format)});
}

Tensor Tensor::new_empty(IntArrayRef size, TensorOptions options) const {
  return empty(size, completed(options, *this));
}

Tensor& Tensor::fill_(const Scalar& value) const {
  bool is_exact = value.isFloatingPoint() || (value.toLong() >= 0 && value.toLong() < int64_t(1) << 53);
  if (!is_exact || aoti_torch_aten_fill__Scalar(handle(), value.toDouble()))
    call("fill_.Scalar", {*this, value});
  return const_cast<Tensor&>(*this);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, TensorOptions options) {
  auto& chosen = options.chosen;
  Device device = options.device();
  // Allocating is the commonest call, and this function of torch's skips the search for an operator.
  if (Handle handle;
      chosen.dtype && !chosen.pinned && size.size() == stride.size() &&
      !aoti_torch_empty_strided(size.size(), size.data(), stride.data(), int32_t(*chosen.dtype),
                                int32_t(device.type()), device.index(), &handle)) {
    return finished(Tensor::adopt(handle), options);
  }
  return finished(call("empty_strided", {size, stride, chosen.dtype, nullopt, chosen.device, chosen.pinned}),
                  options);
}

Tensor empty(IntArrayRef size, TensorOptions options, optional<MemoryFormat> format) {
  auto& chosen = options.chosen;
  if (!(format = either(options, format))) return empty_strided(size, contiguousStrides(size), options);
  return finished(
      call("empty.memory_format", {size, chosen.dtype, nullopt, chosen.device, chosen.pinned, format}),
      options);
}

Tensor empty_like(const Tensor& like, TensorOptions options, optional<MemoryFormat> format) {
  auto& chosen = options.chosen;
  if (!(format = either(options, format)) && like.layout() == kStrided && like.is_contiguous()) {
    return empty_strided(like.sizes(), like.strides(), completed(options, like));
  }
  return finished(call("empty_like", {like, chosen.dtype, nullopt, chosen.device, chosen.pinned, format}),
                  options);
}

Tensor zeros(IntArrayRef size, TensorOptions options) {
  return finished(empty(size, options.requires_grad(false)).zero_(), options);
}

Tensor ones(IntArrayRef size, TensorOptions options) { return full(size, 1.0, options); }

Tensor full(IntArrayRef size, const Scalar& value, TensorOptions options) {
  if (!options.chosen.dtype && !value.isFloatingPoint()) options.chosen.dtype = value.type();
  return finished(empty(size, options.requires_grad(false)).fill_(value), options);
}

Tensor zeros_like(const Tensor& like, TensorOptions options, optional<MemoryFormat> format) {
  return finished(empty_like(like, options.requires_grad(false), format).zero_(), options);
}

Tensor full_like(const Tensor& like, const Scalar& value, TensorOptions options,
                 optional<MemoryFormat> format) {
  return finished(empty_like(like, options.requires_grad(false), format).fill_(value), options);
}

Tensor& Tensor::zero_() const {
  if (aoti_torch_zero_(handle())) call("zero_", {*this});
  return const_cast<Tensor&>(*this);
}

Tensor arange(const Scalar& start, const Scalar& end, const Scalar& step, TensorOptions options) {
  auto& chosen = options.chosen;
  return finished(
      call("arange.start_step", {start, end, step, chosen.dtype, nullopt, chosen.device, chosen.pinned}),
      options);
}

Tensor from_blob(void* data, IntArrayRef size, IntArrayRef stride, TensorOptions options) {
  TORCH_CHECK(size.size() == stride.size(), "from_blob needs one stride for each size");
  Device device = options.device();
  Handle handle =
      get<Handle>("from_blob: torch refused these sizes and strides, or the memory is not on this device",
                  aoti_torch_create_tensor_from_blob, data, int64_t(size.size()), size.data(), stride.data(),
                  0, int32_t(options.dtype().toScalarType()), int32_t(device.type()), device.index());
  return finished(Tensor::adopt(handle), options);
}

Tensor from_blob(void* data, IntArrayRef size, TensorOptions options) {
  return from_blob(data, size, contiguousStrides(size), options);
}

bool Context::deterministicAlgorithms() const {
  return askTorch<bool>("setting", "are_deterministic_algorithms_enabled");
}
bool Context::deterministicAlgorithmsWarnOnly() const {
  return askTorch<bool>("setting", "is_deterministic_algorithms_warn_only_enabled");
}

void Context::alertNotDeterministic(std::string_view caller) const {
  if (!deterministicAlgorithms()) return;
  std::string message = str(caller,
                            " does not have a deterministic implementation, but you set "
                            "'torch.use_deterministic_algorithms(True)'.");
  TORCH_CHECK(deterministicAlgorithmsWarnOnly(), message);
  TORCH_WARN(message);
}
}  // namespace at
