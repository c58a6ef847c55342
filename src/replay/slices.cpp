// In a stage that threads divide, each takes its share of the parts through the whole chain, so that no slice
// moves between caches. It has its own scratch, and its own copy of each temporary that holds one slice. A
// sum over the axis, such as a weight's gradient, is made by the first thread where it belongs and by the
// others in their scratch, and these are then added in order.

#include "replay/slices.h"

#include "compute/copy.h"
#include "compute/lookahead.h"
#include "compute/planning.h"
#include "compute/threads.h"

namespace lockstep::replay {
namespace {

size_t whole_lines(size_t bytes) { return round_up(bytes, compute::kLine * sizeof(float)); }

/// Calls body(operand, offset) for each sum that threads keep in their scratch, and gives where those end.
template <class Body>
size_t for_each_sum(const Node& node, const Stage& stage, const Body& body) {
  size_t offset = whole_lines(stage.kernel_of(node).scratch_bytes());
  for (size_t i = 0; i < node.operands.size() && stage.threads > 1; ++i) {
    if (!node.operands[i].is_sum()) continue;
    body(i, offset);
    offset += whole_lines(node.operands[i].extent * sizeof(float));
  }
  return offset;
}

/// One thread's part in a stage.
class Share {
 public:
  Share(const Graph& graph, const Stage& stage, std::span<std::byte* const> addresses,
        std::span<double> seconds, int thread)
      : graph_(graph),
        stage_(stage),
        addresses_(addresses),
        seconds_(thread == 0 ? seconds : std::span<double>()),
        thread_(thread),
        begin_(compute::boundary(stage.parts, thread, stage.threads)),
        end_(compute::boundary(stage.parts, thread + 1, stage.threads)) {}

  /// Prepares a node, and runs its first slice.
  void start(size_t node) const {
    prepare(node);
    run_slice(node, begin_);
  }

  void run(bool has_started) const {
    for (size_t i = stage_.begin; i < stage_.end && !has_started; ++i) prepare(i);
    compute::Lookahead lookahead(divide_up(stage_.parts, stage_.step), graph_.threads / stage_.threads);
    for (int64_t part = begin_ + has_started * stage_.step; part < end_; part += stage_.step) {
      lookahead.start_slice();
      announce(lookahead, part + stage_.step);
      for (size_t i = stage_.begin; i < stage_.end; ++i) run_slice(i, part);
    }
    for (size_t i = stage_.begin; i < stage_.end; ++i)
      call(i, 0, [](const Kernel& kernel, Operands operands, std::byte* scratch) {
        kernel.finish(operands, scratch);
      });
  }

  /// Adds the other threads' sums to the first's, in this thread's share of the elements.
  void fold() const {
    for (size_t i = stage_.begin; i < stage_.end; ++i) {
      const Node& node = graph_.nodes[i];
      for_each_sum(node, stage_, [&](size_t index, size_t offset) {
        const Operand& sum = node.operands[index];
        const int64_t begin = compute::boundary(sum.extent, thread_, stage_.threads, compute::kLine),
                      end = compute::boundary(sum.extent, thread_ + 1, stage_.threads, compute::kLine);
        for (int other = 1; other < stage_.threads; ++other) {
          compute::copy(
              compute::View{compute::as(addresses_[sum.buffer]) + sum.offset + begin},
              compute::View<const float>{compute::as(copy_of(node.scratch, other) + offset) + begin}, 1,
              end - begin, /*accumulate=*/true);
        }
      });
    }
  }

 private:
  using Kernel = compute::Kernel;
  using Operands = compute::Operands;

  std::byte* copy_of(int buffer, int thread) const {
    return addresses_[buffer] +
           (thread > 0 ? thread * (graph_.buffers[stage_.room].bytes() / stage_.threads) : 0);
  }

  template <class Call>
  void call(size_t index, int64_t part, const Call& call) const {
    const Node& node = graph_.nodes[index];
    std::byte* const scratch = node.scratch < 0 ? nullptr : copy_of(node.scratch, thread_);
    std::array<std::byte*, compute::kMostInstructions> operands;
    for (size_t i = 0; const Operand& operand : node.operands) {
      const Block& block = graph_.buffers[operand.buffer];
      const int64_t first_unit = block.one_slice ? 0 : part * (node.units / stage_.parts);
      operands.at(i++) = copy_of(operand.buffer, block.one_slice ? thread_ : 0) +
                         (operand.offset + first_unit * operand.unit_stride) * size_of(block.dtype);
    }
    if (thread_ > 0)
      for_each_sum(node, stage_, [&](size_t i, size_t offset) { operands[i] = scratch + offset; });
    timed(seconds_, index,
          [&] { call(stage_.kernel_of(node), Operands(operands.data(), node.operands.size()), scratch); });
  }

  void prepare(size_t index) const {
    const Node& node = graph_.nodes[index];
    call(index, 0, [&](const Kernel& kernel, Operands operands, std::byte* scratch) {
      // A kernel that starts in the middle of its axis may add to what is there.
      if (thread_ > 0) {
        for_each_sum(node, stage_, [&](size_t i, size_t /*offset*/) {
          std::fill_n(compute::as(operands[i]), node.operands[i].extent, 0.0F);
        });
      }
      kernel.prepare(operands, scratch);
    });
  }

  void run_slice(size_t index, int64_t part) const {
    const int64_t units = graph_.nodes[index].units / stage_.parts;
    call(index, part, [&](const Kernel& kernel, Operands operands, std::byte* scratch) {
      kernel.run(operands, scratch, part * units, std::min(stage_.step, end_ - part) * units);
    });
  }

  // Has the products of one slice fetch the memory of the slice that starts at `part`.
  void announce(compute::Lookahead& lookahead, int64_t part) const {
    const int64_t count = std::min(stage_.step, end_ - part);
    for (size_t i = stage_.begin; i < stage_.end && count > 0; ++i) {
      const Node& node = graph_.nodes[i];
      for (const Operand& operand : node.operands) {
        const Block& block = graph_.buffers[operand.buffer];
        const int64_t bytes = block.bytes() / stage_.parts;
        if (!block.one_slice && is_aligned(graph_, node, operand))
          lookahead.add(addresses_[operand.buffer] + part * bytes, count * bytes);
      }
    }
  }

  const Graph& graph_;
  const Stage& stage_;
  std::span<std::byte* const> addresses_;
  std::span<double> seconds_;
  int thread_;
  int64_t begin_, end_;
};

}  // namespace

size_t scratch_for(const Node& node, const Stage& stage) {
  return for_each_sum(node, stage, [](size_t /*operand*/, size_t /*offset*/) {});
}

void run_slices(const Graph& graph, const Stage& stage, std::span<std::byte* const> addresses,
                std::span<double> seconds) {
  const auto on_each_thread = [&](const auto& work) {
    compute::in_parts(graph.threads, stage.threads,
                      [&](int thread) { work(Share(graph, stage, addresses, seconds, thread)); });
  };
  for (size_t i = stage.begin; i < stage.end && stage.starts_in_step; ++i)
    on_each_thread([&](const Share& share) { share.start(i); });
  on_each_thread([&](const Share& share) { share.run(stage.starts_in_step); });
  if (stage.threads > 1) on_each_thread([](const Share& share) { share.fold(); });
}

}  // namespace lockstep::replay
