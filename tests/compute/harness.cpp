#include "compute/harness.h"

#include <sys/mman.h>
#include <unistd.h>

#include <random>

#include "compute/lookahead.h"
#include "support/arithmetic.h"
#include "support/instruction_sets.h"

namespace lockstep::compute {
namespace {

std::mt19937_64 generator;

/// Bytes that end at an inaccessible page. They and the page before them start as 0xff, which makes NaNs.
Tensor fenced_bytes(int64_t count) {
  const int64_t page = getpagesize(), open = round_up(count, page) + page;
  auto* start = static_cast<uint8_t*>(
      mmap(nullptr, open + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(start + open, page, PROT_NONE);
  std::memset(start, 0xff, open);
  return torch::from_blob(start, {open}, [=](void*) { munmap(start, open + page); }, torch::kByte);
}

Tensor last(const Tensor& bytes, int64_t count) { return bytes.slice(0, bytes.numel() - count); }

int64_t extent_in_bytes(const Tensor& tensor) {
  int64_t extent = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d) extent += (tensor.size(d) - 1) * tensor.stride(d);
  return extent * tensor.element_size();
}

Tensor placed_like(const Tensor& tensor, const Tensor& bytes) {
  return torch::from_blob(last(bytes, extent_in_bytes(tensor)).data_ptr(), tensor.sizes(), tensor.strides(),
                          tensor.options());
}

/// Returns the memory of each operand. A repeat has other scratch, and looks ahead into the inaccessible
/// page.
std::vector<Tensor> run_once(const Kernel& kernel, const std::vector<Operand>& operands,
                             const std::vector<int64_t>& slices, bool is_repeat) {
  const int64_t scratch_bytes = round_up<int64_t>(kernel.scratch_bytes(), 64);
  const Tensor room = fenced_bytes(scratch_bytes);
  auto* scratch =
      static_cast<std::byte*>(last(room, scratch_bytes).fill_(is_repeat ? 0x42 : 0xff).data_ptr());
  std::vector<Tensor> memory;
  std::vector<std::byte*> sliced, whole;
  for (const auto& [tensor, axis, written] : operands) {
    memory.push_back(fenced_bytes(extent_in_bytes(tensor)));
    sliced.push_back(static_cast<std::byte*>(placed_like(tensor, memory.back()).data_ptr()));
    whole.push_back(axis ? nullptr : sliced.back());
    if (!written) std::memcpy(sliced.back(), tensor.data_ptr(), extent_in_bytes(tensor));
  }
  kernel.prepare(whole, scratch);
  int64_t first = 0;
  Lookahead lookahead(is_repeat ? 1 << 10 : 1, 1);
  for (const int64_t count : slices) {
    lookahead.start_slice();
    lookahead.add(scratch, 1 << 20);
    kernel.run(sliced, scratch, first, count);
    first += count;
    for (size_t i = 0; const auto& [tensor, axis, written] : operands)
      sliced[i++] += axis ? count * tensor.stride(*axis) * tensor.element_size() : 0;
  }
  kernel.finish(whole, scratch);
  EXPECT_EQ(room.slice(0, 0, room.numel() - scratch_bytes).min().item<int>(), 0xff) << "before the scratch";
  return memory;
}

}  // namespace

void for_random_cases(int cases, const std::function<void()>& test) {
  int seed = 0;
  const auto run_cases = [&] {
    for (int i = 0; i < cases && !testing::Test::HasFailure(); ++i) {
      SCOPED_TRACE("seed " + std::to_string(++seed));
      generator.seed(seed);
      torch::manual_seed(seed);
      test();
    }
  };
  torch::set_num_threads(1);
  on_each_instruction_set(run_cases, HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_EMU128);
}

int64_t between(int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(generator); }

torch::Dtype torch_type(kernels::DType dtype) {
  return dtype == kernels::DType::BFloat16 ? torch::kBFloat16 : torch::kFloat;
}

void poison(const Tensor& tensor) {
  Tensor element = tensor;
  while (element.dim() > 0) element = element[between(0, element.size(0) - 1)];
  element.fill_(one_in(2) ? NAN : one_in(2) ? INFINITY : -INFINITY);
}

void run_in_slices(const Kernel& kernel, const std::vector<Operand>& operands, int64_t units) {
  EXPECT_THAT(kernel.grain(), testing::AllOf(testing::Ge(1), testing::Le(units)));
  std::vector<int64_t> slices;
  for (int64_t left = units; left > 0; left -= slices.back())
    slices.push_back(one_in(2) ? left : between(1, left));
  const std::vector<Tensor> memory = run_once(kernel, operands, slices, false);
  const std::vector<Tensor> again = run_once(kernel, operands, slices, true);
  for (size_t i = 0; i < operands.size(); ++i) {
    const Tensor& tensor = operands[i].tensor;
    EXPECT_TRUE(memory[i].equal(again[i])) << "operand " << i << " differs between runs";
    const Tensor expected = fenced_bytes(extent_in_bytes(tensor));
    if (operands[i].written) {
      tensor.copy_(placed_like(tensor, memory[i]));
      placed_like(tensor, expected).copy_(tensor);
    } else {
      std::memcpy(placed_like(tensor, expected).data_ptr(), tensor.data_ptr(), extent_in_bytes(tensor));
    }
    EXPECT_TRUE(memory[i].equal(expected)) << "a stray write in or near operand " << i;
  }
}

void expect_close(const Tensor& actual, const Tensor& expected, double tolerance, bool may_spread) {
  const Tensor finite = expected.isfinite(), found = actual.isfinite();
  EXPECT_FALSE((found & ~finite).any().item<bool>()) << "a NaN or an infinity vanished";
  if (!may_spread) {
    EXPECT_FALSE((finite & ~found).any().item<bool>()) << "a NaN or an infinity appeared";
  }
  const double scale = std::max(1.0, expected.where(finite, 0).abs().max().item<double>());
  EXPECT_LE((actual - expected).where(finite & found, 0).abs().max().item<double>(), tolerance * scale);
}

}  // namespace lockstep::compute
