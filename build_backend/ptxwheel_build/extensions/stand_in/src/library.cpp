// Registering operators' kernels, for TORCH_LIBRARY and for sources on torch's stable ABI.
#include <ptxwheel/aten/cuda_errors.h>
#include <ptxwheel/aten/library.h>

#include "python_c.h"
#include "torch_c.h"

namespace ptxwheel::aten {
namespace {

struct Registered {
  std::string name;
  Kernel kernel;
  std::atomic<bool> is_checked;
};

// torch calls a kernel with no word of context, so each one needs an entry point of its own.
constexpr size_t kMostKernels = 512;
Registered* registered[kMostKernels];
size_t count;

// A failed launch wins over what the kernel's code made of it, and is thrown even if ignored.
void endCall() {
  std::optional<pybind11::gil_scoped_acquire> gil;
  if (ptxwheelFailure()) gil.emplace();
  if (ptxwheelEndCall()) throwPythonError();
}

[[gnu::noinline]] void run(uint64_t* stack, uint64_t arguments, uint64_t results, size_t number) {
  Registered& entry = *registered[number];
  // Not when it is registered, since the operator may be defined by a later file.
  if (!entry.is_checked)
    entry.is_checked = askTorch<bool>("check_kernel", entry.name.c_str(), entry.kernel.schema.c_str());
  ptxwheelBeginCall();
  try {
    entry.kernel.run(stack, arguments, results);
    checkLaunches();
  } catch (...) {
    cudaGetLastError();  // or a later call would be blamed for it
    endCall();
    throw;
  }
  endCall();
}

using EntryPoint = void (*)(uint64_t*, uint64_t, uint64_t);

template <size_t number>
void enter(uint64_t* stack, uint64_t arguments, uint64_t results) {
  run(stack, arguments, results, number);
}

template <size_t... numbers>
EntryPoint entryPoint(size_t number, std::index_sequence<numbers...>) {
  static constexpr EntryPoint all[] = {enter<numbers>...};
  return all[number];
}

Object addressFor(const std::string& name, Kernel kernel) {
  TORCH_CHECK(count < kMostKernels, "An extension can register ", kMostKernels, " kernels: split this one");
  bool came_boxed = kernel.schema.empty();
  registered[count] = new Registered{name, std::move(kernel), came_boxed};
  return cast(reinterpret_cast<uint64_t>(entryPoint(count++, std::make_index_sequence<kMostKernels>())));
}

// This runs while the library loads, where an exception would end the process.
template <class Arguments>
void registering(const char* function, Arguments arguments) noexcept {
  pybind11::gil_scoped_acquire gil;
  try {
    helper(Helpers::Operators, function, arguments());
  } catch (...) {
    if (registration_failure) return;
    registration_failure = new std::exception_ptr(std::current_exception());
    raiseInPython();
    PyErr_WriteUnraisable(nullptr);  // a library that is loaded by its path has no import to fail
  }
}

}  // namespace
}  // namespace ptxwheel::aten

using namespace ptxwheel::aten;

torch::Library& torch::Library::def(const std::string& schema, const Tags& tags) {
#define PTXWHEEL_QUOTED(name) #name,
  static constexpr const char* tag_names[] = {PTXWHEEL_FOR_TAGS(PTXWHEEL_QUOTED)};
  registering("define", [&] {
    std::vector<Object> arguments{cast(space_), cast(schema)};
    for (auto tag : tags) arguments.push_back(cast(tag_names[int(tag)]));
    return arguments;
  });
  return *this;
}

torch::Library& torch::Library::impl(const std::string& name, const char* key, Kernel kernel) {
  std::string qualified = name.find("::") == name.npos ? space_ + "::" + name : name;
  registering("implement", [&]() -> std::vector<Object> {
    return {cast(qualified), cast(key), addressFor(qualified, kernel), cast(kTorchVersion),
            cast(bool(ptxwheelOnCpu()))};
  });
  return *this;
}

#pragma GCC visibility push(hidden)
extern "C" int torch_library_impl(void* library, const char* name, EntryPoint boxed, uint64_t version) {
  registering("implement_in", [&]() -> std::vector<Object> {
    return {cast(reinterpret_cast<uint64_t>(library)), cast(name), addressFor(name, {boxed, ""}),
            cast(version)};
  });
  return 0;
}
extern "C" int aoti_torch_library_impl(void* library, const char* name, EntryPoint boxed) {
  return torch_library_impl(library, name, boxed, kTorchVersion);
}
#pragma GCC visibility pop
