#pragma once

#include <memory>

#include "lockstep/model.h"

namespace lockstep::parallel {

/// Where a rank's values of a tensor lie in the whole tensor: a range of its memory, which may be all or
/// none.
struct Piece {
  /// Of the whole, which is dense.
  at::DimVector sizes, strides;
  int64_t begin = 0;
  /// Whether it is a copy of weights that another stage updates.
  bool borrowed = false;
  /// The division that has made it.
  std::weak_ptr<void> owner;

  int64_t whole_count() const { return c10::multiply_integers(sizes); }
  /// The whole tensor, over memory that holds it from `offset` on.
  at::Tensor whole_in(const at::Tensor& memory, int64_t offset = 0) const;
};

/// Null unless the tensor belongs to a model that is divided or spread. Then every rank's has one.
const Piece* piece_of(const at::Tensor& tensor);
/// That piece, or else one that is all of the tensor.
Piece place_of(const at::Tensor& tensor);
/// Makes `values` the tensor's, as that piece of the whole. If they are all of it, they may have its shape.
void cut(const at::Tensor& tensor, const Piece& piece, const at::Tensor& values);

/// The elements in the order of place_of(tensor), in one dimension. A view if the tensor is dense.
at::Tensor memory_of(const at::Tensor& tensor);
/// What `tensor` holds of its whole, taken from another tensor of the whole's sizes.
at::Tensor share_of(const at::Tensor& whole, const at::Tensor& tensor);
/// The whole tensor, from all ranks' pieces or else from rank 0. Collective.
at::Tensor whole_of(const Group& group, const at::Tensor& tensor);

size_t checksum(const at::Tensor& tensor);

/// Throws for a model that is used without the FullyShardedDataParallel or Pipeline that has divided it.
void require_undivided(const Model& model);

}  // namespace lockstep::parallel
