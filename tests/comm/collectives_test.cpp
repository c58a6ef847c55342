// One seeded suite over operation, dtype, size and strides, on every path, against ATen in one process.

#include <fmt/ranges.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "comm/cases.h"
#include "support/block_cache.h"

namespace lockstep::testing {
namespace {

using torch::Tensor;
using enum ReduceOp;

constexpr int64_t kLongest = 9000;

Tensor reduced(const std::vector<Tensor>& inputs, ReduceOp op) {
  const torch::Dtype dtype = inputs[0].scalar_type();
  const bool is_integer = c10::isIntegralType(dtype, /*includeBool=*/true);
  const bool is_double = dtype == torch::kDouble || dtype == torch::kComplexDouble;
  const auto wide = is_integer                  ? torch::kLong
                    : is_double                 ? dtype
                    : c10::isComplexType(dtype) ? torch::kComplexFloat
                                                : torch::kFloat;
  Tensor result = inputs[0].to(wide);
  for (size_t i = 1; i < inputs.size(); ++i) {
    const Tensor next = inputs[i].to(wide);
    if (op == Sum || op == Avg) result = result + next;
    if (op == Product) result = result * next;
    if (op == Min) result = torch::minimum(result, next);
    if (op == Max) result = torch::maximum(result, next);
    if (op == BitAnd) result = result.bitwise_and(next);
    if (op == BitOr) result = result.bitwise_or(next);
    if (op == BitXor) result = result.bitwise_xor(next);
  }
  if (op != Avg) return result.to(dtype);
  const Tensor divisor =
      torch::full({1}, std::ssize(inputs), is_integer ? torch::kLong : c10::toRealValueType(wide));
  if (result.is_complex()) return torch::view_as_complex(torch::view_as_real(result) / divisor).to(dtype);
  return (is_integer ? torch::div(result, divisor, "trunc") : result / divisor).to(dtype);
}

/// One random call. All ranks draw alike from `shared`, and each lays out its tensors by `own`.
class Case {
 public:
  Case(const Group& group, unsigned seed, const Tensor& shared_memory)
      : group_(group),
        me_(group.rank()),
        size_(group.size()),
        seed_(seed),
        shared_(seed),
        own_(seed * 31 + me_) {
    const std::vector<torch::Dtype> dtypes = {
        torch::kBool,         torch::kByte,         torch::kChar,   torch::kShort,  torch::kInt,
        torch::kLong,         torch::kUInt16,       torch::kUInt32, torch::kUInt64, torch::kHalf,
        torch::kBFloat16,     torch::kFloat,        torch::kDouble, torch::kFloat,  torch::kBFloat16,
        torch::kComplexFloat, torch::kComplexDouble};
    dtype_ = dtypes[shared_() % dtypes.size()];
    op_ = static_cast<ReduceOp>(shared_() % (c10::isComplexType(dtype_)    ? 2
                                             : c10::isFloatingType(dtype_) ? 5
                                                                           : 8));
    if (dtype_ == torch::kBool && op_ == Avg) op_ = Sum;
    root_ = shared_() % size_;
    is_async_ = own_() % 3 == 0;
    const int64_t scale = std::array<int64_t, 4>{3, 40, 700, kLongest}[shared_() % 4];
    is_even_ = shared_() % 2 == 0;
    for (int i = 0; i < size_ * size_; ++i)
      counts_.push_back(is_even_ && i > 0 ? counts_[0] : shared_() % scale);
    // A third of the cases use shared tensors: mostly on every rank, and sometimes on a few.
    const auto sharing = shared_() % 9;
    if (sharing < 2 || (sharing == 2 && own_() % 2 == 0)) free_memory_ = shared_memory;
  }

  void run() {
    const auto kind = shared_() % 8;
    SCOPED_TRACE(fmt::format("seed {}: operation {}, {}, op {}, root {}, counts {}", seed_, kind,
                             c10::toString(dtype_), static_cast<int>(op_), root_, counts_));
    (this->*std::array{&Case::broadcast, &Case::all_reduce, &Case::reduce, &Case::all_gather, &Case::gather,
                       &Case::scatter, &Case::reduce_scatter, &Case::all_to_all}[kind])();
    for (const auto& [placed, expected] : checks_) EXPECT_TRUE(placed.holds(expected));
  }

 private:
  int64_t count(int from, int to) const { return counts_[from * size_ + to]; }
  Tensor data(int from, int to, int64_t count) const {
    return values(seed_ * 100 + from * 10 + to, count, dtype_);
  }
  Tensor data(int from, int to) const { return data(from, to, count(from, to)); }

  std::vector<Tensor> each(const std::function<Tensor(int)>& make) const {
    std::vector<Tensor> list;
    list.reserve(size_);
    for (int rank = 0; rank < size_; ++rank) list.push_back(make(rank));
    return list;
  }

  Tensor place(const Tensor& before, const Tensor& after) {
    checks_.emplace_back(Placed(before, own_, free_memory_), after);
    if (free_memory_.defined())
      free_memory_ = free_memory_.slice(0, (3 * before.numel() + 8) * before.itemsize());
    return checks_.back().first.tensor;
  }
  Tensor input(const Tensor& values) { return place(values, values); }
  Tensor output(const Tensor& expected) { return place(torch::zeros_like(expected), expected); }
  std::vector<Tensor> inputs(const std::vector<Tensor>& list) {
    return each([&](int r) { return input(list[r]); });
  }
  std::vector<Tensor> outputs(const std::vector<Tensor>& list) {
    return each([&](int r) { return output(list[r]); });
  }
  /// Equal parts may be passed as one tensor, whatever the other ranks do.
  bool is_joined() { return is_even_ && own_() % 2 == 0; }
  static Tensor joined(const std::vector<Tensor>& list) { return torch::cat(list); }

  void call(const std::function<void()>& collective) {
    is_async_ ? group_.async(collective).wait() : collective();
  }

  void broadcast() {
    const Tensor tensor = place(data(me_, 0, counts_[0]), data(root_, 0, counts_[0]));
    call([&] { group_.broadcast(tensor, root_); });
  }

  Tensor total(int to, int64_t count) const {
    return reduced(each([&](int r) { return data(r, to, count); }), op_);
  }

  void all_reduce() {
    const Tensor tensor = place(data(me_, 0, counts_[0]), total(0, counts_[0]));
    call([&] { group_.all_reduce(tensor, op_); });
  }

  void reduce() {
    const Tensor mine = data(me_, 0, counts_[0]);
    const Tensor tensor = place(mine, me_ == root_ ? total(0, counts_[0]) : mine);
    call([&] { group_.reduce(tensor, root_, op_); });
  }

  void all_gather() {
    const auto all = each([&](int r) { return data(r, 0); });
    const Tensor mine = input(all[me_]);
    call([&] {
      is_joined() ? group_.all_gather(output(joined(all)), mine) : group_.all_gather(outputs(all), mine);
    });
  }

  void gather() {
    const auto all = each([&](int r) { return data(r, 0); });
    call([&] { group_.gather(me_ == root_ ? outputs(all) : Group::Tensors(), input(all[me_]), root_); });
  }

  void scatter() {
    const auto all = each([&](int r) { return data(root_, r); });
    call([&] { group_.scatter(output(all[me_]), me_ == root_ ? inputs(all) : Group::Tensors(), root_); });
  }

  void reduce_scatter() {
    const auto parts = each([&](int r) { return data(me_, r, counts_[r]); });
    const Tensor result = output(total(me_, counts_[me_]));
    call([&] {
      is_joined() ? group_.reduce_scatter(result, input(joined(parts)), op_)
                  : group_.reduce_scatter(result, inputs(parts), op_);
    });
  }

  void all_to_all() {
    const auto sent = each([&](int r) { return data(me_, r); });
    const auto received = each([&](int r) { return data(r, me_); });
    call([&] {
      is_joined() ? group_.all_to_all(output(joined(received)), input(joined(sent)))
                  : group_.all_to_all(outputs(received), inputs(sent));
    });
  }

  const Group& group_;
  const int me_, size_;
  const unsigned seed_;
  std::mt19937 shared_, own_;
  torch::Dtype dtype_;
  ReduceOp op_;
  int root_;
  bool is_async_, is_even_;
  std::vector<int64_t> counts_;
  Tensor free_memory_;
  std::vector<std::pair<Placed, Tensor>> checks_;
};

class Collectives : public ::testing::TestWithParam<Path> {};
INSTANTIATE_TEST_SUITE_P(, Collectives, all_paths(), ::testing::PrintToStringParamName());

TEST_P(Collectives, RandomCallsGiveTheResultsOfOneProcess) {
  for (int size = 1; size <= 7; ++size) {
    const auto body = [](const Group& group) {
      has_huge_pages = true;  // so that large pieces are pulled
      const Tensor memory = group.shared_zeros({2 * group.size() * (3 * kLongest + 8) * 16}, torch::kByte);
      for (int i = 0; i < 250 && !::testing::Test::HasFailure(); ++i)
        Case(group, 1000 * group.size() + i, memory).run();
    };
    run_ranks(size, body, on(GetParam(), size % 2 == 0 ? 256 : 2048));
  }
}

TEST_P(Collectives, FloatSumsHaveTheSameBitsOnEveryRankAndRun) {
  const auto body = [](const Group& group) {
    const auto noise = [](int rank, int64_t count) {
      return torch::randn({count}, at::detail::createCPUGenerator(rank)) * std::pow(10.0, rank);
    };
    for (const int64_t count : {1, 1001, 3'000'017}) {
      const Tensor first = noise(group.rank(), count), second = first.clone();
      group.all_reduce(first);
      group.all_reduce(second);
      EXPECT_TRUE(same_bits(first, second));
      group.broadcast(second, 3);
      EXPECT_TRUE(same_bits(first, second));
      const Tensor in_rank_order =
          noise(0, count) + noise(1, count) + noise(2, count) + noise(3, count) + noise(4, count);
      EXPECT_TRUE(GetParam() == Path::Mixed ? torch::allclose(first, in_rank_order, 1e-5, 1e-2)
                                            : same_bits(first, in_rank_order));
    }
  };
  run_ranks(5, body, {.path = GetParam()});
}

TEST_P(Collectives, HalfTypesAccumulateInFloat32) {
  const auto body = [](const Group& group) {
    for (const int64_t count : {3, 5000}) {
      // Added in bfloat16, each 1 would be lost beside 256.
      const Tensor brain = torch::full({count}, group.rank() == 0 ? 256 : 1, torch::kBFloat16);
      group.all_reduce(brain);
      EXPECT_TRUE((brain == 260).all().item<bool>());
      // The sum would overflow float16.
      const Tensor half = torch::full({count}, 60000, torch::kHalf);
      group.all_reduce(half, Avg);
      EXPECT_TRUE((half == 60000).all().item<bool>());
    }
  };
  run_ranks(5, body, on(GetParam()));
}

TEST_P(Collectives, ArgumentsMayShareMemory) {
  const auto body = [](const Group& group) {
    const int64_t part = 3000, me = group.rank();
    const Tensor ramp = torch::arange(3 * part);
    for (const Tensor& whole : {torch::empty_like(ramp), group.shared_zeros({3 * part}, torch::kLong)}) {
      for (const int64_t start : {me * part, int64_t{7}}) {
        const Tensor window = whole.narrow(0, start, part);
        whole.zero_();
        window.copy_(ramp.narrow(0, me * part, part));
        group.all_gather(whole, window);
        EXPECT_TRUE(whole.equal(ramp));
        group.reduce_scatter(window, whole);
        EXPECT_TRUE(window.equal(3 * ramp.narrow(0, me * part, part)));
      }
      whole.copy_(ramp + 3 * part * me);
      group.all_to_all(whole, whole);
      EXPECT_TRUE(whole.equal(torch::arange(9 * part).view({3, 3, part}).select(1, me).flatten()));
    }
  };
  run_ranks(3, body, on(GetParam()));
}

TEST(OneHost, WorkWhereTheSystemForbidsReadingAPeersMemory) {
  run_ranks(2, [](const Group& group) {
    // Only a privileged process can read one that is not dumpable, so root first gives up its privilege.
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    __user_cap_data_struct none[2]{};
    ASSERT_EQ(syscall(SYS_capset, &header, none), 0);
    ASSERT_EQ(prctl(PR_SET_DUMPABLE, 0), 0);
    const Tensor pids = torch::empty({2}, torch::kInt);
    group.all_gather(pids, torch::full({1}, getpid(), torch::kInt));
    const iovec byte{&header, 1};
    ASSERT_EQ(process_vm_readv(pids[1 - group.rank()].item<int>(), &byte, 1, &byte, 1, 0), -1);

    has_huge_pages = true;
    const Tensor ramp = torch::arange(400000), whole = torch::empty_like(ramp);
    for (int i = 0; i < 2; ++i) {
      group.all_gather(whole.zero_(), ramp.chunk(2)[group.rank()]);
      EXPECT_TRUE(whole.equal(ramp));
    }
  });
}

TEST_P(Collectives, BackgroundAndBlockingCallsKeepTheirOrder) {
  const auto body = [](const Group& group) {
    const Tensor value = torch::ones({2000}, torch::kLong);
    std::vector<Work> works;
    for (int i = 0; i < 20; ++i) {
      const auto call = [=] { group.all_reduce(value); };
      if ((i + group.rank()) % 3 == 0) {
        call();
      } else {
        works.push_back(group.async(call));
      }
    }
    while (!works.back().is_completed()) std::this_thread::yield();
    group.barrier();
    EXPECT_TRUE((value == 3486784401).all().item<bool>());  // 3 to the 20th
  };
  run_ranks(3, body, on(GetParam()));
}

TEST_P(Collectives, StagingMemoryIsBoundedForAHugeStridedTensor) {
  const auto peak_mib = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss >> 10;
  };
  const auto body = [&](const Group& group) {
    const Tensor matrix = torch::ones({1 << 20, 64}), columns = matrix.slice(1, 0, 48);
    const auto before = peak_mib();
    group.all_reduce(columns);
    group.broadcast(columns, 1);
    if (group.rank() == 0) group.send(columns, 1);
    if (group.rank() == 1) group.recv(columns, 0);
    EXPECT_LT(peak_mib() - before, 64) << "of a tensor of 192 MiB";
    EXPECT_EQ(matrix.sum(torch::kDouble).item<double>(), (1 << 20) * (48 * 3 + 16.0));
  };
  run_ranks(3, body, {.path = GetParam()});
}

}  // namespace
}  // namespace lockstep::testing
