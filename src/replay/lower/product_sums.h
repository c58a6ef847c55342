#pragma once

#include "replay/lower/call.h"

namespace lockstep::replay {

/// A weight that is used at every step of a sequence gets its gradient as a sum of thin products, each of
/// which would read and write all of it. This stacks their factors, and takes one product.
class ProductSums {
 public:
  explicit ProductSums(Lowering& lowering);

  /// False for a call that is no part of such a sum.
  bool apply(const Call& call);

 private:
  struct Sum {
    /// Products and additions, of which the last gives the result.
    std::vector<const Call*> calls;
    int64_t depth = 0, stacked = 0;
    Value left, right;
  };

  Lowering& lowering_;
  std::map<const Call*, std::shared_ptr<Sum>> sums_;
};

}  // namespace lockstep::replay
