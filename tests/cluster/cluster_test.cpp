#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <map>
#include <random>

#include "cluster/network.h"
#include "cluster/node_list.h"
#include "cluster/topology.h"

namespace lockstep::cluster {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// The expected names are those of `scontrol show hostnames`.
TEST(NodeList, ExpandsAsSlurmDoes) {
  EXPECT_THAT(expand_node_list("red,green"), ElementsAre("red", "green"));
  EXPECT_THAT(expand_node_list("gpu-a-[08-11]"), ElementsAre("gpu-a-08", "gpu-a-09", "gpu-a-10", "gpu-a-11"));
  EXPECT_THAT(expand_node_list("x,y[001,003-004],z"), ElementsAre("x", "y001", "y003", "y004", "z"));
  EXPECT_THAT(expand_node_list("n[9-10]"), ElementsAre("n9", "n10"));
  EXPECT_THAT(expand_node_list("r[1-2]n[3,5]"), ElementsAre("r1n3", "r1n5", "r2n3", "r2n5"));
  EXPECT_THAT(expand_task_counts("4(x2),1"), ElementsAre(4, 4, 1));
  EXPECT_EQ(expand_node_list("n[1-100000]").size(), 100'000);
}

TEST(NodeList, RefusesWhatIsMalformedOrAbsurd) {
  for (const auto* list : {"", ",", "a[1-2", "a]", "a[]", "a[2-1]", "a[x]", "a[1-2-3]", "a[[1]]", "a[1,]",
                           "a[0-2000000000]", "a[0-9999]b[0-9999]"})
    EXPECT_THAT([&] { expand_node_list(list); }, ThrowsMessage<InputError>(HasSubstr("is malformed")))
        << list;
  for (const auto* counts : {"4(x)", "(x2)", "4(2)", "4,,1", "1(x2000000000)"})
    EXPECT_THAT([&] { expand_task_counts(counts); }, ThrowsMessage<InputError>(HasSubstr(counts)));
}

TEST(Endpoint, TakesNamesAndBothKindsOfAddress) {
  for (const auto& [text, expected] : {std::pair("a.b-c", "a.b-c:7"),
                                       {"10.0.0.1:80", "10.0.0.1:80"},
                                       {"[::1]:80", "[::1]:80"},
                                       {"[fd00::2]", "[fd00::2]:7"},
                                       {"::1", "[::1]:7"}})
    EXPECT_EQ(parse_endpoint(text, "it", 7).text(), expected);
}

/// Its hardware threads are numbered as Linux does: the first of every core, then the second.
Topology machine(int sockets, int nodes_a_socket, int complexes_a_node, int cores_a_complex) {
  const int cores = sockets * nodes_a_socket * complexes_a_node * cores_a_complex;
  Topology topology;
  for (int core = 0; core < cores; ++core) {
    const int complex = core / cores_a_complex, node = complex / complexes_a_node;
    for (const int id : {core, core + cores})
      topology.cpus.push_back({id, core, complex, node, node / nodes_a_socket});
  }
  topology.allowed = topology.cpus;
  return topology;
}

std::string layout(const std::vector<Placement>& placements) {
  std::vector<std::string> ranks;
  ranks.reserve(placements.size());
  for (const auto& [cpus, threads] : placements)
    ranks.push_back(fmt::format("{}@{}", threads, cpu_list(cpus)));
  return fmt::format("{}", fmt::join(ranks, " "));
}

TEST(Placement, EachBindingKeepsRanksNearTheirGpus) {
  const Topology topology = machine(2, 2, 2, 2);
  const auto place = [&](Binding binding) { return layout(place_ranks(topology, 3, binding, {3, 3, 0})); };
  EXPECT_EQ(place(Binding::None), "5@0-31 5@0-31 5@0-31");
  EXPECT_EQ(place(Binding::Socket), "4@8-15,24-31 4@8-15,24-31 8@0-7,16-23");
  EXPECT_EQ(place(Binding::Node), "2@12-15,28-31 2@12-15,28-31 4@0-3,16-19");
  EXPECT_EQ(place(Binding::CoreComplex), "2@12-13,28-29 2@14-15,30-31 2@0-1,16-17");
  EXPECT_EQ(place(Binding::Exclusive), "2@12-13,28-29 2@14-15,30-31 4@0-3,16-19");
}

TEST(Placement, AContainersQuotaLimitsTheThreads) {
  Topology topology = machine(1, 1, 1, 64);
  topology.quota = 8;
  EXPECT_THAT(place_ranks(topology, 2, Binding::None), Each(Field(&Placement::threads, 4)));
}

TEST(Placement, UsesOnlyAllowedCoresAndNeverMoreThreadsThanItMust) {
  for (int trial = 0; trial < 500; ++trial) {
    std::mt19937 random(trial);
    const auto up_to = [&](int most) { return 1 + int(random() % most); };
    Topology topology = machine(up_to(2), up_to(2), up_to(3), up_to(4));
    std::erase_if(topology.allowed, [&](const Cpu& cpu) { return cpu.id > 0 && up_to(3) == 1; });
    const auto allowed = parts(topology.allowed, &Cpu::id);
    const auto binding = Binding(trial % 5);
    const auto placements = place_ranks(topology, up_to(12), binding);
    std::map<std::string, int> threads_on;
    std::map<std::string, int> ranks_on;
    for (const auto& [cpus, threads] : placements) {
      ASSERT_FALSE(cpus.empty());
      ASSERT_TRUE(std::ranges::includes(allowed, parts(cpus, &Cpu::id)));
      const auto name = cpu_list(cpus);
      const int cores = int(parts(cpus, &Cpu::core).size());
      ASSERT_GE(threads, 1);
      threads_on[name] += threads;
      ASSERT_LE(threads_on[name], std::max(cores, ++ranks_on[name])) << layout(placements);
    }
  }
}

}  // namespace
}  // namespace lockstep::cluster
