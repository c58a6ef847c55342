// Lockstep's side of bench/loader.py: loader_speed FOLDER SIDE CACHE_MIB SECONDS

#include <fmt/format.h>

#include <chrono>

#include "lockstep/lockstep.h"

int main(int count, char** arguments) {
  using namespace lockstep;
  using Clock = std::chrono::steady_clock;
  if (count != 5) {
    fmt::print(stderr, "usage: loader_speed FOLDER SIDE CACHE_MIB SECONDS\n");
    return 2;
  }
  const auto seconds_since = [](Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  const Group world = init();
  const int64_t side = std::stoi(arguments[2]);
  const data::Transform small = {.crop = data::Crop::Random, .size = side, .padding = 4, .flip = true};
  const data::Transform photo = {.crop = data::Crop::RandomResized, .size = side, .flip = true};

  auto start = Clock::now();
  const data::Splits splits =
      data::open(arguments[1], {.normalization = {{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}},
                                .train = side <= 64 ? small : photo,
                                .valid = {.resize = side, .size = side},
                                .cache_bytes = std::stoll(arguments[3]) << 20});
  const double opening = seconds_since(start);
  const Loader loader(world, splits.train, {.batch_size = 64});
  start = Clock::now();
  int64_t images = 0;
  while (seconds_since(start) < std::stod(arguments[4])) {
    for (const data::Batch& batch : loader) images += batch.inputs.size(0);
  }
  fmt::print("{{\"images_per_second\": {}, \"open_s\": {}}}\n", images / seconds_since(start), opening);
}
