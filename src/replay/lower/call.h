#pragma once

#include <functional>
#include <map>

#include "replay/lower/bindings.h"
#include "replay/signature.h"

namespace lockstep::replay {

/// One operation of a tape, as a rule sees it. Arguments and results are numbered as in its schema.
class Call {
 public:
  Call(const Signature& signature, const Place* places);

  /// Such as "add_".
  std::string_view name() const {
    return std::string_view(signature.op.schema().name()).substr(std::size("aten::") - 1);
  }
  const c10::IValue& operator[](size_t argument) const { return signature.arguments[argument]; }
  /// False for None and for an undefined tensor.
  bool has(size_t argument) const;
  double number(size_t argument) const;
  Recorded in(size_t argument) const { return find((*this)[argument].toTensor()); }
  std::vector<Recorded> list(size_t argument) const;
  /// A dimension of argument 0 or of result 0, which may count from the end.
  int dim(size_t argument, size_t rank) const { return c10::maybe_wrap_dim((*this)[argument].toInt(), rank); }

  /// False also for a result with no elements.
  bool gives(size_t result) const;
  Recorded out(size_t result = 0) const { return find(signature.results[result].toTensor()); }

  const Signature& signature;
  std::vector<Recorded> inputs, outputs;

 private:
  Recorded find(const at::Tensor& form) const;
};

/// What the rules share while they go through a tape.
class Lowering : public Bindings {
 public:
  Lowering(const Tape& tape, const std::vector<Call>& calls) : Bindings(tape), tape(tape), calls(calls) {}

  /// An argument that is a tensor or a number, or `absent`.
  Expr expr(const Call& call, size_t argument, double absent = 0);
  const std::vector<const Call*>& readers_of(const Recorded& result);
  /// Whether only operations called `name` read a result, and it is not needed after the tape.
  bool serves_only(const Recorded& result, std::string_view name);

  const Tape& tape;
  const std::vector<Call>& calls;
  /// The tape's buffers that hold what only one of our kernels can read.
  std::map<int, std::vector<Value>> private_results;
  /// For a buffer and an axis of it, the order in which products have taken that axis.
  std::map<std::tuple<int, int64_t, int64_t>, Axes> shuffles;

  /// How many products have had each buffer as their second factor.
  std::map<int, int> products_of;
  /// A call whose work the rule of the one before it has done.
  const Call* done_early = nullptr;

 private:
  std::vector<std::vector<const Call*>> readers_;
};

/// Returns false to leave the operation to ATen, and has then written none of its results.
using Rule = std::function<bool(Lowering&, const Call&)>;

/// Rules by the names of overloads, such as "add.Tensor", which serve "add_.Tensor" too. A rule is tried only
/// if no input is empty, and if loops can take every dtype, but for the indices of those that say so.
class Rules {
 public:
  enum class Indices { No, Yes };

  /// `names` are separated by spaces.
  void add(std::string_view names, const Rule& rule, Indices indices = Indices::No);
  bool apply(Lowering& lowering, const Call& call) const;

 private:
  std::map<std::string, std::pair<Rule, Indices>, std::less<>> rules_;
};

void add_elementwise_rules(Rules& rules);
void add_arranging_rules(Rules& rules);
void add_sparse_gradient_rules(Rules& rules);
void add_reduction_rules(Rules& rules);
void add_normalization_rules(Rules& rules);
void add_matrix_rules(Rules& rules);
void add_image_rules(Rules& rules);
void add_recurrent_rules(Rules& rules);
void add_gpu_rules(Rules& rules);

/// Has ATen run `signature` on a call's inputs, for these of its outputs.
void leave_to_aten(Lowering& lowering, const Call& call, std::shared_ptr<const Signature> signature,
                   const std::vector<Recorded>& outputs);

/// Writes `part` where `place` is, and `value` in the rest of `whole`.
void surround(Lowering& lowering, const Recorded& whole, const Recorded& place, const Recorded& part,
              double value);

/// The product of two matrices, plus a bias for each column. Nothing where ATen's kernel is as fast.
std::optional<Value> multiply(Lowering& lowering, const Value& a, const Value& b,
                              const std::optional<Value>& bias = {});

}  // namespace lockstep::replay
