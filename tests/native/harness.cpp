#include "harness.h"

#include <sys/mman.h>
#include <unistd.h>

#include "api/handles.h"
#include "platform/cpu.h"
#include "platform/team.h"
#include "primitives/reference.h"
#include "tensor/copy.h"

namespace {

// As a float it is NaN, so that a kernel which reads a gap spoils its result.
constexpr std::byte kUnused{0xff};

// A few, a prime, a whole server, and the most.
constexpr int kManyThreads[] = {12, 61, 192, kMaxThreads};

using Values = std::vector<long double>;  // exact for every type
using Tensors = std::map<int, Values>;

// Calls body(position in row-major order, element).
template <class Body>
void for_each_element(const Desc& desc, std::byte* data, Body body) {
  with_type(desc.data_type, [&]<class T>(T) {
    for (int64_t i = 0, count = element_count(desc); i < count; ++i) {
      body(i, reinterpret_cast<T*>(data)[offset_of(desc, unravel(desc, i))]);
    }
  });
}

Tensors random_tensors(const Operation& operation, const Comparison& how) {
  Tensors tensors;
  for (const auto& [role, desc, is_output] : operation.arguments) {
    const auto given = how.values.find(role);
    const int bound = desc.data_type == ps_boolean ? 1 : 300;
    tensors[role].resize(element_count(desc));
    for (long double& value : tensors[role]) {
      value = given != how.values.end()                              ? given->second()
              : desc.data_type == ps_f32 || desc.data_type == ps_f64 ? pick_real(-2, 2)
                                                                     : pick(-bound, bound);
    }
  }
  return tensors;
}

// Returns the outputs.
Tensors execute(const ps_primitive_desc& pd, const Tensors& tensors) {
  const std::vector<Argument>& arguments = pd.operation->arguments;
  std::vector<std::shared_ptr<std::byte>> buffers;
  std::vector<std::shared_ptr<ps_primitive>> memories;
  std::vector<ps_exec_arg_t> args;
  const auto add = [&](int role, const Desc& desc) {
    std::byte* data = buffers.emplace_back(guarded(byte_size(desc))).get();
    std::fill_n(data, byte_size(desc), kUnused);
    args.push_back({role, memories.emplace_back(make_memory(desc, data)).get()});
    return data;
  };
  std::vector<std::vector<std::byte>> before;
  for (const Argument& a : arguments) {
    std::byte* data = add(a.role, a.desc);
    const Values& values = tensors.at(a.role);
    for_each_element(a.desc, data,
                     [&]<class T>(int64_t i, T& x) { x = convert<T>(double(values[i])); });
    compensate(a.desc, data);
    before.emplace_back(data, data + byte_size(a.desc));
  }
  add(PS_ARG_SCRATCHPAD, row_major_desc({pd.operation->scratchpad_size()}, ps_u8));

  const ps_primitive primitive{pd};
  ps_stream_t stream;
  OK(ps_stream_create(&stream, ps_eager));
  OK(ps_primitive_execute(&primitive, owned(stream, ps_stream_destroy).get(), int(args.size()),
                          args.data()));

  Tensors outputs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Argument& a = arguments[i];
    std::byte* data = buffers[i].get();
    if (a.is_output) {
      const Desc& live = pd.operation->asked.attr.live_rows;
      for_each_element(a.desc, data, [&]<class T>(int64_t position, T& x) {
        const bool wanted =
            !present(live) ||
            tensors.at(PS_ARG_LIVE_ROWS)[offset_of(live, unravel(a.desc, position))];
        outputs[a.role].push_back(wanted ? convert<long double>(x) : 0);
        std::memcpy(&x, &before[i][reinterpret_cast<std::byte*>(&x) - data], sizeof x);
      });
    }
    require(std::equal(before[i].begin(), before[i].end(), data),
            "wrote outside its outputs, in argument ", a.role);
  }
  return outputs;
}

void check_close(const Tensors& found, const Tensors& expected, double relative,
                 double of_largest) {
  for (const auto& [role, values] : expected) {
    double largest = 1;
    for (double value : values)
      largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
    for (size_t i = 0; i < values.size(); ++i) {
      const long double a = found.at(role)[i], b = values[i];
      if (a == b || (a != a && b != b)) continue;
      const double allowed = relative * std::abs(double(b)) + of_largest * largest;
      require(std::isfinite(allowed) && std::abs(a - b) <= allowed, "element ", i, " of argument ",
              role, " is ", a, ", not ", b, " (off by ", a - b, ")");
    }
  }
}

std::vector<ps_primitive_desc> implementations(const Create& create, int threads) {
  ps_primitive_desc_t best;
  OK(create(&best, make_engine(threads).get()));
  ps_primitive_desc_iterator_t iterator;
  OK(ps_primitive_desc_iterator_create_from(&iterator,
                                            owned(best, ps_primitive_desc_destroy).get()));
  std::vector<ps_primitive_desc> all;
  do {
    all.push_back(*owned(ps_primitive_desc_iterator_fetch(iterator), ps_primitive_desc_destroy));
  } while (ps_primitive_desc_iterator_next(iterator) == ps_success);
  ps_primitive_desc_iterator_destroy(iterator);
  return all;
}

Create from_op(const_ps_op_desc_t op, const_ps_primitive_attr_t attr = nullptr) {
  return [=](ps_primitive_desc_t* pd, ps_engine_t engine) {
    return ps_primitive_desc_create_v2(pd, op, attr, engine, nullptr);
  };
}

Tensors inputs_for(const Operation& operation, const Comparison& how) {
  Tensors tensors = random_tensors(operation, how);
  if (!how.forward) return tensors;
  const ps_primitive_desc forward = implementations(from_op(how.forward), 1).back();
  tensors.merge(random_tensors(*forward.operation, how));
  for (auto& [role, values] : execute(forward, tensors)) tensors[role] = values;
  return tensors;
}

}  // namespace

std::vector<Cut> as_many_cores(const std::function<void()>& body) {
  std::vector<Cut> regions;
  // Backwards, and on every thread's scratch memory, to show a task that leans on an earlier one.
  const auto run = [&](int threads, int64_t tasks, Job job) {
    regions.push_back({threads, tasks});
    for (int64_t task = tasks; task-- > 0;) job(task, int(task % threads));
  };
  const RegionRunner runner = run;
  const std::shared_ptr<void> restore(nullptr, [](void*) { divert_regions(nullptr); });
  divert_regions(&runner);
  body();
  return regions;
}

std::shared_ptr<ps_engine> make_engine(int threads) {
  ps_engine_t engine;
  OK(ps_engine_create(&engine, ps_cpu, 0));
  OK(ps_engine_set_threads(engine, threads));
  return owned(engine, ps_engine_destroy);
}

std::shared_ptr<ps_primitive_desc> memory_pd(const Desc& desc, ps_engine_t engine) {
  ps_primitive_desc_t pd;
  OK(ps_memory_primitive_desc_create(&pd, &desc, engine));
  return owned(pd, ps_primitive_desc_destroy);
}

std::shared_ptr<ps_primitive> make_memory(const Desc& desc, void* data) {
  static const auto engine = make_engine(1);
  ps_primitive_t memory;
  OK(ps_primitive_create(&memory, memory_pd(desc, engine.get()).get(), nullptr, nullptr));
  OK(ps_memory_set_data_handle(memory, data));
  return owned(memory, ps_primitive_destroy);
}

std::shared_ptr<std::byte> guarded(size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE), usable = round_up(bytes, page);
  void* start =
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::byte* end = static_cast<std::byte*>(start) + usable;
  CHECK(start != MAP_FAILED && mprotect(end, page, PROT_NONE) == 0);
  return {end - bytes, [=](std::byte*) { munmap(start, usable + page); }};
}

void compare(const Create& create, const Comparison& how) {
  const int threads = pick(2, 5);
  const auto threaded = implementations(create, threads), serial = implementations(create, 1),
             wide = implementations(create, kManyThreads[threads - 2]);
  const Operation& reference = *threaded.back().operation;
  const std::string problem = reference.resolved.family->describe(reference.resolved);
  CHECK(reference.implementation() == "ref:any" && serial.size() == threaded.size() &&
        wide.size() == threaded.size());
  const Tensors tensors = inputs_for(reference, how);
  const auto results = [&](const ps_primitive_desc& pd) {
    Tensors outputs = execute(pd, tensors);
    for (int role : how.opaque) outputs.erase(role);
    return outputs;
  };
  const Tensors expected = results(threaded.back());
  bool found = expected.empty();
  for (size_t i = 0; i + 1 < threaded.size(); ++i) {
    const std::string& name = threaded[i].operation->implementation();
    found |= name.starts_with(how.expected) &&
             name.starts_with("reordered") == (how.expected == "reordered");
    try {
      const Tensors outputs = results(threaded[i]);
      check_close(outputs, expected, how.relative, how.of_largest);
      check_close(results(serial[i]), outputs, 0, 0);
      // Cuts are the same code on every instruction set, so the best one stands for all.
      if (name.ends_with(join(":", usable_kernels().front().isa)))
        as_many_cores([&] { check_close(results(wide[i]), outputs, 0, 0); });
    } catch (const Error& error) {
      fail(ps_runtime_error, name, " on ", problem, ": ", error.what());
    }
  }
  require(found, "no vectorised implementation ", how.expected, " took ", problem);
}

void compare(const_ps_op_desc_t op, const Comparison& how, const_ps_primitive_attr_t attr) {
  compare(from_op(op, attr), how);
}
