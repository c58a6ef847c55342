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

size_t room_for(const Graph& graph, int buffer) {
  return round_up(graph.buffers[buffer].bytes() + kStagger, graph.on_gpu ? kGpuAlignment : kLine);
}

// Gives a stage the room in which each of its threads has the nodes' scratch and the temporaries of one
// slice. Those take turns in it, so that a long chain needs no more of the cache than a short one. Gives
// their offsets.
std::map<int, size_t> furnish(Graph& graph, Stage& stage) {
  Gaps gaps;
  std::map<int, size_t> offsets, last_use;
  for (size_t i = stage.begin; i < stage.end; ++i) {
    Node& node = graph.nodes[i];
    for (const Operand& operand : node.operands) last_use[operand.buffer] = i;
    const size_t bytes = node.kernels ? scratch_for(node, stage) : 0;
    if (bytes == 0) continue;
    node.scratch = graph.add_temporary(DType::UInt8, static_cast<int64_t>(bytes));
    offsets[node.scratch] = gaps.take(room_for(graph, node.scratch));
  }
  for (size_t i = stage.begin; i < stage.end; ++i) {
    for (const Operand& operand : graph.nodes[i].operands) {
      if (graph.buffers[operand.buffer].one_slice && !offsets.contains(operand.buffer))
        offsets[operand.buffer] = gaps.take(room_for(graph, operand.buffer));
    }
    for (const Operand& operand : graph.nodes[i].operands) {
      if (graph.buffers[operand.buffer].one_slice && last_use[operand.buffer] == i) {
        last_use[operand.buffer] = stage.end;
        gaps.give_back(offsets[operand.buffer], room_for(graph, operand.buffer));
      }
    }
  }
  if (gaps.end() > 0)
    stage.room = graph.add_temporary(DType::UInt8, static_cast<int64_t>(gaps.end()) * stage.threads);
  return offsets;
}

}  // namespace

Schedule schedule(Graph graph) {
  Schedule result{.stages = graph.on_gpu ? assign_streams(graph) : cut_into_stages(graph)};
  std::vector<std::map<int, size_t>> in_rooms;
  in_rooms.reserve(result.stages.size());
  for (Stage& stage : result.stages) in_rooms.push_back(furnish(graph, stage));
  const auto buffers_of = [&](const Stage& stage) {
    std::vector<int> buffers;
    for (size_t i = stage.begin; i < stage.end; ++i) {
      for (const Operand& operand : graph.nodes[i].operands) buffers.push_back(operand.buffer);
    }
    if (stage.room >= 0) buffers.push_back(stage.room);
    std::erase_if(buffers,
                  [&](int buffer) { return !graph.is_temporary(buffer) || graph.buffers[buffer].one_slice; });
    std::ranges::sort(buffers);
    buffers.erase(std::unique(buffers.begin(), buffers.end()), buffers.end());
    return buffers;
  };
  std::vector<int> stages_left(graph.buffers.size());
  for (const Stage& stage : result.stages) {
    for (const int buffer : buffers_of(stage)) ++stages_left[buffer];
  }

  Gaps gaps;
  std::vector<bool> placed(graph.buffers.size());
  result.offsets.resize(graph.buffers.size());
  for (Stage& stage : result.stages) {
    const std::vector<int> buffers = buffers_of(stage);
    for (const int buffer : buffers) {
      if (!graph.buffers[buffer].adopted && !placed[buffer])
        result.offsets[buffer] = gaps.take(room_for(graph, buffer));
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
        gaps.give_back(result.offsets[buffer], room_for(graph, buffer));
      }
    }
  }
  result.arena_bytes = gaps.end();
  for (size_t i = 0; i < in_rooms.size(); ++i) {
    for (const auto& [buffer, offset] : in_rooms[i])
      result.offsets[buffer] = result.offsets[result.stages[i].room] + offset;
  }
  for (int i = 0; i < std::ssize(graph.buffers); ++i) {
    if (graph.buffers[i].role == Buffer::Role::Output) result.outputs.push_back(i);
  }
  result.graph = std::move(graph);
  return result;
}

}  // namespace lockstep::replay
