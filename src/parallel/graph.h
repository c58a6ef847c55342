#pragma once

#include <torch/csrc/autograd/function.h>

#include <unordered_set>
#include <vector>

namespace lockstep::parallel {

/// Every node that a backward pass from `root` would reach.
inline std::vector<torch::autograd::Node*> nodes_below(const at::Tensor& root) {
  std::vector<torch::autograd::Node*> nodes;
  std::unordered_set<const void*> seen;
  if (root.grad_fn()) nodes.push_back(root.grad_fn().get());
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const torch::autograd::Edge& edge : nodes[i]->next_edges()) {
      if (edge.function && seen.insert(edge.function.get()).second) nodes.push_back(edge.function.get());
    }
  }
  return nodes;
}

}  // namespace lockstep::parallel
