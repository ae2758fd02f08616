// Failures travel as exceptions inside the library, and become statuses at its edge.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "primserve.h"

namespace primserve {

struct Error : std::runtime_error {
  Error(ps_status_t status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  ps_status_t status;
};

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold]] void fail(ps_status_t status, const Parts&... parts) {
  throw Error(status, join(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(ps_invalid_arguments, parts...);
}

template <class T>
T& deref(T* pointer) {
  require(pointer != nullptr, "a required argument is NULL");
  return *pointer;
}

ps_status_t status_of_current_exception() noexcept;
const char* last_error();

// Runs the body of a C function. No exception gets past it.
template <class Body>
ps_status_t guard(Body body) noexcept {
  try {
    body();
    return ps_success;
  } catch (...) {
    return status_of_current_exception();
  }
}

}  // namespace primserve
