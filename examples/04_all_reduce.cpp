// Every rank gets the sum of all ranks' tensors. This one takes its ranks from a launcher:
//
//     lockstep run --nproc-per-node 4 build/examples/04_all_reduce

#include <lockstep/lockstep.h>

#include <iostream>

int main() {
  const lockstep::Group world = lockstep::init();
  const torch::Tensor value = torch::full({1}, world.rank() + 1);
  world.all_reduce(value);
  std::cout << "rank " << world.rank() << " has the sum " << value.item<int64_t>() << '\n';
}
