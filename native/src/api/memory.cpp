#include "api/handles.h"
#include "tensor/copy.h"
#include "tensor/layout.h"

using namespace primserve;

namespace {

template <class T>
Shape read_array(int count, const T* values) {
  require(count >= 0 && count <= PS_MAX_NDIMS, "expected 0 to ", PS_MAX_NDIMS, " dimensions, got ",
          count);
  return count == 0 ? Shape{} : Shape(&deref(values), &deref(values) + count);
}

}  // namespace

const Desc& primserve::memory_desc_of(const_ps_primitive_desc_t primitive_desc) {
  require(!deref(primitive_desc).operation, "expected a memory, got a ",
          ps_prim_kind2str(deref(primitive_desc).kind()));
  return primitive_desc->memory;
}

ps_status_t ps_memory_desc_init(ps_memory_desc_t* memory_desc, int ndims, const int* dims,
                                ps_data_type_t data_type, ps_memory_format_t format) {
  return guard([&] {
    const bool absent = format == ps_format_undef;
    deref(memory_desc) = named_desc(read_array(absent ? 0 : ndims, dims), data_type, format);
  });
}

ps_status_t ps_memory_desc_init_by_strides(ps_memory_desc_t* memory_desc, int ndims,
                                           const int* dims, ps_data_type_t data_type,
                                           const ptrdiff_t* strides) {
  return guard([&] {
    const Shape shape = read_array(ndims, dims);
    deref(memory_desc) = strides ? strided_desc(shape, data_type, read_array(ndims, strides))
                                 : row_major_desc(shape, data_type);
  });
}

ps_status_t ps_memory_primitive_desc_create(ps_primitive_desc_t* memory_primitive_desc,
                                            const ps_memory_desc_t* memory_desc,
                                            ps_engine_t engine) {
  return guard([&] {
    if (present(deref(memory_desc))) check(*memory_desc, "the memory");
    require(memory_desc->format != ps_any, "a memory needs a layout, not `any`");
    publish(memory_primitive_desc, {*memory_desc, engine, deref(engine).threads});
  });
}

ps_status_t ps_view_primitive_desc_create(ps_primitive_desc_t* view_primitive_desc,
                                          const_ps_primitive_desc_t memory_primitive_desc,
                                          const int* dims, const int* offsets) {
  return guard([&] {
    const Desc& whole = memory_desc_of(memory_primitive_desc);
    check(whole, "the memory");
    const Shape sizes = read_array(whole.ndims, dims), origin = read_array(whole.ndims, offsets);
    bool fits_blocks = true;
    for (int axis = 0; axis < whole.ndims; ++axis) {
      const int64_t end = origin[axis] + sizes[axis], block = blocking(whole).block_dims[axis];
      require(origin[axis] >= 0 && sizes[axis] >= 0 && end <= whole.dims[axis], "indices ",
              origin[axis], " to ", end, " do not lie within axis ", axis, " of ", whole);
      fits_blocks &= sizes[axis] % block == 0 || sizes[axis] < block || end == whole.dims[axis];
    }
    const auto window = window_of(whole, sizes, origin);
    if (!window || !fits_blocks)
      fail(ps_unimplemented, "the view cuts blocks of ", format_name(whole));
    ps_primitive_desc view = memory_primitive_desc->beside(*window);
    view.lent = std::make_shared<ps_primitive_desc::Lent>();
    view.lent->arguments = {view.beside(whole), view.beside(*window)};
    publish(view_primitive_desc, std::move(view));
  });
}

int ps_memory_primitive_desc_equal(const_ps_primitive_desc_t lhs, const_ps_primitive_desc_t rhs) {
  bool equal = false;
  guard([&] { equal = same_layout(memory_desc_of(lhs), memory_desc_of(rhs)); });
  return equal;
}

size_t ps_memory_primitive_desc_get_size(const_ps_primitive_desc_t memory_primitive_desc) {
  size_t size = 0;
  guard([&] { size = byte_size(memory_desc_of(memory_primitive_desc)); });
  return size;
}

ps_status_t ps_memory_get_data_handle(const_ps_primitive_t memory, void** handle) {
  return guard([&] {
    memory_desc_of(&deref(memory).desc);
    deref(handle) = handle_of(*memory);
  });
}

ps_status_t ps_memory_set_data_handle(ps_primitive_t memory, void* handle) {
  return guard([&] {
    const Desc& desc = memory_desc_of(&deref(memory).desc);
    require(memory->inputs.empty(), "a view has the data handle of its memory");
    if (handle && has_padding(desc)) Padding(desc).clear(first_element(desc, handle));
    memory->data = handle;
  });
}
