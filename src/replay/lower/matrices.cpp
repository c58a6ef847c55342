// Matrix products and attention.

#include "compute/attention.h"
#include "compute/matmul.h"
#include "replay/lower/call.h"

namespace lockstep::replay {
namespace {

using Pull = Builder::Pull;

// A product may take an index in any order that its operands agree on. An order is written as the axes of a
// dimension that is dense in it, such as that of a flattened channels-last image.
bool is_shuffle(const Axes& axes) {
  Axes sorted = axes;
  std::ranges::sort(sorted, std::greater(), &Axis::stride);
  return axes.size() > 1 && coalesced(sorted).size() == 1 && sorted.back().stride > 0;
}

std::vector<int> order_of(const Axes& shuffle) {
  return outermost_first(strides_of(shuffle, factors_of(shuffle)));
}

bool can_shuffle(const Axes& axes, const Axes& shuffle) {
  return common_factors(factors_of(axes), factors_of(shuffle)) == factors_of(shuffle);
}

Axes shuffled(const Axes& axes, const Axes& shuffle) {
  const Dims factors = factors_of(shuffle), strides = strides_of(axes, factors);
  Axes result;
  for (const int index : order_of(shuffle)) result.push_back({factors[index], strides[index]});
  return coalesced(result);
}

// The dimension whose shuffled form is the one axis of `axes`.
Axes unshuffled(const Axes& axes, const Axes& shuffle) {
  const Dims factors = factors_of(shuffle), strides = dense_strides(factors, order_of(shuffle));
  Axes result;
  for (size_t i = 0; i < factors.size(); ++i) result.push_back({factors[i], strides[i] * axes[0].stride});
  return result;
}

class MatrixProduct {
 public:
  // Matrices are [batch, rows, columns].
  MatrixProduct(Lowering& lowering, Value a, Value b)
      : lowering_(lowering), a_(std::move(a)), b_(std::move(b)) {}

  // Rather than copy a large activation into the order of a weight, this copies the weight, and so do the
  // products of the backward pass, whose results then come in the activation's order.
  std::optional<Value> emit(const std::optional<Value>& bias) {
    const Axes inner = (a_.count() >= b_.count() ? a_.dims[2] : b_.dims[1]);
    if (is_shuffle(inner) && can_shuffle(a_.dims[2], inner) && can_shuffle(b_.dims[1], inner)) {
      if (b_.dims[1].size() == 1) lowering_.shuffles[key_of(b_, 1)] = inner;
      a_.dims[2] = shuffled(a_.dims[2], inner);
      b_.dims[1] = shuffled(b_.dims[1], inner);
    }
    // A result in another order may have to be copied back, which must not be the larger copy.
    const Dims sizes = {size_of(a_.dims[0]), size_of(a_.dims[1]), size_of(b_.dims[2])};
    const int64_t depth = size_of(a_.dims[2]);
    const Axes rows = shuffle_free_dim(a_, 1, depth >= sizes[2] || sizes[1] >= sizes[2]);
    const Axes columns = bias ? Axes() : shuffle_free_dim(b_, 2, depth >= sizes[1]);
    a_ = lowering_.strided(a_), b_ = lowering_.strided(b_);

    Value c = lowering_.allocate(sizes, row_major(3), lowering_.dtype_of(a_), Pull::Matrix);
    using enum compute::Matmul::Axis;
    compute::Matmul matmul{lowering_.dtype_of(a_), sizes[0],       sizes[1],      sizes[2],        depth,
                           strides_of(a_),         strides_of(b_), strides_of(c), bias.has_value()};
    const bool is_over_samples = matmul.a.column > matmul.a.row && matmul.b.row > matmul.b.column && !bias;
    matmul.axis = matmul.batch > 1 ? Batch : is_over_samples ? K : M;
    // Forward and backward make two. More are the steps of a recurrent layer.
    matmul.is_cached = ++lowering_.products_of[b_.buffer] > 2 && matmul.axis == M;
    Kernels kernel = lowering_.graph.kernels_for(matmul);
    if (!kernel) return std::nullopt;

    std::vector<Builder::Use> uses = {{a_, 1}, {b_}, {c, 1, true}};
    if (matmul.axis == Batch) uses = {{a_, 0}, {b_, 0}, {c, 0, true}};
    if (matmul.axis == K) uses = {{a_, 2}, {b_, 1}, {c, -1, true}};
    if (bias) uses.push_back({lowering_.in_order(*bias, {0})});
    lowering_.add(std::move(kernel), size_of(a_.dims[uses[0].axis]), uses,
                  c10::str(at::IntArrayRef({matmul.batch, matmul.m, matmul.n, matmul.k})));
    if (!rows.empty()) c.dims[1] = unshuffled(c.dims[1], rows);
    if (!columns.empty()) c.dims[2] = unshuffled(c.dims[2], columns);
    return c;
  }

 private:
  static std::tuple<int, int64_t, int64_t> key_of(const Value& value, int dim) {
    return {value.buffer, value.dims[dim][0].size, value.dims[dim][0].stride};
  }

  static compute::MatrixStrides strides_of(const Value& value) {
    const Dims sizes = value.sizes(), strides = value.strides();
    // A dimension of size 1 gets the stride that it would have in a row-major matrix.
    const int64_t column = sizes[2] == 1 ? 1 : strides[2];
    return {strides[0], sizes[1] == 1 ? column * sizes[2] : strides[1], column};
  }

  Axes shuffle_free_dim(Value& value, int dim, bool may_lead) const {
    Axes shuffle = value.dims[dim];
    if (shuffle.size() > 1 && !may_lead) return {};
    if (shuffle.size() == 1 && lowering_.shuffles.contains(key_of(value, dim)))
      shuffle = lowering_.shuffles[key_of(value, dim)];
    if (!is_shuffle(shuffle)) return {};
    value.dims[dim] = shuffled(value.dims[dim], shuffle);
    return shuffle;
  }

  Lowering& lowering_;
  Value a_, b_;
};

// With `addend`, the first argument is added to the product of the next two.
Rule product_rule(bool addend) {
  return [=](Lowering& lowering, const Call& call) {
    if (call.signature.aliases[0] >= 0 || call.out().dtype == DType::Bool) return false;
    const auto batched = [](const Recorded& tensor) {
      return tensor.sizes.size() == 2 ? tensor.unsqueezed(0) : tensor;
    };
    const Recorded result = batched(call.out());
    const double beta = addend ? call.number(3) : 0, alpha = addend ? call.number(4) : 1;
    std::optional<Value> bias;
    if (beta == 1 && alpha == 1 && call.in(0).sizes == Dims{result.sizes[2]})
      bias = lowering.read(call.in(0));
    MatrixProduct product(lowering, lowering.read(batched(call.in(addend))),
                          lowering.read(batched(call.in(addend + 1))));
    const std::optional<Value> c = product.emit(bias);
    if (!c) return false;
    if (bias || (beta == 0 && alpha == 1)) return lowering.bind(result, *c), true;
    lowering.write(result, beta == 0 ? *c * alpha : *c * alpha + lowering.expr(call, 0) * beta);
    return true;
  };
}

// The arguments of backward are those of forward, with the gradient before and two results in the middle.
Rule attention_rule(bool backward) {
  return [=](Lowering& lowering, const Call& call) {
    const size_t query = backward ? 1 : 0, dropout = backward ? 6 : 3, mask = dropout + 2,
                 scale = dropout + 3;
    const Recorded q = call.in(query), k = call.in(query + 1);
    if (call.number(dropout) != 0 || q.sizes[0] != k.sizes[0] || q.sizes[1] % k.sizes[1] != 0 ||
        k.sizes != call.in(query + 2).sizes || (call.has(mask) && call.in(mask).dtype != q.dtype)) {
      return false;
    }
    compute::Attention attention{
        backward,
        q.dtype,
        q.sizes[0],
        q.sizes[1],
        q.sizes[2],
        k.sizes[2],
        q.sizes[3],
        static_cast<float>(call.has(scale) ? call.number(scale) : 1 / std::sqrt(q.sizes[3])),
        call[dropout + 1].toBool(),
        call.has(mask)};
    attention.sharing = q.sizes[1] / k.sizes[1];
    std::vector<Builder::Use> uses;
    const auto use = [&](compute::HeadStrides& strides, const Value& value, bool written) {
      strides = {value.strides()[0], value.strides()[1], value.strides()[2]};
      uses.push_back({value, 0, written});
    };
    const auto input = [&](compute::HeadStrides& strides, const Recorded& tensor,
                           bool may_broadcast = false) {
      const Value value = lowering.read(tensor);
      const bool fits = value.is_strided() && (may_broadcast || value.count() == tensor.count()) &&
                        (value.dims.size() == 3 || value.dims[3].empty() || value.strides()[3] == 1);
      use(strides, fits ? value : lowering.in_order(value, row_major(value.dims.size())), false);
    };
    std::vector<Value> results;
    const auto output = [&](compute::HeadStrides& strides) {
      const Recorded tensor = call.out(results.size());
      const auto order = tensor.sizes.size() == 3 ? row_major(3) : std::vector{0, 2, 1, 3};
      use(strides, results.emplace_back(lowering.allocate(tensor.sizes, order, tensor.dtype, Pull::Matrix)),
          true);
    };
    input(attention.query, q);
    input(attention.key, k);
    input(attention.value, call.in(query + 2));
    if (backward) {
      input(attention.output, call.in(4));
      input(attention.logsumexp, call.in(5));
      input(attention.output_gradient, call.in(0));
      for (auto* strides : {&attention.query_gradient, &attention.key_gradient, &attention.value_gradient})
        output(*strides);
    } else {
      output(attention.output);
      output(attention.logsumexp);
    }
    if (attention.has_mask) {
      Recorded wide = call.in(mask);
      while (wide.sizes.size() < 4) wide = wide.unsqueezed(0);
      if (wide.sizes[3] == 1) wide.sizes[3] = k.sizes[2], wide.strides[3] = 0;
      input(attention.mask, wide, /*may_broadcast=*/true);
    }
    Kernels kernel = lowering.graph.kernels_for(attention);
    if (!kernel) return false;
    lowering.add(std::move(kernel), attention.batch, uses);
    for (size_t i = 0; i < results.size(); ++i) lowering.bind(call.out(i), results[i]);
    return true;
  };
}

}  // namespace

std::optional<Value> multiply(Lowering& lowering, const Value& a, const Value& b,
                              const std::optional<Value>& bias) {
  const auto batched = [](const Value& matrix) {
    return Value{matrix.buffer, matrix.offset, {{}, matrix.dims[0], matrix.dims[1]}};
  };
  std::optional<Value> c = MatrixProduct(lowering, batched(a), batched(b)).emit(bias);
  if (c) c->dims.erase(c->dims.begin());
  return c;
}

void add_matrix_rules(Rules& rules) {
  rules.add("mm bmm", product_rule(/*addend=*/false));
  rules.add("addmm baddbmm", product_rule(/*addend=*/true));
  rules.add("_scaled_dot_product_flash_attention_for_cpu", attention_rule(/*backward=*/false));
  rules.add("_scaled_dot_product_flash_attention_for_cpu_backward", attention_rule(/*backward=*/true));
}

}  // namespace lockstep::replay
