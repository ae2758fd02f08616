// Every allocation may fail. This file replaces the allocator of the whole test program.
#include <cstdlib>

#include "harness.h"

namespace {

thread_local int64_t allocations_left = -1;  // negative for no limit

void* allocate(size_t size) noexcept {
  if (allocations_left == 0) return nullptr;
  allocations_left -= allocations_left > 0;
  return std::malloc(size ? size : 1);
}

// Lets the call have ever more allocations, until it has enough.
template <class Call>
void starve(Call call) {
  ps_status_t status = ps_out_of_memory;
  int64_t allowed = 0;
  for (; status == ps_out_of_memory; ++allowed) {
    allocations_left = allowed;
    status = call();
    allocations_left = -1;
  }
  OK(status);
  CHECK(allowed > 1);
}

}  // namespace

[[gnu::noinline]] void* operator new(size_t size) {
  void* block = allocate(size);
  return block ? block : throw std::bad_alloc();
}
void* operator new[](size_t size) { return operator new(size); }
[[gnu::noinline]] void* operator new(size_t size, const std::nothrow_t&) noexcept {
  return allocate(size);
}
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, size_t) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete[](void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete[](void* block, size_t) noexcept { std::free(block); }

TEST(a_failed_allocation_is_out_of_memory, 1) {
  const auto engine = make_engine(1);
  const ps_dims_t dims = {1, 3, 2, 2}, ones = {1, 1}, zeros = {};
  const Desc weights = named_desc({3, 3, 1, 1}, ps_f32, ps_oihw);
  Desc data;
  ps_convolution_desc_t op;
  ps_primitive_desc_t pd;
  ps_primitive_t convolution;
  ps_stream_t stream;
  std::vector<float> x(32, 1), w(9, 2), y(32);
  starve([&] { return ps_memory_desc_init(&data, 4, dims, ps_f32, ps_nChw8c); });
  starve([&] {
    return ps_convolution_forward_desc_init(&op, ps_forward, ps_convolution_direct, &data, &weights,
                                            nullptr, &data, ones, zeros, zeros, ps_padding_zero);
  });
  starve([&] { return ps_primitive_desc_create(&pd, &op, engine.get(), nullptr); });
  const auto pd_owner = owned(pd, ps_primitive_desc_destroy);
  starve([&] { return ps_primitive_create(&convolution, pd, nullptr, nullptr); });
  const auto owner = owned(convolution, ps_primitive_destroy);
  starve([&] { return ps_stream_create(&stream, ps_eager); });
  const auto stream_owner = owned(stream, ps_stream_destroy);
  const auto src = make_memory(data, x.data()), filter = make_memory(weights, w.data()),
             dst = make_memory(data, nullptr);
  starve([&] { return ps_memory_set_data_handle(dst.get(), y.data()); });
  const ps_exec_arg_t args[] = {
      {PS_ARG_SRC, src.get()}, {PS_ARG_WEIGHTS, filter.get()}, {PS_ARG_DST, dst.get()}};
  starve([&] { return ps_primitive_execute(convolution, stream, 3, args); });
  CHECK(std::ranges::count(y, 6.f) == 12 && std::ranges::count(y, 0.f) == 20);
}
