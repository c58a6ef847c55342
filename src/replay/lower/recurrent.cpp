// One direction of one LSTM layer, which LibTorch hands to oneDNN whole. Only the product with the hidden
// state is done a step at a time. Gates come in the order input, forget, candidate, output.

#include "replay/lower/call.h"

namespace lockstep::replay {
namespace {

using Pull = Builder::Pull;

constexpr int64_t kLstmMode = 2, kGates = 4;

Value transposed(Value matrix) {
  std::swap(matrix.dims[0], matrix.dims[1]);
  return matrix;
}

// Sequences are [steps x batch, features].
class Lstm {
 public:
  Lstm(Lowering& lowering, const Call& call, bool reverse)
      : steps(call.in(0).sizes[0]),
        batch(call.in(0).sizes[1]),
        width(call.in(2).sizes[1]),
        input(sequence(lowering, call.in(0))),
        input_weight(lowering.read(call.in(1))),
        hidden_weight(lowering.read(call.in(2))),
        lowering_(lowering),
        reverse_(reverse) {}

  static Value sequence(Lowering& lowering, const Recorded& tensor) {
    const Value value = lowering.in_order(lowering.read(tensor), row_major(3));
    return Value::of(
        value.buffer,
        {{tensor.sizes[0] * tensor.sizes[1], tensor.sizes[2]}, {tensor.sizes[2], 1}, value.offset});
  }
  Value new_sequence(int64_t features) const {
    return lowering_.allocate({steps * batch, features}, row_major(2), DType::Float32, Pull::Matrix);
  }
  void bind(const Recorded& tensor, const Value& sequence) const {
    lowering_.bind(tensor,
                   Value::of(sequence.buffer, {tensor.sizes, dense_strides(tensor.sizes, row_major(3))}));
  }

  // The rows of the step that comes `index`-th.
  Value at(const Value& sequence, int64_t index) const {
    return sequence.narrowed(0, (reverse_ ? steps - 1 - index : index) * batch, batch);
  }
  Value gate(const Value& gates, int index) const { return gates.narrowed(1, index * width, width); }
  Value product(const Value& a, const Value& b, const std::optional<Value>& bias = {}) const {
    return multiply(lowering_, a, b, bias).value();
  }

  const int64_t steps, batch, width;
  const Value input, input_weight, hidden_weight;

 private:
  Lowering& lowering_;
  bool reverse_;
};

// What each step keeps for backward.
enum Saved { kInput, kForget, kCandidate, kOutput, kCell, kSavedPerStep };

bool forward(Lowering& lowering, const Call& call) {
  const auto is_float32 = [](const Recorded& tensor) { return tensor.dtype == DType::Float32; };
  if (!std::ranges::all_of(call.inputs, is_float32) || call[9].toInt() != kLstmMode ||
      !call[8].toIntVector().empty() ||
      call.in(0).sizes != Dims{call.out().sizes[0], call.in(5).sizes[0], call.in(1).sizes[1]} ||
      (call.gives(3) && !lowering.serves_only(call.out(3), "mkldnn_rnn_layer_backward"))) {
    return false;
  }
  const Lstm lstm(lowering, call, call[7].toBool());
  std::optional<Value> bias;
  if (call[12].toBool()) bias = lowering.keep(lowering.expr(call, 3) + lowering.expr(call, 4));
  const Value from_inputs = lstm.product(lstm.input, transposed(lstm.input_weight), bias);
  const Value weight = lowering.in_order(transposed(lstm.hidden_weight), row_major(2));
  const Value outputs = lstm.new_sequence(lstm.width);
  Value hidden = lowering.read(call.in(5)), cell = lowering.read(call.in(6));
  std::vector<Value> saved;
  for (int64_t step = 0; step < lstm.steps; ++step) {
    const Value from_hidden = lstm.product(hidden, weight);
    const size_t first = saved.size();
    for (int gate = 0; gate < kGates; ++gate) {
      const Expr sum = lstm.gate(lstm.at(from_inputs, step), gate) + lstm.gate(from_hidden, gate);
      saved.push_back(lowering.keep(gate == kCandidate ? tanh(sum) : sigmoid(sum)));
    }
    cell = lowering.keep(
        multiply_add(saved[first + kForget], cell, saved[first + kInput] * saved[first + kCandidate]));
    saved.push_back(cell);
    hidden = lstm.at(outputs, step);
    lowering.assign(hidden, saved[first + kOutput] * tanh(cell));
  }
  lstm.bind(call.out(0), outputs);
  lowering.write(call.out(1), hidden);
  lowering.write(call.out(2), cell);
  if (call.gives(3)) lowering.private_results[call.out(3).buffer] = std::move(saved);
  return true;
}

bool backward(Lowering& lowering, const Call& call) {
  const auto found = lowering.private_results.find(call.in(22).buffer);
  if (found == lowering.private_results.end()) return false;
  const Lstm lstm(lowering, call, call[13].toBool());
  const Value outputs = Lstm::sequence(lowering, call.in(7));
  const std::optional<Value> of_outputs =
      call.has(10) ? std::optional(Lstm::sequence(lowering, call.in(10))) : std::nullopt;
  const Value of_gates = lstm.new_sequence(kGates * lstm.width),
              earlier_hidden = lstm.new_sequence(lstm.width);
  Expr of_hidden = lowering.expr(call, 11), of_cell = lowering.expr(call, 12);
  for (int64_t step = lstm.steps - 1; step >= 0; --step) {
    const Value* saved = &found->second[step * kSavedPerStep];
    const Expr in = saved[kInput], forget = saved[kForget], candidate = saved[kCandidate],
               out = saved[kOutput];
    const Value squashed = lowering.keep(tanh(saved[kCell]));
    const View state{squashed.sizes()};
    const Value total =
        lowering.keep(of_outputs ? of_hidden + lstm.at(*of_outputs, step) : of_hidden, state, DType::Float32);
    const Value change = lowering.keep(multiply_add(total * out, 1 - squashed * squashed, of_cell));
    const Expr earlier_cell = step > 0 ? saved[kCell - kSavedPerStep] : lowering.expr(call, 6);
    const Value gates = lstm.at(of_gates, step);
    lowering.assign(lstm.gate(gates, kInput), change * candidate * in * (1 - in));
    lowering.assign(lstm.gate(gates, kForget), change * earlier_cell * forget * (1 - forget));
    lowering.assign(lstm.gate(gates, kCandidate), change * in * (1 - candidate * candidate));
    lowering.assign(lstm.gate(gates, kOutput), total * squashed * out * (1 - out));
    of_cell = lowering.keep(change * forget);
    of_hidden = lstm.product(gates, lstm.hidden_weight);
    lowering.assign(lstm.at(earlier_hidden, step),
                    step > 0 ? lstm.at(outputs, step - 1) : lowering.expr(call, 5));
  }
  lstm.bind(call.out(0), lstm.product(of_gates, lstm.input_weight));
  lowering.bind(call.out(1), lstm.product(transposed(of_gates), lstm.input));
  lowering.bind(call.out(2), lstm.product(transposed(of_gates), earlier_hidden));
  const Value of_bias = lowering.sum(of_gates, {0});
  for (const size_t result : {3, 4}) lowering.write(call.out(result).unsqueezed(0), of_bias);
  lowering.write(call.out(5), of_hidden);
  lowering.write(call.out(6), of_cell);
  return true;
}

}  // namespace

void add_recurrent_rules(Rules& rules) {
  rules.add("mkldnn_rnn_layer", forward, Rules::Indices::Yes);
  rules.add("mkldnn_rnn_layer_backward", backward, Rules::Indices::Yes);
}

}  // namespace lockstep::replay
