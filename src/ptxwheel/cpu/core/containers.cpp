// What the containers do seldom, and so need not inline.
#include "containers.hpp"

#include "problems.hpp"

void* reallocate(void* memory, size_t bytes) {
  void* moved = realloc(memory, bytes);
  if (!moved) raise_problem(make_problem(OUT_OF_MEMORY, ""));
  return moved;
}

void ListStorage::grow(size_t least, size_t item_bytes) {
  const size_t wanted = max(least, 2 * capacity + 4);
  items = reallocate(items, wanted > SIZE_MAX / item_bytes ? SIZE_MAX : wanted * item_bytes);
  capacity = wanted;
}

void RawBuffer::replace(size_t bytes) {
  constexpr size_t ALIGNMENT = 256;
  free(allocation);
  items = nullptr, capacity = 0;
  if (!(allocation = calloc(max(bytes + ALIGNMENT, bytes), 1)))
    raise_problem(make_problem(OUT_OF_MEMORY, ""));
  items = reinterpret_cast<void*>(round_up(reinterpret_cast<uintptr_t>(allocation), ALIGNMENT));
  capacity = bytes;
}

void sort_by_first_word(void* items, size_t count, size_t item_bytes) {
  if (count > 1)
    qsort(items, count, item_bytes, [](const void* first, const void* second) {
      const u64 a = *static_cast<const u64*>(first), b = *static_cast<const u64*>(second);
      return (a > b) - (a < b);
    });
}

void Text::append(const char* characters, size_t number) {
  const size_t start = size();
  stored.resize(start + number + 1);
  memcpy(&stored[start], characters, number);
}

void Text::append_formatted(const char* format, ...) {
  va_list values;
  va_start(values, format);
  const size_t start = size(), number = max(vsnprintf(nullptr, 0, format, values), 0);
  va_end(values);
  stored.resize(start + number + 1);
  va_start(values, format);
  vsnprintf(&stored[start], number + 1, format, values);
  va_end(values);
}

namespace {

u64 priority_of(u64 key) {
  key = (key ^ key >> 32) * 0x9E3779B97F4A7C15;
  return (key ^ key >> 29) * 0xBF58476D1CE4E5B9;
}

}  // namespace

SortedMap::~SortedMap() {
  while (root) erase(root->key);
}

const SortedMap::Entry* SortedMap::at_most(u64 key) const {
  const Entry* found = nullptr;
  for (const Entry* each = root; each; each = each->key <= key ? each->above : each->below)
    if (each->key <= key) found = each;
  return found;
}

void SortedMap::insert(u64 key, u64 value) {
  Entry* const made = static_cast<Entry*>(reallocate(nullptr, sizeof(Entry)));
  made->key = key, made->value = value;
  Entry** place = &root;
  while (*place && priority_of((*place)->key) > priority_of(key))
    place = (*place)->key < key ? &(*place)->above : &(*place)->below;
  // What hung here is split by the key, into the new entry's two sides.
  Entry **below = &made->below, **above = &made->above;
  for (Entry* rest = exchange(*place, made); rest;)
    if (rest->key < key) *below = rest, below = &rest->above, rest = rest->above;
    else *above = rest, above = &rest->below, rest = rest->below;
  *below = *above = nullptr;
}

void SortedMap::erase(u64 key) {
  Entry** place = &root;
  while ((*place)->key != key) place = (*place)->key < key ? &(*place)->above : &(*place)->below;
  Entry *below = (*place)->below, *above = (*place)->above;
  free(*place);
  while (below && above)
    if (priority_of(below->key) > priority_of(above->key))
      *place = below, place = &below->above, below = *place;
    else *place = above, place = &above->below, above = *place;
  *place = below ? below : above;
}
