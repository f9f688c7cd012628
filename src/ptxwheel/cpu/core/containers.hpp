// The few containers that the core needs. basics.hpp says why they are not the standard ones.
#pragma once

#include "basics.hpp"

// Like realloc, but it never returns null.
void* reallocate(void* memory, size_t bytes);

// Like unique_ptr.
template <class T>
class Owned {
 public:
  Owned() = default;
  explicit Owned(T* made) : item(made) {}
  Owned(Owned&& other) : item(other.release()) {}
  ~Owned() {
    if (item) destroy(item);
  }
  void operator=(Owned&& other) { swap(item, other.item); }

  template <class... Arguments>
  static Owned make(const Arguments&... arguments) {
    return Owned(new (reallocate(nullptr, sizeof(T))) T(arguments...));
  }
  [[gnu::noinline]] static void destroy(T* released) { released->~T(), free(released); }

  T* get() const { return item; }
  T* release() { return exchange(item, nullptr); }
  T& operator*() const { return *item; }
  T* operator->() const { return item; }
  explicit operator bool() const { return item; }

 private:
  T* item = nullptr;
};

// What every List shares, so that growing is compiled once.
struct ListStorage {
  void* items = nullptr;
  size_t count = 0, capacity = 0;

  void grow(size_t least, size_t item_bytes);
};

// Like vector, for items that can be moved byte by byte. It cannot be copied.
template <class T>
class List : ListStorage {
 public:
  List() = default;
  explicit List(size_t size) { resize(size); }
  List(List&& other) { swap<ListStorage>(*this, other); }
  [[gnu::noinline]] ~List() { clear(), free(items); }
  void operator=(List&& other) { swap<ListStorage>(*this, other); }

  size_t size() const { return count; }
  bool empty() const { return !count; }
  T* data() const { return static_cast<T*>(items); }
  T* begin() const { return data(); }
  T* end() const { return data() + count; }
  T& operator[](size_t index) const { return data()[index]; }
  T& back() const { return data()[count - 1]; }

  T& push_back(T item) {
    if (count == capacity) grow(count + 1, sizeof(T));
    return *new (data() + count++) T(move(item));
  }
  void pop_back() { data()[--count].~T(); }

  void clear() {
    if constexpr (PLAIN) count = 0;
    else erase(0, count);
  }

  [[gnu::noinline]] void resize(size_t size) {
    if (size > capacity) grow(size, sizeof(T));
    if (size < count) erase(size, count - size);
    T* const first = data();
    for (size_t index = count; index < size; ++index) new (first + index) T();
    count = size;
  }

  [[gnu::noinline]] void erase(size_t first, size_t number = 1) {
    if (!number) return;
    if constexpr (!PLAIN)
      for (size_t index = first; index < first + number; ++index) data()[index].~T();
    memmove(static_cast<void*>(data() + first), data() + first + number,
            ((count -= number) - first) * sizeof(T));
  }

  void append(const T* others, size_t number) {
    static_assert(PLAIN);
    if (count + number > capacity) grow(count + number, sizeof(T));
    if (number) memcpy(data() + count, others, number * sizeof(T));
    count += number;
  }

 private:
  static constexpr bool PLAIN = __is_trivially_copyable(T);
};

// Sorts items that begin with a u64, by that.
void sort_by_first_word(void* items, size_t count, size_t item_bytes);

// Characters, with a zero after them.
class Text {
 public:
  Text() = default;
  Text(const char* characters, size_t size) { append(characters, size); }
  explicit Text(const char* characters) : Text(characters, strlen(characters)) {}

  size_t size() const { return stored.size() - !stored.empty(); }
  const char* c_str() const { return stored.empty() ? "" : stored.data(); }
  bool operator==(const char* other) const { return !strcmp(c_str(), other); }
  bool starts_with(const char* prefix) const { return !strncmp(c_str(), prefix, strlen(prefix)); }

  void append(const char* characters, size_t size);
  [[gnu::format(printf, 2, 3)]] void append_formatted(const char* format, ...);
  void erase_front(size_t number) { stored.erase(0, number); }

 private:
  List<char> stored;
};

// Like map<u64, u64>. It is a treap, whose priorities are hashes of the keys.
class SortedMap {
 public:
  struct Entry {
    u64 key, value;
    Entry *below, *above;
  };

  SortedMap() = default;
  SortedMap(const SortedMap&) = delete;
  ~SortedMap();

  const Entry* at_most(u64 key) const;  // the entry with the greatest such key, or null
  void insert(u64 key, u64 value);      // the key must be new
  void erase(u64 key);                  // the key must be present
  const Entry* find(u64 key) const {
    const Entry* found = at_most(key);
    return found && found->key == key ? found : nullptr;
  }

 private:
  Entry* root = nullptr;
};

// Memory that grows on demand and is not cleared, so that pages which nothing touches cost nothing.
class RawBuffer {
 public:
  RawBuffer() = default;
  RawBuffer(const RawBuffer&) = delete;
  ~RawBuffer() { free(allocation); }

 protected:
  void replace(size_t bytes);

  void *allocation = nullptr, *items = nullptr;
  size_t capacity = 0;
};

template <class T>
class Buffer : RawBuffer {
 public:
  // Loses the contents if it has to grow, and then holds zeros.
  T* reserve(size_t count) {
    if (count * sizeof(T) > capacity || !items) replace(count * sizeof(T));
    return data();
  }

  T* data() const { return static_cast<T*>(items); }
  T& operator[](size_t index) const { return data()[index]; }
};
