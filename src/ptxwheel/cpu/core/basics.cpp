#include "basics.hpp"

#include <cstdarg>
#include <cstdio>

Problem make_problem(const char* kind, const std::string& message) {
  Problem problem{};
  snprintf(problem.kind, sizeof problem.kind, "%s", kind);
  snprintf(problem.message, sizeof problem.message, "%s", message.c_str());
  return problem;
}

std::string formatted(const char* format, ...) {
  va_list values, again;
  va_start(values, format);
  va_copy(again, values);
  std::string text(std::max(vsnprintf(nullptr, 0, format, values), 0), '\0');
  vsnprintf(text.data(), text.size() + 1, format, again);
  va_end(again);
  va_end(values);
  return text;
}
