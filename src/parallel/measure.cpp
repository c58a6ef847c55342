#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/parts.h"
#include "parallel/division.h"
#include "parallel/side_effects.h"

namespace lockstep {
namespace {

// About how many multiply-adds a processor does in the time that a byte takes to reach it.
constexpr double kWorkOfByte = 4;

// The multiply-adds for each element of an operation's result, if it is a product.
int64_t depth_of(std::string_view name, c10::ArrayRef<const c10::IValue> inputs) {
  const auto operand = [&](size_t index) { return inputs[index].toTensor(); };
  if (name == "aten::mm" || name == "aten::bmm") return operand(0).size(-1);
  if (name == "aten::addmm" || name == "aten::baddbmm") return operand(1).size(-1);
  if (name == "aten::convolution") return c10::multiply_integers(operand(1).sizes().slice(1));
  if (name.starts_with("aten::_scaled_dot_product") && !name.ends_with("math"))
    return 2 * operand(1).size(-2);
  return 0;
}

// Sees this thread's operations while it lives.
class Observer {
 public:
  explicit Observer(const std::vector<at::Tensor>& existing)
      : handle_(at::addThreadLocalCallback(
            at::RecordFunctionCallback(&on_start, &on_end).needsInputs(true).needsOutputs(true))) {
    for (const at::Tensor& tensor : existing) is_new(tensor);
    current = this;
  }
  Observer(const Observer&) = delete;
  ~Observer() { at::removeCallback(handle_); }

  PartCost cost() const {
    PartCost cost{.work = multiply_adds_};
    for (const auto& [storage, bytes] : made_) {
      cost.made_bytes += bytes;
      cost.kept_bytes += storage.expired() ? 0 : bytes;
    }
    return cost;
  }

 private:
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  struct Call : at::ObserverContext {
    int64_t depth = 0;
  };

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& operation) {
    auto call = std::make_unique<Call>();
    // A product's own helpers must not count again.
    if (current->products_ == 0) call->depth = depth_of(operation.name(), operation.inputs());
    current->products_ += call->depth > 0;
    return call;
  }

  static void on_end(const at::RecordFunction& operation, at::ObserverContext* context) {
    const int64_t depth = static_cast<Call*>(context)->depth;
    current->products_ -= depth > 0;
    if (current->products_ > 0) return;
    if (depth > 0 && !operation.outputs().empty())
      current->multiply_adds_ += static_cast<double>(depth) * operation.outputs()[0].toTensor().numel();
    for (const c10::IValue& output : operation.outputs()) {
      if (!output.isTensor() || !current->is_new(output.toTensor())) continue;
      const c10::Storage& storage = output.toTensor().storage();
      current->made_.emplace_back(storage.getWeakStorageImpl(), storage.nbytes());
    }
  }

  // The weak pointer keeps a later storage from having the same address.
  bool is_new(const at::Tensor& tensor) {
    if (!tensor.has_storage() || tensor.storage().nbytes() == 0) return false;
    return seen_.emplace(tensor.storage().unsafeGetStorageImpl(), tensor.storage().getWeakStorageImpl())
        .second;
  }

  static inline thread_local Observer* current = nullptr;

  at::CallbackHandle handle_;
  int products_ = 0;
  double multiply_adds_ = 0;
  std::unordered_map<const void*, WeakStorage> seen_;
  std::vector<std::pair<WeakStorage, int64_t>> made_;
};

// Returns the part's outputs. Tensors that are spread run as zeros.
at::Tensor run_observed(const Part& part, const at::Tensor& inputs, PartCost& cost) {
  std::vector<at::Tensor> tensors = part.parameters;
  std::ranges::copy(part.buffers, std::back_inserter(tensors));
  std::vector<std::pair<at::Tensor, at::Tensor>> pieces;
  const auto put_back = c10::make_scope_exit([&] {
    for (const auto& [tensor, piece] : pieces) tensor.set_data(piece);
  });
  int64_t weight_bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (const parallel::Piece whole = parallel::place_of(tensor);
        tensor.sizes() != at::IntArrayRef(whole.sizes)) {
      pieces.emplace_back(tensor, tensor.variable_data());
      tensor.set_data(whole.whole_in(tensor.new_zeros({whole.whole_count()})));
    }
    weight_bytes += tensor.nbytes();
  }
  const parallel::SideEffects before(part.buffers, inputs.device());
  const auto undo = c10::make_scope_exit([&] { before.restore(); });
  tensors.push_back(inputs.clone());
  const Observer observer(tensors);
  const at::Tensor outputs = part.forward(tensors.back());
  cost = observer.cost();
  cost.output_bytes = outputs.nbytes();
  cost.work += kWorkOfByte * (cost.made_bytes + weight_bytes);
  return outputs.detach().set_requires_grad(outputs.requires_grad());
}

}  // namespace

std::vector<PartCost> measure(const Model& model, const at::Tensor& inputs) {
  const at::AutoGradMode with_grad(true);
  std::vector<PartCost> costs;
  at::Tensor activations = inputs;
  for (const Part& part : parallel::parts_of(model))
    activations = run_observed(part, activations, costs.emplace_back());
  return costs;
}

std::vector<int> balance(const std::vector<PartCost>& costs, int stages) {
  const int parts = static_cast<int>(costs.size());
  if (stages < 1 || stages > parts)
    throw InputError(
        fmt::format("stages {} does not fit a model of {} parts: use 1 to {}", stages, parts, parts));
  // For the first `end` parts on so many stages: the least work of the busiest, and the last one's parts.
  std::vector best(stages + 1, std::vector(parts + 1, std::pair<double, int>(INFINITY, 0)));
  best[0][0].first = 0;
  for (int used = 1; used <= stages; ++used) {
    for (int end = used; end <= parts; ++end) {
      double work = 0;
      for (int count = 1; count <= end; ++count) {
        work += costs[end - count].work;
        best[used][end] =
            std::min(best[used][end], {std::max(work, best[used - 1][end - count].first), count});
      }
    }
  }
  std::vector<int> split(stages);
  for (int used = stages, end = parts; used > 0; --used) end -= split[used - 1] = best[used][end].second;
  return split;
}

}  // namespace lockstep
