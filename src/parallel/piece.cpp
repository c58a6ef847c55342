#include "parallel/piece.h"

#include <ATen/ATen.h>

#include "lockstep/agreement.h"
#include "lockstep/fsdp.h"
#include "parallel/buckets.h"
#include "parallel/holder.h"
#include "parallel/tensor_notes.h"

namespace lockstep::parallel {

at::Tensor Piece::whole_in(const at::Tensor& memory, int64_t offset) const {
  return memory.as_strided(sizes, strides, memory.storage_offset() + offset);
}

const Piece* piece_of(const at::Tensor& tensor) { return TensorNotes<Piece>::find(tensor); }

Piece place_of(const at::Tensor& tensor) {
  const Piece* piece = piece_of(tensor);
  return piece != nullptr ? *piece : Piece{at::DimVector(tensor.sizes()), dense_strides(tensor)};
}

void cut(const at::Tensor& tensor, const Piece& piece, const at::Tensor& values) {
  tensor.mutable_grad().reset();
  tensor.set_data(values);
  TensorNotes<Piece>::set(tensor, piece);
}

at::Tensor memory_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  return dense.detach().as_strided({dense.numel()}, {1});
}

at::Tensor share_of(const at::Tensor& whole, const at::Tensor& tensor) {
  if (whole.sizes() == tensor.sizes()) return whole;
  const Piece piece = place_of(tensor);
  const at::Tensor ordered = whole.strides() == at::IntArrayRef(piece.strides)
                                 ? whole
                                 : whole.new_empty_strided(piece.sizes, piece.strides).copy_(whole);
  return memory_of(ordered).narrow(0, piece.begin, tensor.numel());
}

at::Tensor whole_of(const Group& group, const at::Tensor& tensor) {
  const Piece* piece = piece_of(tensor);
  const at::Tensor own = memory_of(tensor);
  if (piece == nullptr) {
    group.broadcast(own);
    return place_of(tensor).whole_in(own);
  }
  const at::Tensor memory = own.new_zeros({piece->whole_count()});
  memory.narrow(0, piece->begin, own.numel()).copy_(own);
  group.all_reduce(memory.view(at::kByte), ReduceOp::BitOr);
  return piece->whole_in(memory);
}

size_t checksum(const at::Tensor& tensor) {
  const at::Tensor bytes = tensor.detach().cpu().contiguous();
  return std::hash<std::string_view>()({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
}

void require_undivided(const Model& model) {
  for (const auto& [name, parameter] : model.parameters()) {
    if (piece_of(parameter) == nullptr) continue;
    throw InputError("parameter " + name +
                     " is divided among ranks: pass the FullyShardedDataParallel or Pipeline in the model's "
                     "place");
  }
}

}  // namespace lockstep::parallel

namespace lockstep {

void spread(const Group& group, const Model& module) {
  const NamedTensors parameters = module.parameters();
  require_same(group, "the model", parallel::describe(parameters));
  parallel::refuse_aliases(parameters);
  for (const auto& [name, parameter] : parameters) {
    if (parallel::piece_of(parameter) != nullptr) continue;
    const auto pieces = parallel::memory_of(parameter).tensor_split(group.size());
    const at::Tensor own = at::empty_like(pieces[group.rank()]);
    group.scatter(own, pieces);
    parallel::Piece piece = parallel::place_of(parameter);
    piece.begin = pieces[group.rank()].storage_offset() - pieces[0].storage_offset();
    parallel::cut(parameter, piece, own);
  }
}

void drop_weights(const Model& module) {
  for (const auto& [name, parameter] : module.parameters())
    parallel::cut(parameter, parallel::place_of(parameter), parameter.new_empty({0}));
}

}  // namespace lockstep
