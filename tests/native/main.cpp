// native_tests [FILTER [SHARD SHARDS]] runs one shard of the tests whose names contain FILTER.
#include <cstdio>
#include <cstdlib>

#include "harness.h"

namespace {

struct Test {
  const char* name;
  int rounds;
  void (*body)();
};

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

std::mt19937 generator;

bool passes(const Test& test) {
  for (int seed = 0; seed < test.rounds; ++seed) {
    generator.seed(seed);
    try {
      test.body();
    } catch (const std::exception& error) {
      std::printf("FAILED %s, seed %d: %s\n", test.name, seed, error.what());
      return false;
    }
  }
  return true;
}

}  // namespace

bool add_test(const char* name, int rounds, void (*body)()) {
  tests().push_back({name, rounds, body});
  return true;
}

void expect_status(ps_status_t status, ps_status_t expected, const char* call) {
  require(status == expected, call, " gave ", ps_status2str(status), ": ", ps_last_error());
}

int pick(int low, int high) { return low + int(generator() % unsigned(high - low + 1)); }
float pick_real(float low, float high) {
  return low + (high - low) * (float(generator()) * 0x1p-32f);
}

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const char* isa = nullptr;
  ps_engine_get_isa(make_engine(1).get(), &isa);
  const int shard = argc > 3 ? std::atoi(argv[2]) : 0, shards = argc > 3 ? std::atoi(argv[3]) : 1;
  if (shard == 0) std::printf("instruction sets up to %s\n", isa);
  int matched = 0, passed = 0, failed = 0;
  for (const Test& test : tests()) {
    if (argc > 1 && std::string(test.name).find(argv[1]) == std::string::npos) continue;
    if (matched++ % shards == shard) ++(passes(test) ? passed : failed);
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed || !matched;
}
