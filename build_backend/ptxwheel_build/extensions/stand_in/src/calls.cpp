// Calling torch's operators: through its C dispatcher where that can carry the arguments, and else through
// Python.
#include "python_c.h"
#include "torch_c.h"

namespace ptxwheel::aten {
namespace {
constexpr const char* kNoMemory = "torch could not allocate an argument";

template <class T>
uint64_t boxEach(const Argument& list) {
  std::vector<uint64_t> words;
  words.reserve(list.word);
  for (const T& item : c10::ArrayRef(static_cast<const T*>(list.address), list.word))
    words.push_back(box(item));
  return boxList(words);
}

uint64_t boxPresent(const Argument& argument) {
  switch (argument.kind) {
    case Argument::Kind::Tensor:
      return reinterpret_cast<uint64_t>(static_cast<const at::Tensor*>(argument.address)->share());
    case Argument::Kind::Text:
      return reinterpret_cast<uint64_t>(get<void*>(
          kNoMemory, torch_new_string_handle, static_cast<const char*>(argument.address), argument.word));
    case Argument::Kind::Integers:
      return boxEach<int64_t>(argument);
    case Argument::Kind::Tensors:
      return boxEach<at::Tensor>(argument);
    default:
      return argument.word;
  }
}

Object indicesInPython(std::initializer_list<at::indexing::TensorIndex> indices) {
  using namespace at::indexing;
  std::vector<Object> items;
  for (const TensorIndex& index : indices) {
    if (auto* slice = std::get_if<Slice>(&index)) {
      items.push_back(Object::own(
          PySlice_New(cast(slice->start).ptr(), cast(slice->stop).ptr(), cast(slice->step).ptr())));
    } else if (auto* position = std::get_if<int64_t>(&index)) {
      items.push_back(cast(*position));
    } else if (auto* tensor = std::get_if<at::Tensor>(&index)) {
      items.push_back(cast(*tensor));
    } else {
      items.push_back(Object::share(std::holds_alternative<EllipsisIndexType>(index) ? &_Py_EllipsisObject
                                                                                     : &_Py_NoneStruct));
    }
  }
  return toPython(items, true);
}

void putAt(const at::Tensor& tensor, std::initializer_list<at::indexing::TensorIndex> indices,
           Argument value) {
  pybind11::gil_scoped_acquire gil;
  helper(Helpers::Calls, "method",
         {cast("__setitem__"), cast(tensor), indicesInPython(indices), toPython(value)});
}
}  // namespace

uint64_t box(const Argument& argument) {
  if (argument.kind == Argument::Kind::None) return 0;
  uint64_t word = boxPresent(argument);
  return argument.is_optional ? reinterpret_cast<uint64_t>(new uint64_t(word)) : word;
}

uint64_t boxList(const std::vector<uint64_t>& items) {
  void* list = get<void*>(kNoMemory, torch_new_list_reserve_size, items.size());
  for (uint64_t item : items) check(torch_list_push_back(list, item), kNoMemory);
  return reinterpret_cast<uint64_t>(list);
}

std::vector<uint64_t> unboxList(uint64_t word) {
  void* list = reinterpret_cast<void*>(word);
  std::vector<uint64_t> items(get<size_t>("not a list", torch_list_size, list));
  for (size_t i = 0; i < items.size(); ++i) torch_list_get_item(list, i, &items[i]);
  torch_delete_list(list);
  return items;
}

std::string unboxText(uint64_t word) {
  void* boxed = reinterpret_cast<void*>(word);
  std::string text(get<const char*>("not a string", torch_string_c_str, boxed),
                   get<size_t>("not a string", torch_string_length, boxed));
  torch_delete_string(boxed);
  return text;
}

template <class Result>
Result callFor(const char* name, Arguments arguments) {
  pybind11::gil_scoped_acquire gil;
  std::vector<Object> values;
  values.reserve(1 + arguments.size());
  values.push_back(cast(name));
  for (const Argument& argument : arguments) values.push_back(toPython(argument));
  return resultOf<Result>(helper(Helpers::Calls, "call_operator", values));
}
template bool callFor(const char*, Arguments);
template c10::Scalar callFor(const char*, Arguments);
template at::TwoTensors callFor(const char*, Arguments);
template std::vector<at::Tensor> callFor(const char*, Arguments);

at::Tensor call(const char* name, Arguments arguments) {
  auto isScalar = [](const Argument& argument) { return argument.kind == Argument::Kind::Scalar; };
  if (std::none_of(arguments.begin(), arguments.end(), isScalar)) {
    uint64_t stack[12];
    std::transform(arguments.begin(), arguments.end(), stack, box);
    size_t length = std::strcspn(name, ".");
    char qualified[48] = "aten::";
    std::strncat(qualified, name, length);
    if (torch_call_dispatcher(qualified, name + length + (name[length] == '.'), stack, kTorchVersion) == 0) {
      return at::Tensor::adopt(reinterpret_cast<Handle>(stack[0]));
    }
  }
  // The C dispatcher takes no Scalar. Nor does it hand over its exception, which the same call raises in
  // Python.
  return callFor<at::Tensor>(name, arguments);
}
}  // namespace ptxwheel::aten

namespace at {
using namespace ptxwheel::aten;

Tensor Tensor::index(std::initializer_list<indexing::TensorIndex> indices) const {
  pybind11::gil_scoped_acquire gil;
  return resultOf<Tensor>(
      helper(Helpers::Calls, "method", {cast("__getitem__"), cast(*this), indicesInPython(indices)}));
}
Tensor& Tensor::index_put_(std::initializer_list<indexing::TensorIndex> indices, const Tensor& value) {
  return putAt(*this, indices, value), *this;
}
Tensor& Tensor::index_put_(std::initializer_list<indexing::TensorIndex> indices, const Scalar& value) {
  return putAt(*this, indices, value), *this;
}
}  // namespace at
