#include "core/error.h"

#include <cstdio>

namespace primserve {
namespace {

// A fixed buffer, so that reporting a failed allocation allocates nothing.
thread_local char last_message[512];

ps_status_t remember(ps_status_t status, const char* message) {
  std::snprintf(last_message, sizeof last_message, "%s", message);
  return status;
}

}  // namespace

ps_status_t status_of_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return remember(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return remember(ps_out_of_memory, "out of memory");
  } catch (const std::length_error&) {
    return remember(ps_out_of_memory, "out of memory");
  } catch (const std::exception& error) {
    return remember(ps_runtime_error, error.what());
  }
}

const char* last_error() { return last_message; }

}  // namespace primserve
