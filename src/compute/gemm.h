#pragma once

#include "compute/copy.h"
#include "compute/microkernel.h"

namespace lockstep::compute {

/// The operands of c[m, n] = a[m, k] x b[k, n] + bias[n].
struct Factors {
  int64_t m = 0, n = 0, k = 0;
  View<const float> a, b;
  View<float> c;
  const float* bias = nullptr;
  bool accumulate = false;
  /// Whether prefetching would be wasted.
  bool is_cached = false;

  /// The same product, as c' = b' x a'. It has no bias.
  Factors transposed() const {
    return {n, m, k, b.transposed(), a.transposed(), c.transposed(), nullptr, accumulate, is_cached};
  }
};

/// A matrix product on one thread, cut into blocks that fit the cache. Vectors run along the rows of `b` and
/// `c`. An operand that lies badly for that, or for the cache, is copied a block at a time.
class Gemm {
 public:
  /// For products with these strides, and up to these sizes.
  explicit Gemm(const Factors& largest);

  /// An estimate, for choosing between a product and its transpose.
  double cycles() const { return cycles_; }
  int64_t work_floats() const { return b_floats_ + a_floats_ + c_floats_; }

  /// All of `b` can be packed beforehand, for several products of the largest `n` and `k`. 0 if it needs
  /// none.
  int64_t packed_floats() const;
  void pack(View<const float> b, float* packed) const;

  void run(const Factors& factors, const float* packed, float* work) const;

 private:
  /// `next_n` columns will follow.
  void run_columns(const Factors& factors, const float* packed, float* work, int64_t next_n) const;
  /// Adds what follows the chunk of rows at `row` and `step`.
  void foresee(Prefetch& prefetch, const Factors& factors, int64_t row, int64_t step, int64_t next_n,
               bool packed) const;
  int64_t panel_stride(int64_t k) const { return k * width_; }

  bool is_cached_;
  int64_t n_, k_, lanes_, width_;
  int64_t m_block_, n_block_, k_block_;
  // The room for a copy of each operand's block, or 0 if it is used where it lies.
  int64_t a_floats_ = 0, b_floats_ = 0, c_floats_ = 0;
  double cycles_;
};

}  // namespace lockstep::compute
