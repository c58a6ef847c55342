#include "lockstep/autograd.h"

#include <torch/csrc/autograd/custom_function.h>

namespace lockstep::autograd {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A linear map across ranks, with its transpose. The gradient of each is the other, to any order.
struct Linear : torch::autograd::Function<Linear> {
  using Map = std::function<Tensor(const Tensor&)>;

  struct Maps : torch::CustomClassHolder {
    Maps(Map map, Map transpose) : map(std::move(map)), transpose(std::move(transpose)) {}
    Map map;
    Map transpose;
  };

  static Tensor forward(AutogradContext* context, const Tensor& input, const Map& map, const Map& transpose) {
    context->saved_data["maps"] = c10::IValue::make_capsule(c10::make_intrusive<Maps>(map, transpose));
    return map(input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto maps = c10::static_intrusive_pointer_cast<Maps>(context->saved_data["maps"].toCapsule());
    return {Linear::apply(gradients[0], maps->transpose, maps->map), Tensor(), Tensor()};
  }
};

}  // namespace

Tensor all_reduce(const Group& group, const Tensor& tensor, ReduceOp op) {
  if (op != ReduceOp::Sum && op != ReduceOp::Avg) {
    throw InputError("a differentiable all_reduce takes the sum or the average");
  }
  const Linear::Map reduce = [group, op](const Tensor& input) {
    Tensor output = input.clone(at::MemoryFormat::Contiguous);
    group.all_reduce(output, op);
    return output;
  };
  return Linear::apply(tensor, reduce, reduce);
}

Tensor all_gather(const Group& group, const Tensor& tensor) {
  const Tensor rows = at::atleast_1d(tensor);
  const Tensor counts = at::empty({group.size()}, at::kLong);
  group.all_gather(counts, at::full({1}, rows.size(0), at::kLong));
  const std::vector<int64_t> lengths(counts.data_ptr<int64_t>(), counts.data_ptr<int64_t>() + group.size());

  const auto with_length = [](const Tensor& like, int64_t length) {
    std::vector<int64_t> sizes = like.sizes().vec();
    sizes[0] = length;
    return like.new_empty(sizes);
  };
  const Linear::Map gather = [=, total = counts.sum().item<int64_t>()](const Tensor& input) {
    Tensor output = with_length(input, total);
    group.all_gather(output.split_with_sizes(lengths), input);
    return output;
  };
  const Linear::Map scatter = [=](const Tensor& input) {
    Tensor output = with_length(input, lengths[group.rank()]);
    group.reduce_scatter(output, input.split_with_sizes(lengths));
    return output;
  };
  return Linear::apply(rows, gather, scatter);
}

}  // namespace lockstep::autograd
