// All-reduce by hand, for any length, with each rank talking only to its neighbours. In the first lap each
// slice collects its sum, and in the second the sums go round.

#include <lockstep/lockstep.h>

#include <iostream>

namespace {

void ring_all_reduce(const lockstep::Group& world, const torch::Tensor& vector) {
  const int size = world.size(), next = (world.rank() + 1) % size,
            previous = (world.rank() + size - 1) % size;
  const std::vector<torch::Tensor> slices = vector.tensor_split(size);
  for (int step = 0; step < 2 * (size - 1); ++step) {
    const torch::Tensor& outgoing = slices[(world.rank() + 2 * size - step) % size];
    const torch::Tensor& incoming = slices[(previous + 2 * size - step) % size];
    const bool is_first_lap = step < size - 1;
    const torch::Tensor inbox = is_first_lap ? torch::empty_like(incoming) : incoming;
    const lockstep::Work sent = world.isend(outgoing, next), received = world.irecv(inbox, previous);
    received.wait();
    if (is_first_lap) incoming.add_(inbox);
    sent.wait();
  }
}

}  // namespace

int main() {
  lockstep::spawn(4, [](const lockstep::Group& world) {
    for (const int64_t length : {1, 7, 100'003}) {
      const torch::Tensor vector = torch::ones({length}, torch::kLong) * (world.rank() + 1);
      ring_all_reduce(world, vector);
      TORCH_CHECK((vector == 10).all().item<bool>());
      if (world.rank() == 0) std::cout << "length " << length << ": total " << vector.sum().item() << '\n';
    }
  });
}
