// All-reduce by hand, for any length: each rank sums one slice, and then sends it to all.

#include <lockstep/lockstep.h>

#include <iostream>

namespace {

void butterfly_all_reduce(const lockstep::Group& world, const torch::Tensor& vector) {
  const std::vector<torch::Tensor> slices = vector.tensor_split(world.size());
  const torch::Tensor& mine = slices[world.rank()];
  const torch::Tensor inbox = mine.expand({world.size(), -1}).clone();

  std::vector<lockstep::Work> works;
  for (int peer = 0; peer < world.size(); ++peer) {
    if (peer == world.rank()) continue;
    works.push_back(world.isend(slices[peer], peer));
    works.push_back(world.irecv(inbox[peer], peer));
  }
  for (const lockstep::Work& work : works) work.wait();
  mine.copy_(inbox.sum(0));

  works.clear();
  for (int peer = 0; peer < world.size(); ++peer) {
    if (peer == world.rank()) continue;
    works.push_back(world.isend(mine, peer));
    works.push_back(world.irecv(slices[peer], peer));
  }
  for (const lockstep::Work& work : works) work.wait();
}

}  // namespace

int main() {
  lockstep::spawn(5, [](const lockstep::Group& world) {
    for (const int64_t length : {0, 3, 5, 100'003}) {
      const torch::Tensor vector = torch::arange(length) * (world.rank() + 1);
      butterfly_all_reduce(world, vector);
      TORCH_CHECK(vector.equal(torch::arange(length) * 15));
      if (world.rank() == 0) std::cout << "length " << length << ": total " << vector.sum().item() << '\n';
    }
  });
}
