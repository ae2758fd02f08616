// One library in a process of its own: oneDNN if ONEDNN is defined, else primserve.
//
// A program that includes this defines `prepare`. It then answers each line of standard input:
//   case WORDS...   with the implementation's name, once the case has run and its results are in
//                   the file that argv[1] names
//   time SECONDS    with the median time of a run
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <iostream>
#include <memory>
#include <sstream>
#include <vector>

#ifdef ONEDNN
#include <dnnl.hpp>
#else
#include <primserve.h>
#endif

using Floats = std::vector<float>;

struct Case {
  std::string implementation;
  std::function<void()> run;
  std::function<Floats()> results;  // in row-major order
};

Case prepare(std::istream& words);

// Aligned to a cache line, which both libraries prefer.
inline std::shared_ptr<float> allocate(size_t bytes) {
  return {static_cast<float*>(std::aligned_alloc(64, bytes / 64 * 64 + 64)), std::free};
}

// The same numbers in [-scale, scale) for both libraries.
inline std::shared_ptr<float> random_floats(size_t count, unsigned seed, float scale = 1) {
  const auto values = allocate(count * sizeof(float));
  std::generate_n(values.get(), count, [&] {
    seed = seed * 1664525 + 1013904223;
    return scale * (float(seed >> 8) / 0x1p23f - 1);
  });
  return values;
}

// `primitive_case` runs a primitive in the layouts that it chose. The reorders to and from them are
// not timed. Both libraries number the roles alike.
#ifdef ONEDNN

inline const dnnl::engine engine(dnnl::engine::kind::cpu, 0);

inline dnnl::memory::desc any(const dnnl::memory::dims& dims) {
  return {dims, dnnl::memory::data_type::f32, dnnl::memory::format_tag::any};
}

inline Case primitive_case(const dnnl::primitive_desc& pd, const std::vector<int>& inputs,
                           int output, float scale = 1) {
  static dnnl::stream stream(engine);
  const auto row_major = [](const dnnl::memory::desc& desc) {
    dnnl::memory::dims dims = desc.get_dims(), strides(dims.size(), 1);
    for (size_t i = dims.size() - 1; i > 0; --i) strides[i - 1] = strides[i] * dims[i];
    return dnnl::memory::desc(dims, dnnl::memory::data_type::f32, strides);
  };
  const auto reorder = [](dnnl::memory from, dnnl::memory to) {
    dnnl::reorder(from, to).execute(stream, from, to);
    stream.wait();
  };
  std::unordered_map<int, dnnl::memory> args;
  const auto add = [&](int role) {
    return args[role] = {pd.query_md(dnnl::query::exec_arg_md, role), engine};
  };
  for (int role : inputs) {
    const dnnl::memory memory = add(role);
    const auto plain = row_major(memory.get_desc());
    reorder({plain, engine, random_floats(plain.get_size() / 4, role, scale).get()}, memory);
  }
  const dnnl::memory result = add(output);
  return {pd.impl_info_str(),
          [args, primitive = dnnl::primitive(pd)] {
            primitive.execute(stream, args);
            stream.wait();
          },
          [=] {
            const auto plain = row_major(result.get_desc());
            Floats values(plain.get_size() / 4);
            reorder(result, {plain, engine, values.data()});
            return values;
          }};
}

#else

inline void ok(ps_status_t status) {
  if (status != ps_success) throw std::runtime_error(ps_last_error());
}

// Calls a function whose first argument receives a new object.
template <class T, class Function, class... Arguments>
std::shared_ptr<T> create(ps_status_t (*destroy)(T*), Function function, Arguments... arguments) {
  T* object;
  ok(function(&object, arguments...));
  return {object, destroy};
}

inline const auto engine = create(ps_engine_destroy, ps_engine_create, ps_cpu, 0);

inline ps_memory_desc_t any(const std::vector<int>& dims) {
  ps_memory_desc_t desc;
  ok(ps_memory_desc_init(&desc, int(dims.size()), dims.data(), ps_f32, ps_any));
  return desc;
}

struct Memory {
  explicit Memory(const ps_memory_desc_t& desc)
      : pd(create(ps_primitive_desc_destroy, ps_memory_primitive_desc_create, &desc, engine.get())),
        bytes(ps_memory_primitive_desc_get_size(pd.get())),
        data(allocate(bytes)),
        handle(create(ps_primitive_destroy, ps_primitive_create, pd.get(), nullptr, nullptr)) {
    ok(ps_memory_set_data_handle(handle.get(), data.get()));
  }

  Memory row_major() const {
    const ps_memory_desc_t& desc = *ps_primitive_desc_query_memory_d(pd.get());
    ps_memory_desc_t plain;
    ok(ps_memory_desc_init_by_strides(&plain, desc.ndims, desc.dims, ps_f32, nullptr));
    return Memory(plain);
  }

  std::shared_ptr<ps_primitive_desc> pd;
  size_t bytes;
  std::shared_ptr<float> data;
  std::shared_ptr<ps_primitive> handle;
};

using Arguments = std::vector<std::pair<int, Memory> >;

inline std::function<void()> bound(const_ps_primitive_desc_t pd, const Arguments& memories) {
  static const auto stream = create(ps_stream_destroy, ps_stream_create, ps_eager);
  const auto primitive = create(ps_primitive_destroy, ps_primitive_create, pd, nullptr, nullptr);
  std::vector<ps_exec_arg_t> args;
  for (const auto& [role, memory] : memories) args.push_back({role, memory.handle.get()});
  return [primitive, args, memories] {
    ok(ps_primitive_execute(primitive.get(), stream.get(), int(args.size()), args.data()));
  };
}

inline void reorder(const Memory& from, const Memory& to) {
  const auto pd = create(ps_primitive_desc_destroy, ps_reorder_primitive_desc_create, from.pd.get(),
                         to.pd.get());
  bound(pd.get(), {{PS_ARG_SRC, from}, {PS_ARG_DST, to}})();
}

inline Case primitive_case(const_ps_op_desc_t op, const std::vector<int>& inputs, int output,
                           float scale = 1) {
  const auto pd =
      create(ps_primitive_desc_destroy, ps_primitive_desc_create, op, engine.get(), nullptr);
  Arguments args;
  const auto add = [&](int role) {
    const auto argument = ps_primitive_desc_query_pd(pd.get(), ps_query_exec_arg_pd, role);
    return args.emplace_back(role, Memory(*ps_primitive_desc_query_memory_d(argument))).second;
  };
  for (int role : inputs) {
    const Memory memory = add(role), plain = memory.row_major();
    std::copy_n(random_floats(plain.bytes / 4, role, scale).get(), plain.bytes / 4,
                plain.data.get());
    reorder(plain, memory);
  }
  const Memory result = add(output);
  // oneDNN keeps its scratchpad between runs too.
  ptrdiff_t bytes;
  ok(ps_primitive_desc_query(pd.get(), ps_query_memory_consumption_s64, 0, &bytes));
  ps_memory_desc_t scratchpad;
  const ps_dims_t dims = {int(bytes)};
  ok(ps_memory_desc_init(&scratchpad, 1, dims, ps_u8, ps_x));
  args.emplace_back(PS_ARG_SCRATCHPAD, Memory(scratchpad));
  const char* name;
  ok(ps_primitive_desc_query(pd.get(), ps_query_impl_info_str, 0, &name));
  return {name, bound(pd.get(), args), [result] {
            const Memory plain = result.row_major();
            reorder(result, plain);
            return Floats(plain.data.get(), plain.data.get() + plain.bytes / 4);
          }};
}

#endif

// Of at least three runs, after one that refills the caches.
inline double median_time(const std::function<void()>& run, double seconds) {
  using Clock = std::chrono::steady_clock;
  run();
  std::vector<double> times;
  while (times.size() < 3 || seconds > 0) {
    const auto start = Clock::now();
    run();
    seconds -= times.emplace_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

int main(int, char** argv) {
  Case current;
  for (std::string line, command; std::getline(std::cin, line);) {
    std::istringstream words(line);
    words >> command;
    if (double seconds; command == "time" && words >> seconds) {
      std::cout << median_time(current.run, seconds) << std::endl;
      continue;
    }
    current = prepare(words);
    current.run();
    const Floats results = current.results();
    std::ofstream(argv[1], std::ios::binary)
        .write(reinterpret_cast<const char*>(results.data()), results.size() * sizeof(float));
    std::cout << current.implementation << std::endl;
  }
}
