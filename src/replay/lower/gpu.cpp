// On a GPU, convolutions and matrix products stay with cuDNN and cuBLAS.

#include "replay/lower/call.h"

namespace lockstep::replay {
namespace {

// Each gradient becomes a node of its own, so that the weight's can leave the critical path.
bool split_convolution_backward(Lowering& lowering, const Call& call) {
  constexpr size_t kMask = 10;
  const c10::List<bool> wanted = call[kMask].toBoolList();
  if (wanted[2]) {
    std::vector<int> dims = row_major(call.in(0).sizes.size());
    dims.erase(dims.begin() + 1);
    const Value sum = lowering.sum(lowering.read(call.in(0)), dims);
    lowering.write(call.out(2), Value{sum.buffer, sum.offset, {sum.dims[1]}});
  }
  for (const size_t result : {1, 0}) {
    if (!wanted[result]) continue;
    auto part = std::make_shared<Signature>(call.signature);
    part->arguments[kMask] = c10::List<bool>({result == 0, result == 1, false});
    part->outputs = {call.signature.results[result].toTensor()};
    part->results.assign(3, at::Tensor());
    part->results[result] = part->outputs[0];
    part->aliases = {-1};
    leave_to_aten(lowering, call, std::move(part), {call.out(result)});
  }
  return true;
}

}  // namespace

void add_gpu_rules(Rules& rules) {
  rules.add("convolution_backward", split_convolution_backward);
  rules.add("native_dropout_backward", [](Lowering& lowering, const Call& call) {
    return lowering.write(call.out(), lowering.expr(call, 0) * lowering.expr(call, 1) * call.number(2)), true;
  });
}

}  // namespace lockstep::replay
