// The one harness: it runs every implementation of an operation against the reference.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <random>

#include "platform/partition.h"
#include "primitives/selection.h"

using namespace primserve;

// Defines a test, which runs `rounds` times, each with its own seed.
#define TEST(name, rounds)                                        \
  static void name();                                             \
  static const bool name##_added = add_test(#name, rounds, name); \
  static void name()

#define CHECK(condition) require(bool(condition), __FILE__, ":", __LINE__, ": ", #condition)
#define OK(call) expect_status(call, ps_success, #call)
#define FAILS(call, status) expect_status(call, status, #call)

bool add_test(const char* name, int rounds, void (*body)());
void expect_status(ps_status_t status, ps_status_t expected, const char* call);

// Seeded choices. Bounds are inclusive.
int pick(int low, int high);
float pick_real(float low, float high);
inline bool one_in(int n) { return pick(1, n) == 1; }
template <class T>
T pick(const std::vector<T>& choices) {
  return choices[pick(0, int(choices.size()) - 1)];
}

// Now and then empty, and now and then large enough for threads.
Shape random_shape(int rank);
Shape with_some_ones(Shape shape);
Order random_order(int rank);
// Dense in `order`, but for unused elements after each run along the innermost axis.
Desc with_gaps(const Shape& shape, ps_data_type_t type, const Order& order);
Desc random_layout(const Shape& shape, ps_data_type_t type = ps_f32);
inline Desc any_layout(const Shape& shape) { return named_desc(shape, ps_f32, ps_any); }

// Scales and post-ops that an epilogue can do, for a dst that is dense in `order`.
std::shared_ptr<ps_primitive_attr> random_attributes(const Shape& dst, const Order& order,
                                                     bool with_sum = true);

template <class T>
std::shared_ptr<T> owned(T* handle, ps_status_t (*destroy)(T*)) {
  return {handle, destroy};
}

std::shared_ptr<ps_engine> make_engine(int threads);
std::shared_ptr<ps_primitive_desc> memory_pd(const Desc& desc, ps_engine_t engine);
std::shared_ptr<ps_primitive> make_memory(const Desc& desc, void* data);

// Runs the parallel regions of `body` on this thread alone, though as they are cut for all their
// threads, and returns how that was.
std::vector<Cut> as_many_cores(const std::function<void()>& body);

// Ends where a page without access begins.
std::shared_ptr<std::byte> guarded(size_t bytes);

using Create = std::function<ps_status_t(ps_primitive_desc_t*, ps_engine_t)>;

struct Comparison {
  // A result may differ by this much of itself, plus `of_largest` of the largest result.
  double relative = 0;
  double of_largest = 0;
  // The values of these arguments. The others get numbers in [-2, 2], or any that fit an integer.
  std::map<int, std::function<double()>> values = {};
  // An implementation whose name begins with this must be among those compared.
  std::string expected = "";
  // The reference of this operation runs first, and its outputs become the inputs of those roles.
  const_ps_op_desc_t forward = nullptr;
  // Outputs whose values are not compared.
  std::vector<int> opaque = {};
};

// A sum of n rounded terms is off by about sqrt(n) roundings, and the tests' n is below 10,000.
inline const Comparison kSums = {.of_largest = 1e-5};

// Each implementation must agree with the reference, give the same bits on any number of
// threads, and touch nothing but its outputs' elements.
void compare(const Create& create, const Comparison& how);
void compare(const_ps_op_desc_t op, const Comparison& how,
             const_ps_primitive_attr_t attr = nullptr);
