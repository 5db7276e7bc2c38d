// Compares a function type written from ebbtide's Rust with the one that cuda.h declares.
#pragma once

// With this, the header declares every version of a call, and its per-thread variants.
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

// What a pointer leads to, where Rust's type does not say.
struct Opaque;
// A structure of which Rust declares only the leading fields. They are compared one by one.
template <class Whole>
struct Leading;

template <class Ours, class Theirs>
constexpr bool matches() {
  if constexpr (std::is_same_v<Ours, Theirs> || std::is_same_v<Ours, Opaque> ||
                std::is_same_v<Ours, Leading<Theirs>> || std::is_void_v<Theirs>)
    return true;
  else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>)
    return matches<std::remove_const_t<std::remove_pointer_t<Ours>>,
                   std::remove_const_t<std::remove_pointer_t<Theirs>>>();
  // A pointer that is only passed on may be an integer, but an integer is no handle.
  else if constexpr (std::is_integral_v<Ours>)
    return sizeof(Ours) == sizeof(Theirs) &&
           (std::is_integral_v<Theirs> || std::is_enum_v<Theirs> || std::is_same_v<Theirs, void *>);
  else if constexpr (std::is_array_v<Ours>)
    return sizeof(Ours) == sizeof(Theirs);
  else
    return false;
}

template <class... Ours, class... Theirs>
constexpr bool same_call(CUresult (*)(Ours...), CUresult (*)(Theirs...)) {
  if constexpr (sizeof...(Ours) == sizeof...(Theirs))
    return (matches<Ours, Theirs>() && ...);
  else
    return false;
}

// Whether an argument travels in one integer register or stack word.
template <class Argument>
constexpr bool is_word = std::is_integral_v<Argument> || std::is_enum_v<Argument> ||
                         std::is_pointer_v<Argument> ||
                         (std::is_same_v<Argument, CUmemLocation> && sizeof(Argument) == 8);

// Whether a hook that passes on so many words can forward the call.
template <class... Arguments>
constexpr bool fits_words(size_t words, CUresult (*)(Arguments...)) {
  return sizeof...(Arguments) <= words && (is_word<Arguments> && ...);
}

// Whether a hook that passes on nine words can forward the call, whose only stream is the argument
// at `position`. With -1 it has none.
template <class... Arguments>
constexpr bool is_submission(int position, CUresult (*)(Arguments...)) {
  int index = 0;
  return position < int(sizeof...(Arguments)) && sizeof...(Arguments) <= 9 &&
         (is_word<Arguments> && ...) &&
         ((std::is_same_v<Arguments, CUstream> == (index++ == position)) && ...);
}
