#include <algorithm>
#include <map>

#include "replay/slices.h"
#include "support/arithmetic.h"

namespace lockstep::replay {
namespace {

// Buffers of equal power-of-two sizes would otherwise fall on the same sets of the cache.
constexpr size_t kLine = 64, kStagger = 5 * kLine;
// cuDNN and cuBLAS choose faster kernels for such addresses.
constexpr size_t kGpuAlignment = 256;

// Hands out offsets. The smallest gap that fits is taken, which is often one that is still in the cache.
class Gaps {
 public:
  size_t take(size_t bytes) {
    auto best = gaps_.end();
    for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
      if (gap->second >= bytes && (best == gaps_.end() || gap->second < best->second)) best = gap;
    }
    if (best == gaps_.end()) {
      const bool ends_free = !gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == end_;
      best = ends_free ? std::prev(gaps_.end()) : gaps_.emplace(end_, 0).first;
      best->second = bytes;
      end_ = best->first + bytes;
    }
    const auto [offset, size] = *best;
    gaps_.erase(best);
    if (size > bytes) gaps_[offset + bytes] = size - bytes;
    return offset;
  }

  void give_back(size_t offset, size_t bytes) {
    if (const auto after = gaps_.find(offset + bytes); after != gaps_.end())
      bytes += gaps_.extract(after).mapped();
    const auto gap = gaps_.emplace(offset, bytes).first;
    if (gap != gaps_.begin() && std::prev(gap)->first + std::prev(gap)->second == offset) {
      std::prev(gap)->second += bytes;
      gaps_.erase(gap);
    }
  }

  size_t end() const { return end_; }

 private:
  std::map<size_t, size_t> gaps_;
  size_t end_ = 0;
};

}  // namespace

Schedule schedule(Graph graph) {
  Schedule result{.stages = graph.on_gpu ? assign_streams(graph) : cut_into_stages(graph)};
  for (const Stage& stage : result.stages) {
    for (size_t i = stage.begin; i < stage.end; ++i) {
      const size_t bytes = graph.nodes[i].kernels ? scratch_for(graph.nodes[i], stage) * stage.threads : 0;
      if (bytes > 0) graph.nodes[i].scratch = graph.add_temporary(DType::UInt8, static_cast<int64_t>(bytes));
    }
  }
  const auto buffers_of = [&](const Stage& stage) {
    std::vector<int> buffers;
    for (size_t i = stage.begin; i < stage.end; ++i) {
      for (const Operand& operand : graph.nodes[i].operands) buffers.push_back(operand.buffer);
      if (graph.nodes[i].scratch >= 0) buffers.push_back(graph.nodes[i].scratch);
    }
    std::erase_if(buffers, [&](int buffer) { return !graph.is_temporary(buffer); });
    std::ranges::sort(buffers);
    buffers.erase(std::unique(buffers.begin(), buffers.end()), buffers.end());
    return buffers;
  };
  std::vector<int> stages_left(graph.buffers.size());
  for (const Stage& stage : result.stages) {
    for (const int buffer : buffers_of(stage)) ++stages_left[buffer];
  }

  const auto room_for = [&](int buffer) {
    return round_up(graph.buffers[buffer].bytes() + kStagger, graph.on_gpu ? kGpuAlignment : kLine);
  };
  Gaps gaps;
  std::vector<bool> placed(graph.buffers.size());
  result.offsets.resize(graph.buffers.size());
  for (Stage& stage : result.stages) {
    const std::vector<int> buffers = buffers_of(stage);
    for (const int buffer : buffers) {
      if (!graph.buffers[buffer].adopted && !placed[buffer])
        result.offsets[buffer] = gaps.take(room_for(buffer));
      placed[buffer] = true;
    }
    // What the second stream uses is in use until the first has waited for it.
    std::vector<int> done = stage.is_aside ? std::vector<int>() : buffers;
    for (const size_t other : stage.joined)
      std::ranges::copy(buffers_of(result.stages[other]), std::back_inserter(done));
    for (const int buffer : done) {
      if (--stages_left[buffer] > 0) continue;
      if (graph.buffers[buffer].adopted) {
        stage.released.push_back(buffer);
      } else {
        gaps.give_back(result.offsets[buffer], room_for(buffer));
      }
    }
  }
  result.arena_bytes = gaps.end();
  for (int i = 0; i < std::ssize(graph.buffers); ++i) {
    if (graph.buffers[i].role == Buffer::Role::Output) result.outputs.push_back(i);
  }
  result.graph = std::move(graph);
  return result;
}

}  // namespace lockstep::replay
