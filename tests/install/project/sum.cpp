#include <ATen/ops/ones.h>
#include <lockstep/init.h>

#include <cstdio>

int main() {
  const lockstep::Group world = lockstep::init();
  const at::Tensor count = at::ones({});
  world.all_reduce(count);
  if (world.rank() == 0) std::printf("%.0f ranks\n", count.item<float>());
}
