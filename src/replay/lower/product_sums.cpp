#include "replay/lower/product_sums.h"

namespace lockstep::replay {
namespace {

// A deeper product has enough arithmetic to hide its result's traffic.
constexpr int64_t kMostDepth = 128;
constexpr size_t kFewestCalls = 5;

bool is_thin_product(const Call& call) {
  return call.name() == "mm" && call.inputs.size() == 2 && call.out().dtype == DType::Float32 &&
         call.out().count() > 0 && call.in(0).sizes[1] > 0 && call.in(0).sizes[1] <= kMostDepth;
}

}  // namespace

ProductSums::ProductSums(Lowering& lowering) : lowering_(lowering) {
  std::map<int, Sum> by_result;
  for (const Call& call : lowering.calls) {
    if (is_thin_product(call)) by_result[call.out().buffer] = {{&call}, call.in(0).sizes[1]};
    if (call.name() != "add" || call.inputs.size() != 2 || call.number(2) != 1) continue;
    const auto is_term = [&](const Recorded& term) {
      return by_result.contains(term.buffer) && lowering.readers_of(term).size() == 1 &&
             lowering.serves_only(term, "add") && lowering.fills_its_buffer(term) &&
             term.sizes == call.out().sizes && term.strides == call.out().strides;
    };
    if (!std::ranges::all_of(call.inputs, is_term)) continue;
    Sum &first = by_result[call.in(0).buffer], &second = by_result[call.in(1).buffer];
    if (Value::of(0, first.calls[0]->out()) != Value::of(0, second.calls[0]->out())) continue;
    Sum& both = by_result[call.out().buffer] = std::move(first);
    both.calls.insert(both.calls.end(), second.calls.begin(), second.calls.end());
    both.calls.push_back(&call);
    both.depth += second.depth;
    for (const Recorded& term : call.inputs) by_result.erase(term.buffer);
  }
  for (const auto& [buffer, sum] : by_result) {
    if (sum.calls.size() < kFewestCalls) continue;
    const auto shared = std::make_shared<Sum>(sum);
    for (const Call* call : sum.calls) sums_[call] = shared;
  }
}

bool ProductSums::apply(const Call& call) {
  const auto found = sums_.find(&call);
  if (found == sums_.end()) return false;
  Sum& sum = *found->second;
  Recorded result = sum.calls[0]->out();
  if (call.name() == "mm") {
    if (sum.stacked == 0) {
      sum.left = lowering_.allocate({result.sizes[0], sum.depth}, {1, 0}, result.dtype, Builder::Pull::None);
      sum.right = lowering_.allocate({sum.depth, result.sizes[1]}, {0, 1}, result.dtype, Builder::Pull::None);
    }
    const int64_t depth = call.in(0).sizes[1];
    lowering_.assign(sum.left.narrowed(1, sum.stacked, depth), lowering_.read(call.in(0)));
    lowering_.assign(sum.right.narrowed(0, sum.stacked, depth), lowering_.read(call.in(1)));
    sum.stacked += depth;
  } else if (&call == sum.calls.back()) {
    result.buffer = call.out().buffer;
    lowering_.bind(result, multiply(lowering_, sum.left, sum.right).value());
  }
  return true;
}

}  // namespace lockstep::replay
