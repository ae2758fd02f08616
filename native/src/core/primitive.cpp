#include "core/primitive.h"

namespace primserve {
namespace {

std::vector<const Family*>& registry() {
  static std::vector<const Family*> all;
  return all;
}

}  // namespace

Request::Request(const Family& family, const void* op, ps_engine_t engine,
                 const Attributes* attributes)
    : family(&family), engine(engine), threads(engine ? engine->threads : 1), op_(family.op_size) {
  std::memcpy(op_.data(), op, op_.size());
  if (attributes) attr = *attributes;
}

Registration::Registration(Family described) : family(std::move(described)) {
  registry().push_back(&family);
  std::ranges::sort(registry(), {}, [](const Family* each) {
    return std::string_view(ps_prim_kind2str(each->kind));
  });
}

const std::vector<const Family*>& families() { return registry(); }

const Family& family_of(ps_primitive_kind_t kind) {
  const auto found = std::ranges::find(families(), kind, &Family::kind);
  require(found != families().end(), "primitive kind ", int(kind), " is not an operation");
  return **found;
}

void check_algorithm(ps_primitive_kind_t kind, ps_alg_kind_t alg) {
  require(std::ranges::count(family_of(kind).algorithms, alg) == 1, ps_alg_kind2str(alg),
          " is not an algorithm of ", ps_prim_kind2str(kind));
}

void check_forward(ps_prop_kind_t prop_kind) {
  require(prop_kind == ps_forward_training || prop_kind == ps_forward_inference,
          "expected a forward propagation kind, got ", ps_prop_kind2str(prop_kind));
}

}  // namespace primserve
