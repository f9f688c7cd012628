// c10's exceptions, and the checks that throw them.
#pragma once

#include <ptxwheel/aten/macros.h>

namespace c10 {
// Exceptions are matched by name, and these reach libtorch, whose classes have another layout.
inline namespace stand_in {

class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, const char* python_class = "RuntimeError")
      : runtime_error(message), python_class(python_class) {}
  const char* what_without_backtrace() const noexcept { return what(); }
  std::string msg() const { return what(); }

  const char* python_class;
};

#define PTXWHEEL_ERROR(Name)                                             \
  struct Name : Error {                                                  \
    explicit Name(const std::string& message) : Error(message, #Name) {} \
  };
PTXWHEEL_ERROR(IndexError)
PTXWHEEL_ERROR(NotImplementedError)
PTXWHEEL_ERROR(TypeError)
PTXWHEEL_ERROR(ValueError)
#undef PTXWHEEL_ERROR

}  // namespace stand_in

template <class T>
std::ostream& operator<<(std::ostream& out, const std::vector<T>& items) {
  for (size_t i = 0; i < std::min<size_t>(items.size(), 100); ++i) out << (i ? " " : "") << items[i];
  return out << (items.size() > 100 ? " ..." : "");
}

template <class... Parts>
std::string str(const Parts&... parts) {
  std::ostringstream text;
  ((text << parts), ...);
  return text.str();
}
}  // namespace c10

namespace ptxwheel::aten {
template <class Exception, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const char* by_default, Parts... parts) {
  throw Exception(sizeof...(parts) ? c10::str(parts...) : by_default);
}

// Arrays decay, so that messages of different lengths share one copy of fail. Nothing else is copied.
template <class T>
using Part = std::conditional_t<std::is_array_v<T>, std::decay_t<const T>, const T&>;

template <class Exception, class... Parts>
[[noreturn]] void failWith(const char* by_default, const Parts&... parts) {
  fail<Exception, Part<Parts>...>(by_default, parts...);
}

void warn(const char* function, const char* file, int line, const std::string& message);
}  // namespace ptxwheel::aten

// As in torch, a check needs no semicolon after it.
#define TORCH_CHECK_WITH(Exception, condition, ...)                                                    \
  if (!(condition)) {                                                                                  \
    ::ptxwheel::aten::failWith<::c10::Exception>("Expected " #condition " to be true, but got false.", \
                                                 ##__VA_ARGS__);                                       \
  }
#define TORCH_CHECK(condition, ...) TORCH_CHECK_WITH(Error, condition, ##__VA_ARGS__)
#define TORCH_CHECK_INDEX(condition, ...) TORCH_CHECK_WITH(IndexError, condition, ##__VA_ARGS__)
#define TORCH_CHECK_TYPE(condition, ...) TORCH_CHECK_WITH(TypeError, condition, ##__VA_ARGS__)
#define TORCH_CHECK_VALUE(condition, ...) TORCH_CHECK_WITH(ValueError, condition, ##__VA_ARGS__)
#define TORCH_CHECK_NOT_IMPLEMENTED(condition, ...) \
  TORCH_CHECK_WITH(NotImplementedError, condition, ##__VA_ARGS__)
#define TORCH_INTERNAL_ASSERT(condition, ...) \
  TORCH_CHECK(condition, #condition " INTERNAL ASSERT FAILED at " __FILE__ ":", __LINE__, ". ", ##__VA_ARGS__)

#define PTXWHEEL_STATEMENT(...) \
  do {                          \
    __VA_ARGS__;                \
  } while (false)
#define AT_ERROR(...) PTXWHEEL_STATEMENT(::ptxwheel::aten::failWith<::c10::Error>("", __VA_ARGS__))
#define AT_ASSERT(...) PTXWHEEL_STATEMENT(TORCH_INTERNAL_ASSERT(__VA_ARGS__))
#define AT_ASSERTM(...) AT_ASSERT(__VA_ARGS__)
#define C10_THROW_ERROR(Exception, message) throw ::c10::Exception(message)

#define PTXWHEEL_COMPARE(a, op, b) \
  TORCH_CHECK((a)op(b), "Check failed: " #a " " #op " " #b " (", a, " vs. ", b, "). ")
#define TORCH_CHECK_EQ(a, b) PTXWHEEL_COMPARE(a, ==, b)
#define TORCH_CHECK_NE(a, b) PTXWHEEL_COMPARE(a, !=, b)
#define TORCH_CHECK_LT(a, b) PTXWHEEL_COMPARE(a, <, b)
#define TORCH_CHECK_LE(a, b) PTXWHEEL_COMPARE(a, <=, b)
#define TORCH_CHECK_GT(a, b) PTXWHEEL_COMPARE(a, >, b)
#define TORCH_CHECK_GE(a, b) PTXWHEEL_COMPARE(a, >=, b)

#define TORCH_WARN(...) ::ptxwheel::aten::warn(__func__, __FILE__, __LINE__, ::c10::str(__VA_ARGS__));
#define TORCH_WARN_ONCE(...) \
  PTXWHEEL_STATEMENT(static std::atomic<bool> warned; if (!warned.exchange(true)) TORCH_WARN(__VA_ARGS__))
