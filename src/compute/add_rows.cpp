#include "compute/add_rows.h"

#include "compute/copy.h"
#include "compute/planning.h"
#include "compute/threads.h"

namespace lockstep::compute {
namespace {

/// Threads divide the table, so a row's sum has one order.
class AddRowsKernel final : public Kernel {
 public:
  AddRowsKernel(AddRows shape, int threads) : shape_(std::move(shape)), threads_(threads) {
    for (const int64_t size : shape_.sizes) rows_ *= size;
  }

  void run(Operands operands, std::byte* /*scratch*/, int64_t /*first*/, int64_t /*count*/) const override {
    const int64_t width = shape_.width;
    const int parts = parts_for(rows_ * width * kLine, threads_);
    in_parts(threads_, parts, [&](int part) {
      const int64_t begin = boundary(shape_.table_rows, part, parts),
                    end = boundary(shape_.table_rows, part + 1, parts);
      for (int64_t i = 0; i < rows_; ++i) {
        const int64_t index = as<int64_t>(operands[1])[place_of(i)];
        if (index < begin || index >= end || index == shape_.skipped) continue;
        copy(View{as(operands[2]) + index * width}, View<const float>{as(operands[0]) + i * width}, 1, width,
             true);
      }
    });
  }

 private:
  int64_t place_of(int64_t row) const {
    int64_t place = 0;
    for (size_t dim = shape_.sizes.size(); dim-- > 0; row /= shape_.sizes[dim])
      place += row % shape_.sizes[dim] * shape_.strides[dim];
    return place;
  }

  AddRows shape_;
  int64_t rows_ = 1;
  int threads_;
};

}  // namespace

std::unique_ptr<Kernel> plan(const AddRows& add_rows, int threads) {
  return std::make_unique<AddRowsKernel>(add_rows, threads);
}

}  // namespace lockstep::compute
