#include "tensor/formats.h"

#include <cctype>
#include <cstring>
#include <memory>
#include <string_view>

namespace primserve {
namespace {

Format parse(std::string_view name) {
  const bool compensated = name.ends_with("_s8s8");
  name = name.substr(0, name.find('_'));
  const std::string_view outer = name.substr(0, name.find_first_of("123456789"));
  // The letters in the order of the logical axes.
  std::string axes = name.starts_with("ld") ? "ldsncigo" : "tgnocidhwx";
  std::erase_if(axes, [&](char letter) {
    return outer.find(letter) == outer.npos && outer.find(char(std::toupper(letter))) == outer.npos;
  });
  Format format;
  for (char letter : outer) format.order.push_back(int(axes.find(char(std::tolower(letter)))));
  int size = 0;
  for (char each : name.substr(outer.size())) {
    if (!std::isdigit(each)) format.blocks.push_back({int(axes.find(each)), size});
    size = std::isdigit(each) ? size * 10 + each - '0' : 0;
  }
  if (format.blocks.size() == 3) {
    format.split = format.blocks[2];
    format.split_stride = format.blocks[1].size * format.blocks[2].size;
  }
  if (compensated) format.compensated_axes = axes[0] == 'g' ? 2 : 1;
  format.tag = tag_of(format.order, format.blocks);
  return format;
}

bool names_a_layout(int format) {
  return format >= ps_x && format < ps_byte_panels && format != ps_wino_fmt &&
         format != ps_rnn_packed;
}

}  // namespace

const Format* find_format(ps_memory_format_t format) {
  if (!names_a_layout(format)) return nullptr;
  // Never destroyed, since other threads may run primitives while the process exits.
  static const Format* const formats = [] {
    auto all = std::make_unique<Format[]>(ps_format_last);
    for (int each = ps_x; each < ps_format_last; ++each) {
      if (names_a_layout(each)) all[each] = parse(name_of(ps_memory_format_t(each)));
    }
    return all.release();
  }();
  return &formats[format];
}

Desc with_name(Desc desc, bool is_weights, bool is_recurrent) {
  for (int number = ps_x; number < ps_wino_fmt; ++number) {
    const auto each = ps_memory_format_t(number);
    const Format& format = *find_format(each);
    if (int(format.order.size()) != desc.ndims || format.blocks.size() != !is_plain(desc)) continue;
    const bool for_weights = std::strpbrk(name_of(each), "oO"),
               for_rnn = each >= ps_ntc && each <= ps_ldgo;
    if (each != ps_x && (for_weights != is_weights || for_rnn != is_recurrent)) continue;
    if (!same_layout(desc, named_desc(shape(desc), desc.data_type, each))) continue;
    desc.format = each;
    break;
  }
  return desc;
}

std::string tag_of(const Order& order, const std::vector<Block>& blocks) {
  std::string tag;
  for (int axis : order) {
    tag += char((std::ranges::count(blocks, axis, &Block::axis) ? 'A' : 'a') + axis);
  }
  for (const Block& block : blocks) tag += std::to_string(block.size) + char('a' + block.axis);
  return tag;
}

}  // namespace primserve

const char* ps_fmt_tag2str(ps_format_tag_t tag) {
  using namespace primserve;
  const char* name = name_of(tag);
  guard([&] {
    if (const Format* format = find_format(tag)) name = format->tag.c_str();
  });
  return name ? name : "unknown fmt_tag";
}
