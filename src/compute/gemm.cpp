#include "compute/gemm.h"

#include "compute/planning.h"

namespace lockstep::compute {

// Of a block of `b`, which shares the cache with the next.
constexpr int64_t kBlockFloats = 2 * kCachedFloats / 3;

Gemm::Gemm(const Factors& largest)
    : is_cached_(largest.is_cached), n_(largest.n), k_(largest.k), m_block_(largest.m) {
  const auto [lanes, panel] = tiling();
  const int64_t m = largest.m, padded = round_up(n_, lanes);
  lanes_ = lanes;
  width_ = std::min(panel, padded);
  const bool copies_a = largest.a.column > 4 * kLine;
  // With few rows to use it, `b` is best read where it lies, a few long rows at a time.
  const bool skims_b = largest.b.column == 1 && m <= 64 && n_ > panel;
  const bool copies_b = (largest.b.column != 1 && n_ > 1) || largest.b.row == 0 ||
                        (largest.b.row > std::max(panel, 4 * kLine) && !skims_b);
  const bool copies_c = largest.c.column != 1 && n_ > 1;

  // A narrow `b` leaves room for longer rows of `a`.
  int64_t longest = std::clamp<int64_t>(kBlockFloats / padded, 512, largest.a.column == 1 ? 1024 : 512);
  if (copies_a) longest = 256;
  if (skims_b) longest = 64;
  k_block_ = even_block(k_, longest, kLine);
  // Each block of columns copies `a` again, so there are then fewer of them.
  n_block_ = even_block(
      n_, std::min<int64_t>((copies_a ? kCachedFloats : kBlockFloats) / k_block_, copies_c ? 256 : 4096),
      width_);
  if (copies_a) a_floats_ = k_block_ * kRowChunk;
  if (copies_b) b_floats_ = round_up(n_block_ / width_ * panel_stride(k_block_), kLine);
  if (copies_c) {
    m_block_ = even_block(m, kCachedFloats / n_block_, kRowChunk);
    c_floats_ = m_block_ * spread(n_block_);
  }

  // Two multiply-adds start in a cycle, if 8 or more are independent and each has its load.
  const double vectors = static_cast<double>(padded) / lanes;
  const double step = std::max({m * vectors / 2, m * 0.6, 4.0 * divide_up(n_, panel)});
  const auto copying = [&](bool dense) { return (dense ? 2.0 : 4.0) / lanes; };
  cycles_ = k_ * step + m * vectors * divide_up(k_, k_block_);
  if (copies_a) cycles_ += copying(true) * m * k_ * divide_up(n_, n_block_);
  if (copies_b) cycles_ += copying(largest.b.column == 1) * padded * k_ * divide_up(m, m_block_);
  if (copies_c) cycles_ += copying(false) * round_up(m, lanes) * padded;
}

int64_t Gemm::packed_floats() const {
  return b_floats_ ? round_up(divide_up(n_, width_) * panel_stride(k_), kLine) : 0;
}

void Gemm::pack(View<const float> b, float* packed) const {
  pack_panels(packed, width_, panel_stride(k_), b, k_, n_);
}

void Gemm::run(const Factors& factors, const float* packed, float* work) const {
  for (int64_t i = 0; i < factors.m; i += m_block_) {
    for (int64_t j = 0; j < factors.n; j += n_block_) {
      run_columns({std::min(m_block_, factors.m - i), std::min(n_block_, factors.n - j), factors.k,
                   factors.a.from(i, 0), factors.b.from(0, j), factors.c.from(i, j),
                   factors.bias ? factors.bias + j : nullptr, factors.accumulate},
                  packed ? packed + j / width_ * panel_stride(k_) : nullptr, work,
                  std::min(n_block_, factors.n - j - n_block_));
    }
  }
}

void Gemm::foresee(Prefetch& prefetch, const Factors& factors, int64_t row, int64_t step, int64_t next_n,
                   bool packed) const {
  const bool last = step + k_block_ >= factors.k;
  const int64_t next_step = last ? 0 : step + k_block_, next_k = std::min(k_block_, factors.k - next_step);
  if (const int64_t next = row + kRowChunk; next < factors.m) {
    const int64_t rows = std::min(kRowChunk, factors.m - next);
    prefetch.add(factors.a.from(next, step), rows, std::min(k_block_, factors.k - step));
    if (!c_floats_ && (step == 0 || factors.m * factors.n > kCachedFloats))
      prefetch.add(factors.c.from(next, 0), rows, factors.n);
  } else if (!last || next_n > 0) {
    prefetch.add(factors.a.from(0, next_step), std::min(kRowChunk, factors.m), next_k);
  }

  // Each of the last few chunks fetches a share of the next block of `b`.
  const int64_t chunks = divide_up(factors.m, kRowChunk), shares = std::min<int64_t>(chunks, 4);
  const int64_t share = row / kRowChunk - (chunks - shares);
  if (packed || share < 0) return;
  View<const float> next = factors.b.from(next_step, last ? factors.n : 0);
  int64_t rows = next_k, columns = last ? next_n : factors.n;
  if (next.column != 1) next = next.transposed(), std::swap(rows, columns);
  const int64_t first = boundary(rows, share, shares);
  prefetch.add(next.from(first, 0), boundary(rows, share + 1, shares) - first, columns);
}

void Gemm::run_columns(const Factors& factors, const float* packed, float* work, int64_t next_n) const {
  float* const a_copy = work + b_floats_;
  const View<float> sums = c_floats_ ? View<float>{a_copy + a_floats_, spread(n_block_)} : factors.c;
  for (int64_t step = 0; step < factors.k; step += k_block_) {
    const View<const float> b = factors.b.from(step, 0);
    Block block = {.n = factors.n,
                   .k = std::min(k_block_, factors.k - step),
                   .b = b.data,
                   .b_step = b_floats_ ? width_ : b.row,
                   .c_row = sums.row,
                   .bias = step == 0 ? factors.bias : nullptr,
                   .accumulate = step > 0 || (factors.accumulate && !c_floats_)};
    if (b_floats_) {
      block.b = packed ? packed + step * width_ : work;
      block.b_panel = panel_stride(packed ? k_ : block.k);
      if (!packed) pack_panels(work, width_, block.b_panel, b, block.k, block.n);
    }
    // Short rows that are used once need neither chunks nor prefetching.
    const bool plain = factors.n <= width_ && std::max(factors.a.row, factors.a.column) <= 2 * kLine;
    const int64_t chunk = plain ? factors.m : kRowChunk;
    for (int64_t i = 0; i < factors.m; i += chunk) {
      block.m = std::min(chunk, factors.m - i);
      Prefetch prefetch;
      if (!plain && !is_cached_) foresee(prefetch, factors, i, step, next_n, packed != nullptr);
      block.prefetch = prefetch.during(block.m * block.k * divide_up(block.n, lanes_));
      View<const float> a = factors.a.from(i, step);
      if (a_floats_) {
        copy({a_copy, 1, kRowChunk}, a, block.m, block.k);
        a = {a_copy, 1, kRowChunk};
      }
      block.a = a.data;
      block.a_row = a.row;
      block.a_step = a.column;
      block.c = sums.from(i, 0).data;
      multiply(block);
    }
  }
  if (c_floats_)
    copy(factors.c, View<const float>{sums.data, sums.row}, factors.m, factors.n, factors.accumulate);
}

}  // namespace lockstep::compute
