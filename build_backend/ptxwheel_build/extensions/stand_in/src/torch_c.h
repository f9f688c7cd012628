// The part of torch 2.10's stable C interface that the stand-in calls. ptxwheel.host.torch_module resolves
// each function at its first call. They return 0 for success.
#pragma once

#include <ptxwheel/aten/tensor.h>
#include <ptxwheel/host.h>

using Handle = AtenTensorOpaque*;
constexpr uint64_t kTorchVersion = 2ull << 56 | 10ull << 48;

extern "C" {
int aoti_torch_new_tensor_handle(Handle, Handle*);
int aoti_torch_new_uninitialized_tensor(Handle*);
int aoti_torch_delete_tensor_object(Handle);
int aoti_torch_is_defined(Handle, bool*);
int aoti_torch_is_contiguous(Handle, bool*);
int aoti_torch_get_dim(Handle, int64_t*);
int aoti_torch_get_numel(Handle, int64_t*);
int aoti_torch_get_sizes(Handle, int64_t**);
int aoti_torch_get_strides(Handle, int64_t**);
int aoti_torch_get_storage_offset(Handle, int64_t*);
int aoti_torch_get_dtype(Handle, int32_t*);
int aoti_torch_get_layout(Handle, int32_t*);
int aoti_torch_get_device_type(Handle, int32_t*);
int aoti_torch_get_device_index(Handle, int32_t*);
int torch_get_mutable_data_ptr(Handle, void**);
int torch_get_const_data_ptr(Handle, const void**);
int torch_set_requires_grad(Handle, bool);

int aoti_torch_empty_strided(int64_t dims, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                             int32_t device, int32_t index, Handle*);
int aoti_torch_create_tensor_from_blob(void* data, int64_t dims, const int64_t* sizes, const int64_t* strides,
                                       int64_t offset, int32_t dtype, int32_t device, int32_t index, Handle*);
int aoti_torch_zero_(Handle);
int aoti_torch_aten_fill__Scalar(Handle, double);
int torch_call_dispatcher(const char* name, const char* overload, uint64_t* stack, uint64_t version);

int torch_new_list_reserve_size(size_t, void** list);
int torch_list_push_back(void* list, uint64_t);
int torch_list_size(void* list, size_t*);
int torch_list_get_item(void* list, size_t, uint64_t*);
int torch_delete_list(void* list);
int torch_new_string_handle(const char*, size_t, void** text);
int torch_string_c_str(void* text, const char**);
int torch_string_length(void* text, size_t*);
int torch_delete_string(void* text);

int torch_parse_device_string(const char*, uint32_t* type, int32_t* index);
size_t aoti_torch_dtype_element_size(int32_t);
bool aoti_torch_grad_mode_is_enabled();
void aoti_torch_grad_mode_set_enabled(bool);
void aoti_torch_warn(const char* function, const char* file, uint32_t line, const char* message);

int aoti_torch_get_current_device_index(int32_t*);
int aoti_torch_create_cuda_guard(int32_t index, void** guard);
int aoti_torch_cuda_guard_set_index(void* guard, int32_t index);
int aoti_torch_delete_cuda_guard(void* guard);
int aoti_torch_create_cuda_stream_guard(void* stream, int32_t index, void** guard);
int aoti_torch_delete_cuda_stream_guard(void* guard);
int aoti_torch_get_current_cuda_stream(int32_t index, void** stream);
int torch_set_current_cuda_stream(void* stream, int32_t index);
int torch_get_cuda_stream_from_pool(bool high_priority, int32_t index, void** stream);
int torch_get_current_cuda_blas_handle(void** handle);
}

namespace ptxwheel::aten {
// The interface keeps an error's message to itself before 2.13, so each caller says what went wrong.
template <class... Parts>
inline void check(int status, const Parts&... otherwise) {
  if (!status) return;
  TORCH_CHECK(!ptxwheelFailure(), ptxwheelFailure());
  AT_ERROR(otherwise...);
}

// For the functions that write their result through their last parameter.
template <class T, class Function, class... Inputs>
inline T get(const char* otherwise, Function function, Inputs... inputs) {
  T result;
  check(function(inputs..., &result), otherwise);
  return result;
}
}  // namespace ptxwheel::aten
