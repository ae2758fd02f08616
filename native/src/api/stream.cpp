#include "api/handles.h"

using namespace primserve;

struct ps_stream {
  // Runs whatever has been submitted and has not run yet. A failure drops the rest.
  void drain(ps_primitive_t* error_primitive) {
    for (; executed < primitives.size(); ++executed) {
      try {
        execute_bound(*primitives[executed]);
      } catch (...) {
        if (error_primitive) *error_primitive = primitives[executed];
        executed = primitives.size();
        throw;
      }
    }
  }

  ps_stream_kind_t kind;
  enum { kOpen, kWaited, kRerunning } state = kOpen;
  std::vector<ps_primitive_t> primitives = {};
  size_t executed = 0;
};

ps_status_t ps_stream_create(ps_stream_t* stream, ps_stream_kind_t stream_kind) {
  return guard([&] {
    require(stream_kind == ps_eager || stream_kind == ps_lazy, "a stream is eager or lazy");
    publish(stream, {stream_kind});
  });
}

ps_status_t ps_stream_submit(ps_stream_t stream, size_t n, ps_primitive_t primitives[],
                             ps_primitive_t* error_primitive) {
  return guard([&] {
    require(deref(stream).state == ps_stream::kOpen, "nothing can be submitted after a wait");
    require(n == 0 || (primitives && std::count(primitives, primitives + n, nullptr) == 0),
            "a submitted primitive is NULL");
    stream->primitives.insert(stream->primitives.end(), primitives, primitives + n);
    if (stream->kind == ps_eager) stream->drain(error_primitive);
  });
}

ps_status_t ps_stream_wait(ps_stream_t stream, int, ps_primitive_t* error_primitive) {
  return guard([&] {
    deref(stream).state = ps_stream::kWaited;
    stream->drain(error_primitive);
  });
}

ps_status_t ps_stream_rerun(ps_stream_t stream, ps_primitive_t* error_primitive) {
  return guard([&] {
    require(deref(stream).state == ps_stream::kWaited, "a rerun needs a wait before it");
    stream->state = ps_stream::kRerunning;
    stream->executed = 0;
    if (stream->kind == ps_eager) stream->drain(error_primitive);
  });
}

ps_status_t ps_stream_destroy(ps_stream_t stream) { return destroy(stream); }

ps_status_t ps_primitive_execute(const_ps_primitive_t primitive, ps_stream_t stream, int nargs,
                                 const ps_exec_arg_t* args) {
  return guard([&] {
    deref(stream).drain(nullptr);
    execute_listed(deref(primitive), nargs, args);
  });
}
