// Run one by one, assignments store and load each value, and read memory in bursts that defeat the
// prefetcher. As one loop they are three times as fast.

#include "compute/loops/assembler.h"

#ifdef LOCKSTEP_XBYAK
#include <xbyak/xbyak.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <set>
#endif

namespace lockstep::compute {

bool is_simple(Op op) { return op < Op::Exp || op > Op::GeluSlope; }

#ifdef LOCKSTEP_XBYAK
namespace {

// Each takes a page or two. A large model needs about fifty, whatever its shapes.
constexpr size_t kMostCodes = 2048, kBytesOfAssignment = 256;

class Assembler : public Xbyak::CodeGenerator {
 public:
  Assembler(const std::vector<Assignment>& assignments, const std::vector<TileStep>& steps, int lanes)
      : CodeGenerator(kBytesOfAssignment * (assignments.size() + 2), Xbyak::DontSetProtectRWE),
        steps_(steps),
        is_wide_(lanes == 16) {
    for (int index = kFirstFree; index < (is_wide_ ? 32 : 16); ++index) free_.push_back(index);
    std::map<int, const Assignment*> last_use;
    for (const Assignment& assignment : assignments) {
      for (const int input : assignment.inputs) last_use[input] = &assignment;
    }
    // The arguments are rdi and rsi, and rcx counts elements.
    const std::array spare = {rdx, r8, r9, r10, r11, rbx, rbp, r12, r13, r14, r15};
    constexpr size_t kUnsaved = 5;
    const auto hold_address = [&](int step) {
      if (addresses_.size() == spare.size() || addresses_.contains(step)) return;
      const Xbyak::Reg64 address = spare[addresses_.size()];
      if (addresses_.size() >= kUnsaved) push(address);
      mov(address, qword[rdi + step * sizeof(float*)]);
      addresses_[step] = address;
    };
    std::set<int> computed;
    for (const auto& [op, result, inputs, is_kept] : assignments) {
      for (const int input : inputs) {
        if (input < 0 || computed.contains(input)) continue;
        if (steps[input].instruction.op != Op::Constant) {
          hold_address(input);
        } else if (free_.size() > kWorkingRegisters) {
          value(input);
          last_use[input] = nullptr;
        }
      }
      computed.insert(result);
      if (is_kept) hold_address(result);
    }
    xor_(ecx, ecx);
    vxorps(zero(), zero(), zero());
    vmovaps(one(), word(std::bit_cast<uint32_t>(1.0F)));
    align(32);
    Xbyak::Label next;
    L(next);
    for (const Assignment& assignment : assignments) {
      const auto& [a, b, c] = assignment.inputs;
      const Xmm first = value(a), second = value(b < 0 ? a : b), third = value(c < 0 ? a : c);
      const int result = take_register();
      emit(assignment.op, vector(result), first, second, third);
      if (assignment.is_kept) vmovups(tile(assignment.result), vector(result));
      std::erase_if(registers_, [&](const auto& held) {
        return last_use[held.first] == &assignment && (free_.push_back(held.second), true);
      });
      last_use[assignment.result] > &assignment ? void(registers_[assignment.result] = result)
                                                : free_.push_back(result);
    }
    add(rcx, lanes);
    cmp(rcx, rsi);
    jl(next, T_NEAR);
    for (size_t i = addresses_.size(); i > kUnsaved; --i) pop(spare[i - 1]);
    vzeroupper();
    ret();
    for (auto& [bits, label] : words_) L(label), dd(bits);
    setProtectModeRE();
  }

 private:
  using Xmm = Xbyak::Xmm;
  enum Predicate : uint8_t { kEqual = 0, kLess = 1, kLessOrEqual = 2, kUnordered = 3 };
  static constexpr int kFirstFree = 4;
  // Constants stay in registers as long as this many are left for other values.
  static constexpr size_t kWorkingRegisters = 9;

  Xmm vector(int index) const { return Xmm(is_wide_ ? Xbyak::Operand::ZMM : Xbyak::Operand::YMM, index); }
  Xmm zero() const { return vector(0); }
  // The next call overwrites it.
  Xmm word(uint32_t bits) {
    vbroadcastss(vector(1), dword[rip + words_[bits]]);
    return vector(1);
  }
  Xmm one() const { return vector(3); }

  Xbyak::Address tile(int step) {
    if (addresses_.contains(step)) return ptr[addresses_[step] + rcx * sizeof(float)];
    mov(rax, qword[rdi + step * sizeof(float*)]);
    return steps_[step].instruction.op == Op::Constant ? dword[rax] : ptr[rax + rcx * sizeof(float)];
  }

  int take_register() {
    if (free_.empty()) throw Xbyak::Error(Xbyak::ERR_INTERNAL);
    const int index = free_.back();
    free_.pop_back();
    return index;
  }

  Xmm value(int step) {
    if (!registers_.contains(step)) {
      const Xmm to = vector(registers_[step] = take_register());
      steps_[step].instruction.op == Op::Constant ? vbroadcastss(to, tile(step)) : vmovups(to, tile(step));
    }
    return vector(registers_[step]);
  }

  void choose(const Xmm& to, const Xmm& a, Predicate predicate, const Xmm& b, const Xmm& yes, const Xmm& no) {
    if (is_wide_) {
      vcmpps(k1, a, b, predicate);
      vblendmps(to | k1, no, yes);
    } else {
      vcmpps(vector(2), a, b, predicate);
      vblendvps(to, no, yes, vector(2));
    }
  }

  // `to` is none of the inputs.
  void emit(Op op, const Xmm& to, const Xmm& a, const Xmm& b, const Xmm& c) {
    switch (op) {
      case Op::Negate:
        return vxorps(to, a, word(0x80000000));
      case Op::Abs:
        return vandps(to, a, word(0x7fffffff));
      case Op::Sqrt:
        return vsqrtps(to, a);
      case Op::Relu:
        return vmaxps(to, zero(), a);
      case Op::RoundToBFloat16:
        vpsrld(to, a, 16);
        vandps(to, to, word(1));
        vpaddd(to, to, word(0x7fff));
        vpaddd(to, to, a);
        vandps(to, to, word(0xffff0000));
        return choose(to, a, kUnordered, a, a, to);
      case Op::Add:
        return vaddps(to, a, b);
      case Op::Subtract:
        return vsubps(to, a, b);
      case Op::Multiply:
        return vmulps(to, a, b);
      case Op::Divide:
        return vdivps(to, a, b);
      case Op::Max:
      case Op::Min:
        op == Op::Max ? vmaxps(to, a, b) : vminps(to, a, b);
        return choose(to, a, kUnordered, a, a, to);
      case Op::Less:
        return choose(to, a, kLess, b, one(), zero());
      case Op::LessOrEqual:
        return choose(to, a, kLessOrEqual, b, one(), zero());
      case Op::Equal:
        return choose(to, a, kEqual, b, one(), zero());
      case Op::ZeroUnlessPositive:
        return choose(to, a, kLessOrEqual, zero(), zero(), b);
      case Op::MultiplyAdd:
        vmovaps(to, c);
        return vfmadd231ps(to, a, b);
      case Op::Select:
        return choose(to, a, kEqual, zero(), c, b);
      case Op::Clamp:
        vmaxps(to, b, a);
        return vminps(to, c, to);
      case Op::IsInside:
        choose(to, b, kLess, a, one(), zero());
        return choose(to, a, kLess, c, to, zero());
      default:
        throw Xbyak::Error(Xbyak::ERR_INTERNAL);
    }
  }

  const std::vector<TileStep>& steps_;
  bool is_wide_;
  std::vector<int> free_;
  std::map<int, int> registers_;
  std::map<int, Xbyak::Reg64> addresses_;
  std::map<uint32_t, Xbyak::Label> words_;
};

}  // namespace

Stretch::Code assemble(const std::vector<Assignment>& assignments, const std::vector<TileStep>& steps) {
  const int lanes = lanes_in_use();
  if (lanes < 8) return nullptr;
  std::vector<int> key = {lanes};
  for (const auto& [op, result, inputs, is_kept] : assignments) {
    key.insert(key.end(), {static_cast<int>(op), result, is_kept});
    for (const int input : inputs)
      key.insert(key.end(), {input, input >= 0 && steps[input].instruction.op == Op::Constant});
  }
  static std::mutex mutex;
  static auto& codes = *new std::map<std::vector<int>, std::unique_ptr<Assembler>>;
  const std::lock_guard lock(mutex);
  try {
    if (!codes.contains(key) && codes.size() < kMostCodes)
      codes.emplace(key, std::make_unique<Assembler>(assignments, steps, lanes));
  } catch (const Xbyak::Error&) {
    return nullptr;  // too few registers, or the system forbids new code
  }
  return codes.contains(key) ? codes[key]->getCode<Stretch::Code>() : nullptr;
}

#else

Stretch::Code assemble(const std::vector<Assignment>& /*assignments*/,
                       const std::vector<TileStep>& /*steps*/) {
  return nullptr;
}

#endif

}  // namespace lockstep::compute
