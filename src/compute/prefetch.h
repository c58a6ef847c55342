#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "compute/copy.h"
#include "support/arithmetic.h"

namespace lockstep::compute {

/// What the next piece of work will touch. The microkernel fetches it into the second-level cache a few lines
/// at a time, so that memory and arithmetic overlap. The addresses need not be valid.
class Prefetch {
 public:
  /// How many of its steps the microkernel takes between calls of advance().
  static constexpr int64_t kSteps = 32;

  /// Takes only a matrix with a stride of 1, and only the first few.
  template <class T>
  void add(View<T> matrix, int64_t rows, int64_t columns) {
    if (matrix.column != 1) matrix = matrix.transposed(), std::swap(rows, columns);
    if (matrix.column != 1 || rows <= 0 || columns <= 0 || count_ == areas_.size()) return;
    if (matrix.row <= columns) columns += matrix.row * (rows - 1), rows = 1;
    const auto start = reinterpret_cast<uintptr_t>(matrix.data);
    const int64_t lines = divide_up<int64_t>(start % kLineBytes + columns * sizeof(T), kLineBytes);
    areas_[count_++] = {reinterpret_cast<const char*>(matrix.data), lines, matrix.row * int64_t{sizeof(T)},
                        rows};
    lines_ += rows * lines;
  }

  /// Sets the pace by the multiply-adds of whole vectors that are to come. Null if there is nothing to fetch.
  Prefetch* during(int64_t multiply_adds) {
    rate_ = std::min((lines_ << kFractionBits) / std::max<int64_t>(multiply_adds, 1) + 1, kFastest);
    return count_ ? this : nullptr;
  }

  bool starts_an_area(const void* address) const {
    return std::any_of(areas_.begin(), areas_.begin() + count_,
                       [&](const Area& area) { return area.row == address; });
  }
  bool is_done() const { return area_ == count_; }

  [[gnu::always_inline]] void advance(int64_t multiply_adds) {
    due_ += multiply_adds * rate_;
    int64_t left = due_ >> kFractionBits;
    due_ -= left << kFractionBits;
    while (left > 0 && area_ < count_) {
      Area& area = areas_[area_];
      const int64_t end = std::min(line_ + left, area.lines);
      for (int64_t line = line_; line < end; ++line) __builtin_prefetch(area.row + line * kLineBytes, 0, 2);
      left -= end - line_;
      line_ = end;
      if (end < area.lines) return;
      line_ = 0;
      area.row += area.stride;
      if (--area.rows == 0) ++area_;
    }
  }

 private:
  static constexpr int64_t kLineBytes = 64, kFractionBits = 16;
  // A line for every 4 multiply-adds is more than the last-level cache can give.
  static constexpr int64_t kFastest = 1 << (kFractionBits - 2);

  struct Area {
    const char* row;
    int64_t lines, stride, rows;
  };

  std::array<Area, 9> areas_;
  size_t count_ = 0, area_ = 0;
  int64_t lines_ = 0, line_ = 0;
  // In fractions of a line.
  int64_t rate_ = 0, due_ = 0;
};

}  // namespace lockstep::compute
