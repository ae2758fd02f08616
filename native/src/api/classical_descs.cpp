// Descriptors of the operations of classical machine learning.
#include "primitives/selection.h"

using namespace primserve;

ps_status_t ps_tree_ensemble_desc_init(ps_tree_ensemble_desc_t* tree_ensemble_desc,
                                       ps_alg_kind_t alg_kind, const Desc* src_desc,
                                       const Desc* nodes_desc, const Desc* values_desc,
                                       const Desc* dst_desc, int trees) {
  return guard([&] {
    init_op(tree_ensemble_desc, {ps_tree_ensemble, alg_kind, deref(src_desc), deref(nodes_desc),
                                 deref(values_desc), deref(dst_desc), trees});
  });
}

ps_status_t ps_search_sorted_desc_init(ps_search_sorted_desc_t* search_sorted_desc,
                                       ps_alg_kind_t alg_kind, const Desc* src_desc,
                                       const Desc* table_desc, const Desc* dst_desc) {
  return guard([&] {
    init_op(search_sorted_desc,
            {ps_search_sorted, alg_kind, deref(src_desc), deref(table_desc), deref(dst_desc)});
  });
}

ps_status_t ps_pairwise_coupling_desc_init(ps_pairwise_coupling_desc_t* coupling_desc,
                                           const Desc* src_desc, const Desc* dst_desc) {
  return guard(
      [&] { init_op(coupling_desc, {ps_pairwise_coupling, deref(src_desc), deref(dst_desc)}); });
}
