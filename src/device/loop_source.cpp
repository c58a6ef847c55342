// The dimensions that the reductions keep are numbered by k, and those that they reduce by r. A block's
// threads are laid out over both, with neighbours along whichever is innermost in memory. Each thread goes
// through its values of r, and the block then joins their results in shared memory.

#include "device/loop_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "support/arithmetic.h"

namespace lockstep::device {
namespace {

using compute::Instruction;
using compute::Loop;
using compute::Op;
using kernels::DType;

constexpr int64_t kThreads = LoopSource::kThreads, kWarp = 32;
// Enough to fill a large GPU a few times over.
constexpr int64_t kWantedBlocks = 1024;
// Values that a thread should reduce before a second launch is worth more blocks.
constexpr int64_t kLeastValues = 16;
// Elements for each thread of a large loop with no reduction, so that several loads are under way at once.
constexpr int64_t kUnrolled = 4;

// The intrinsics keep the compiler from contracting, so that a value that is computed twice has the same
// bits.
constexpr std::string_view kPrelude = R"(
typedef unsigned short Half;
static __device__ inline float widen(Half h) { return __uint_as_float((unsigned)h << 16); }
static __device__ inline Half narrow(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static __device__ inline float below(float x) { return 0.5f * erfcf(-0.70710678f * x); }
static __device__ inline float larger(float a, float b) { return a > b || a != a ? a : b; }
)";

std::string_view formula_of(Op op) {
  switch (op) {
    case Op::Negate:
      return "-{0}";
    case Op::Abs:
      return "fabsf({0})";
    case Op::Sqrt:
      return "sqrtf({0})";
    case Op::Relu:
      return "{0} < 0 ? 0 : {0}";
    case Op::RoundToBFloat16:
      return "widen(narrow({0}))";
    case Op::Exp:
      return "expf({0})";
    case Op::Log:
      return "logf({0})";
    case Op::Tanh:
      return "tanhf({0})";
    case Op::Sigmoid:
      return "1 / __fadd_rn(1, expf(-{0}))";
    case Op::Gelu:
      return "__fmul_rn({0}, below({0}))";
    case Op::GeluSlope:
      return "fmaf(0.39894228f * {0}, expf(-0.5f * {0} * {0}), below({0}))";
    case Op::Add:
      return "__fadd_rn({0}, {1})";
    case Op::Subtract:
      return "__fadd_rn({0}, -{1})";
    case Op::Multiply:
      return "__fmul_rn({0}, {1})";
    case Op::Divide:
      return "{0} / {1}";
    case Op::Max:
      return "larger({0}, {1})";
    case Op::Min:
      return "-larger(-{0}, -{1})";
    case Op::Less:
      return "{0} < {1}";
    case Op::LessOrEqual:
      return "{0} <= {1}";
    case Op::Equal:
      return "{0} == {1}";
    case Op::ZeroUnlessPositive:
      return "{0} <= 0 ? 0 : {1}";
    case Op::MultiplyAdd:
      return "fmaf({0}, {1}, {2})";
    case Op::Select:
      return "{0} == 0 ? {2} : {1}";
    case Op::Clamp:
      return "({0} < {1} ? {1} : {0}) > {2} ? {2} : {0} < {1} ? {1} : {0}";
    default:
      return "{1} < {0} && {0} < {2}";
  }
}

std::string_view type_of(DType dtype) {
  return dtype == DType::Float32    ? "float"
         : dtype == DType::BFloat16 ? "Half"
         : dtype == DType::Bool     ? "bool"
                                    : "long long";
}

std::string join(Op reduction, std::string_view a, std::string_view b) {
  return fmt::format(fmt::runtime(reduction == Op::StoreSum ? "{} + {}" : "larger({}, {})"), a, b);
}

class Writer {
 public:
  Writer(const Loop& loop, LoopSource& source)
      : loop_(loop), source_(source), is_reduced_(loop.sizes.size()) {
    int64_t reach = loop.points();
    for (size_t i = 0; i < loop.code.size(); ++i) {
      const auto& [op, inputs, constant, access] = loop.code[i];
      if (loop.code[i].has_strides())
        reach = std::max(reach, loop.unit_extent(access) + loop.sizes[0] * access.strides[0] + access.offset);
      if (!is_reduction(op)) continue;
      reductions_.push_back(i);
      for (size_t dim = 0; dim < loop.sizes.size(); ++dim) is_reduced_[dim] = access.strides[dim] == 0;
    }
    // Division is far cheaper in 32 bits.
    line("typedef {} Index;{}", reach < INT32_MAX ? "unsigned" : "unsigned long long", kPrelude);
    for (size_t dim = 0; dim < loop.sizes.size(); ++dim)
      (is_reduced_[dim] ? reduced_ : kept_) *= loop.sizes[dim];
  }

  void write_map() {
    const int64_t each = kept_ >= kWantedBlocks * kThreads * kUnrolled ? kUnrolled : 1;
    source_.blocks = divide_up(kept_, kThreads * each);
    open("run");
    line("#pragma unroll\nfor (int turn = 0; turn < {}; ++turn) {{", each);
    line("const Index k = ((Index)blockIdx.x * {} + turn) * {} + threadIdx.x;", each, kThreads);
    line("if (k < {}) {{", kept_);
    coordinates("k", false);
    body();
    line("}}}}}}");
  }

  void write_reduction() {
    const auto fitting = [](int64_t count, int64_t most) {
      return std::min<int64_t>(std::bit_ceil<uint64_t>(count), most);
    };
    const bool r_is_inner = is_reduced_.back();
    const int64_t along_r = r_is_inner ? fitting(divide_up(reduced_, kUnrolled), kThreads)
                                       : fitting(reduced_, kThreads / fitting(kept_, kWarp));
    const int64_t along_k = kThreads / along_r;
    source_.blocks = divide_up(kept_, along_k);
    source_.parts =
        std::clamp<int64_t>(reduced_ / (along_r * kLeastValues), 1, divide_up(kWantedBlocks, source_.blocks));
    open("run");
    lay_out(along_r, r_is_inner);
    line("#pragma unroll {}\nfor (Index r = blockIdx.y * {} + lane; k < {} && r < {}; r += {}) {{", kUnrolled,
         along_r, kept_, reduced_, along_r * source_.parts);
    coordinates("r", true);
    body();
    line("}}");
    close(along_r, r_is_inner, source_.parts > 1);
    if (source_.parts == 1) return;

    source_.scratch_bytes = reductions_.size() * source_.parts * kept_ * sizeof(float);
    const int64_t along_parts = fitting(source_.parts, kThreads / fitting(kept_, kWarp / 4));
    source_.fold_blocks = divide_up(kept_, kThreads / along_parts);
    open("fold");
    lay_out(along_parts, false);
    line("for (Index part = lane; k < {} && part < {}; part += {}) {{", kept_, source_.parts, along_parts);
    for (const size_t i : reductions_)
      line("v{} = {};", i, join(loop_.code[i].op, fmt::format("v{}", i), partial(i, "part")));
    line("}}");
    close(along_parts, false, false);
  }

  bool has_reductions() const { return !reductions_.empty(); }

 private:
  template <class... Arguments>
  void line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    source_.text += fmt::format(format, std::forward<Arguments>(arguments)...) + '\n';
  }

  void open(std::string_view name) {
    line(R"(extern "C" __global__ void __launch_bounds__({}) {}()", kThreads, name);
    for (size_t i = 0; i < loop_.code.size(); ++i) {
      const Instruction& instruction = loop_.code[i];
      if (!instruction.touches_memory()) continue;
      const bool is_alone = std::ranges::none_of(loop_.code, [&](const Instruction& other) {
        return &other != &instruction && other.access.buffer == instruction.access.buffer &&
               (is_store(other.op) || is_store(instruction.op));
      });
      line("{}{}* {}p{},", is_store(instruction.op) ? "" : "const ", type_of(instruction.access.dtype),
           is_alone ? "__restrict__ " : "", i);
    }
    line("float* scratch) {{");
  }

  void coordinates(std::string_view number, bool reduced) {
    int64_t inner = 1;
    for (size_t dim = loop_.sizes.size(); dim-- > 0;) {
      if (is_reduced_[dim] != reduced) continue;
      line("const Index i{} = {} / {} % {};", dim, number, inner, loop_.sizes[dim]);
      inner *= loop_.sizes[dim];
    }
  }

  std::string position(const compute::Access& access) const {
    std::string text = "0";
    for (size_t dim = 0; dim < loop_.sizes.size(); ++dim) {
      if (access.strides[dim] != 0) text += fmt::format(" + i{} * {}", dim, access.strides[dim]);
    }
    return text;
  }

  std::string partial(size_t step, std::string_view part) const {
    const int64_t number = std::ranges::find(reductions_, step) - reductions_.begin();
    return fmt::format("scratch[({} + {}) * {} + k]", number * source_.parts, part, kept_);
  }

  void body() {
    for (size_t i = 0; i < loop_.code.size(); ++i) {
      const auto& [op, inputs, constant, access] = loop_.code[i];
      const auto input = [&](int which) { return fmt::format("v{}", loop_.code[i].inputs[which]); };
      const bool is_half = access.dtype == DType::BFloat16;
      if (op == Op::Load) {
        line("const float v{0} = {1}(p{0}[{2}]);", i, is_half ? "widen" : "", position(access));
      } else if (op == Op::Index) {
        line("const float v{} = {} + {};", i, access.offset, position(access));
      } else if (op == Op::Constant) {
        line("const float v{} = __uint_as_float({:#x});", i, std::bit_cast<uint32_t>(constant));
      } else if (op == Op::Store) {
        line("p{}[{}] = {}({});", i, position(access), is_half ? "narrow" : "", input(0));
      } else if (is_reduction(op)) {
        line("v{} = {};", i,
             join(op, fmt::format("v{}", i), inputs[1] < 0 ? input(0) : input(0) + " * " + input(1)));
      } else {
        line("const float v{} = {};", i,
             fmt::format(fmt::runtime(formula_of(op)), input(0), input(1), input(2)));
      }
    }
  }

  // `lanes` threads share each k.
  void lay_out(int64_t lanes, bool lanes_are_inner) {
    const int64_t along_k = kThreads / lanes;
    line("const Index lane = threadIdx.x {} {};", lanes_are_inner ? '%' : '/',
         lanes_are_inner ? lanes : along_k);
    line("const Index k = (Index)blockIdx.x * {} + threadIdx.x {} {};", along_k, lanes_are_inner ? '/' : '%',
         lanes_are_inner ? lanes : along_k);
    coordinates("k", false);
    for (const size_t i : reductions_)
      line("float v{} = {};", i, loop_.code[i].op == Op::StoreSum ? "0" : "__uint_as_float(0xff800000)");
  }

  void close(int64_t lanes, bool lanes_are_inner, bool to_scratch) {
    for (const size_t i : reductions_)
      line("__shared__ float s{0}[{1}];\ns{0}[threadIdx.x] = v{0};", i, kThreads);
    line("for (Index half = {}; half > 0; half /= 2) {{\n__syncthreads();\nif (lane >= half) continue;",
         lanes / 2);
    for (const size_t i : reductions_) {
      const std::string other =
          fmt::format("s{}[threadIdx.x + half * {}]", i, lanes_are_inner ? 1 : kThreads / lanes);
      line("s{0}[threadIdx.x] = v{0} = {1};", i, join(loop_.code[i].op, fmt::format("v{}", i), other));
    }
    line("}}\nif (lane != 0 || k >= {}) return;", kept_);
    for (const size_t i : reductions_)
      line("{} = v{};",
           to_scratch ? partial(i, "blockIdx.y") : fmt::format("p{}[{}]", i, position(loop_.code[i].access)),
           i);
    line("}}");
  }

  const Loop& loop_;
  LoopSource& source_;
  std::vector<bool> is_reduced_;
  std::vector<size_t> reductions_;
  int64_t kept_ = 1, reduced_ = 1;
};

}  // namespace

LoopSource::LoopSource(const Loop& loop) {
  Writer writer(loop, *this);
  writer.has_reductions() ? writer.write_reduction() : writer.write_map();
}

}  // namespace lockstep::device
