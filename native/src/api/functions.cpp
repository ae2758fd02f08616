#include "api/functions.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "api/program.h"
#include "core/error.h"

namespace primserve {
namespace {

template <class T>
T from_word(int64_t word) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(word);
  } else if constexpr (std::is_floating_point_v<T>) {
    return T(std::bit_cast<double>(word));
  } else {
    require(int64_t(T(word)) == word, "a number is too large: ", word);
    return T(word);
  }
}

struct Function {
  template <class... Parameters>
  Function(ps_status_t (*function)(Parameters...))
      : address(reinterpret_cast<void*>(function)), call([](void* address, const Words& words) {
          static_assert(sizeof...(Parameters) <= Words().size());
          return [&]<size_t... i>(std::index_sequence<i...>) {
            const auto typed = reinterpret_cast<ps_status_t (*)(Parameters...)>(address);
            return typed(from_word<Parameters>(words[i])...);
          }(std::index_sequence_for<Parameters...>());
        }) {}

  void* address;
  ps_status_t (*call)(void* address, const Words&);
};

// The build lists every function of primserve.h that returns a status, so a new primitive needs no
// line here.
const Function kFunctions[] = {ps_program_store, PS_FUNCTIONS};

template <class T>
void store(void* to, int64_t value) {
  const T narrowed = from_word<T>(value);
  std::memcpy(to, &narrowed, sizeof narrowed);
}

}  // namespace

ps_status_t call_function(int64_t function, const Words& arguments) {
  return kFunctions[function].call(kFunctions[function].address, arguments);
}

}  // namespace primserve

using namespace primserve;

int64_t ps_program_find_function(const void* function) {
  const auto found = std::ranges::find(kFunctions, function, &Function::address);
  return found == std::end(kFunctions) ? -1 : found - kFunctions;
}

ps_status_t ps_program_store(void* to, int64_t value, size_t bytes) {
  return guard([&] {
    require(to && (bytes == 1 || bytes == 4 || bytes == 8), "cannot store ", bytes, " bytes");
    (bytes == 8 ? store<int64_t> : bytes == 4 ? store<int32_t> : store<int8_t>)(to, value);
  });
}
