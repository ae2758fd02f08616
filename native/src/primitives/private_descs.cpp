#include "primitives/private_descs.h"

#include "primitives/verbose.h"
#include "tensor/formats.h"

namespace primserve {

std::vector<Argument> joined_arguments(const Request& request) {
  std::vector<Argument> list = {{PS_ARG_DST, request.op<JoinDesc>().dst, true}};
  int role = PS_ARG_MULTIPLE_SRC;
  for (const Desc& source : request.sources) list.push_back({role++, source});
  return list;
}

std::string describe_joined(const Request& request) {
  return describe_copy(request.sources[0], request.op<JoinDesc>().dst, request.sources.size());
}

const Desc& resolve_joined(Request& request, const Shape& shape) {
  Desc& dst = request.op<JoinDesc>().dst;
  const Desc& first = request.sources[0];
  if (present(dst) && dst.format != ps_any) return dst;
  const ps_data_type_t type = present(dst) ? dst.data_type : first.data_type;
  const Format* format = find_format(first.format);
  return dst = format && int(format->order.size()) == first.ndims
                   ? named_desc(shape, type, first.format)
                   : dense_desc(shape, type, order_of(first), block_of(first));
}

}  // namespace primserve
