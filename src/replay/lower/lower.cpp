#include "replay/lower/lower.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "kernels/torch_dtype.h"
#include "replay/lower/product_sums.h"

namespace lockstep::replay {

Call::Call(const Signature& signature, const Place* places) : signature(signature) {
  const auto next = [&](const at::Tensor& form) {
    const Place& place = *places++;
    return Recorded{{form.sizes().vec(), form.strides().vec(), place.offset},
                    place.buffer,
                    *kernels::dtype_of(form.scalar_type())};
  };
  std::ranges::transform(signature.inputs, std::back_inserter(inputs), next);
  std::ranges::transform(signature.outputs, std::back_inserter(outputs), next);
}

bool Call::has(size_t argument) const {
  const c10::IValue& value = (*this)[argument];
  return !value.isNone() && (!value.isTensor() || value.toTensor().defined());
}

double Call::number(size_t argument) const {
  const c10::IValue& value = (*this)[argument];
  return (value.isTensor() ? value.toTensor().item() : value.toScalar()).toDouble();
}

std::vector<Recorded> Call::list(size_t argument) const {
  std::vector<Recorded> tensors;
  for_each_operand((*this)[argument], [&](const at::Tensor& form) { tensors.push_back(find(form)); });
  return tensors;
}

bool Call::gives(size_t result) const {
  const c10::IValue& value = signature.results[result];
  return value.isTensor() && value.toTensor().defined() && value.toTensor().numel() > 0;
}

Recorded Call::find(const at::Tensor& form) const {
  const auto index_in = [&](const std::vector<at::Tensor>& forms) {
    return std::ranges::find_if(forms, [&](const at::Tensor& other) { return other.is_same(form); }) -
           forms.begin();
  };
  const size_t input = index_in(signature.inputs);
  return input < inputs.size() ? inputs[input] : outputs.at(index_in(signature.outputs));
}

Expr Lowering::expr(const Call& call, size_t argument, double absent) {
  if (!call.has(argument)) return absent;
  if (call[argument].isTensor() && is_operand(call[argument].toTensor())) return read(call.in(argument));
  return call.number(argument);
}

const std::vector<const Call*>& Lowering::readers_of(const Recorded& result) {
  if (readers_.empty()) {
    readers_.resize(tape.buffers.size());
    for (const Call& call : calls) {
      for (const Recorded& input : call.inputs) readers_[input.buffer].push_back(&call);
    }
  }
  return readers_[result.buffer];
}

bool Lowering::serves_only(const Recorded& result, std::string_view name) {
  return tape.buffers[result.buffer].role == Buffer::Role::Temporary &&
         std::ranges::all_of(readers_of(result), [&](const Call* call) { return call->name() == name; });
}

void Rules::add(std::string_view names, const Rule& rule, Indices indices) {
  for (size_t start = 0, end = 0; start < names.size(); start = end + 1) {
    end = std::min(names.find(' ', start), names.size());
    rules_.emplace(names.substr(start, end - start), std::pair(rule, indices));
  }
}

bool Rules::apply(Lowering& lowering, const Call& call) const {
  std::string name(call.name());
  if (name.ends_with('_')) name.pop_back();
  if (const std::string& overload = call.signature.op.schema().overload_name(); !overload.empty())
    name += '.' + overload;
  const auto found = rules_.find(name);
  if (found == rules_.end() || call.outputs.empty()) return false;
  const auto& [rule, indices] = found->second;
  const auto fits = [&](const Recorded& tensor) {
    return indices == Indices::Yes || compute::is_loop_dtype(tensor.dtype);
  };
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const Recorded& output = call.outputs[i];
    const bool is_new = call.signature.aliases[i] < 0;
    if (!fits(output) || !(is_new ? output.count() == 0 || lowering.fills_its_buffer(output)
                                  : lowering.can_write(output, call.inputs)))
      return false;
  }
  // Outside training, batch norm saves empty statistics, which its backward pass does not read.
  const bool takes_empty = name.ends_with("_batch_norm_backward") && call.in(0).count() > 0;
  const auto is_usable = [&](const Recorded& input) {
    return fits(input) && (input.count() > 0 || takes_empty);
  };
  return call.outputs[0].count() > 0 && std::ranges::all_of(call.inputs, is_usable) && rule(lowering, call);
}

void leave_to_aten(Lowering& lowering, const Call& call, std::shared_ptr<const Signature> signature,
                   const std::vector<Recorded>& outputs) {
  Node node{.label = fmt::format("aten::{}", call.name()), .foreign = std::move(signature)};
  // Restoring a layout for a write replaces the buffer, so that comes before any input is looked up.
  for (size_t i = 0; i < call.inputs.size(); ++i)
    lowering.as_recorded(call.inputs[i].buffer, call.signature.written[i]);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Recorded& input = call.inputs[i];
    node.operands.push_back(
        {lowering.as_recorded(input.buffer, false), input.offset, call.signature.written[i]});
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (node.foreign->aliases[i] < 0) node.operands.push_back({lowering.adopt(outputs[i].buffer), 0, true});
  }
  lowering.graph.nodes.push_back(std::move(node));
}

Graph lower(const Tape& tape) {
  const auto with = [](std::initializer_list<void (*)(Rules&)> own) {
    Rules rules;
    for (const auto add : {add_elementwise_rules, add_arranging_rules, add_sparse_gradient_rules,
                           add_reduction_rules, add_normalization_rules})
      add(rules);
    for (const auto add : own) add(rules);
    return rules;
  };
  static const Rules cpu_rules = with({add_matrix_rules, add_image_rules, add_recurrent_rules}),
                     gpu_rules = with({add_gpu_rules});
  const Directly directly;
  std::vector<Call> calls;
  calls.reserve(tape.calls.size());
  const Place* places = tape.places.data();
  for (const auto& signature : tape.calls) {
    calls.emplace_back(*signature, places);
    places += signature->inputs.size() + signature->outputs.size();
  }
  Lowering lowering(tape, calls);
  ProductSums sums(lowering);
  for (size_t i = 0; i < calls.size(); ++i) {
    lowering.label = calls[i].name();
    if (&calls[i] == lowering.done_early || (tape.device.is_cpu() && sums.apply(calls[i]))) continue;
    if (!(tape.device.is_cpu() ? cpu_rules : gpu_rules).apply(lowering, calls[i]))
      leave_to_aten(lowering, calls[i], tape.calls[i], calls[i].outputs);
  }
  return lowering.finish();
}

}  // namespace lockstep::replay
