// Calls a kernel from its packed parameter block.
#pragma once

namespace entry {

template <class T> constexpr int place(int& end) {
  const int offset = (end + alignof(T) - 1) / alignof(T) * alignof(T);
  end = offset + sizeof(T);
  return offset;
}

template <class... Parameter> constexpr int block_bytes(void (*)(Parameter...)) {
  int end = 0;
  (place<Parameter>(end), ...);
  return end;
}

template <class... Parameter> void call(void (*kernel)(Parameter...), const char* block) {
  struct Caller {
    Caller(void (*function)(Parameter...), const Parameter&... values) { function(values...); }
  };
  int end = 0;
  Caller{kernel,
         *reinterpret_cast<const Parameter*>(block + place<Parameter>(end))...};  // braces keep the order
}

}  // namespace entry

#define ENTRY(name)                                                     \
  extern "C" const int parameter_bytes_##name = entry::block_bytes(name); \
  extern "C" void enter_##name(const char* block) { entry::call(name, block); }
