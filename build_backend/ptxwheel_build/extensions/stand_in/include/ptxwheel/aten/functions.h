// The parameters and results of a function or lambda that is being bound.
#pragma once

#include <ptxwheel/aten/macros.h>

namespace ptxwheel::aten {
template <class Result, class... Parameters>
struct Signature {
  using Indices = std::index_sequence_for<Parameters...>;
};

template <class Result, class... Parameters>
Signature<Result, Parameters...> signatureOf(const std::function<Result(Parameters...)>&);
template <class Function>
using SignatureOf = decltype(signatureOf(std::function(std::declval<Function>())));

template <class T>
struct Results {
  using type = std::tuple<T>;
};
template <>
struct Results<void> {
  using type = std::tuple<>;
};
template <class... T>
struct Results<std::tuple<T...>> {
  using type = std::tuple<T...>;
};
template <class T>
using AsTuple = typename Results<T>::type;
}  // namespace ptxwheel::aten
