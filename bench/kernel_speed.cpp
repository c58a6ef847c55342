// Times the compute kernels beside ATen's, on the layers of common models.
// Each run takes another copy of the weights, which so come from memory as they do in a large model.

#include <fmt/format.h>
#include <hwy/targets.h>
#include <malloc.h>
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <regex>

#include "compute/attention.h"
#include "compute/convolution.h"
#include "compute/matmul.h"
#include "compute/pooling.h"

namespace {

using namespace lockstep::compute;
using lockstep::kernels::DType;
using torch::Tensor;

struct Linear {
  const char* name;
  int64_t rows, inputs, outputs;
};

struct Sliding {
  const char* name;
  int64_t batch, height, width, inputs, outputs, taps, stride, padding, groups = 1;

  Window along(int64_t in) const {
    if (in == 1 && width > 1) return {};
    return {in, (in + 2 * padding - taps) / stride + 1, taps, stride, padding};
  }
};

struct Heads {
  const char* name;
  int64_t batch, heads, positions, width;
  bool causal;
};

constexpr Linear kLinears[] = {
    {"mnist-mlp 1", 64, 784, 128},   {"mnist-mlp 2", 64, 128, 10},   {"mnist-cnn fc", 16, 4608, 128},
    {"mnist-bn fc", 512, 18432, 10}, {"toy 1", 100000, 10, 10},      {"toy 2", 100000, 10, 5},
    {"gpt qkv", 512, 384, 1152},     {"gpt out", 512, 384, 384},     {"gpt up", 512, 384, 1536},
    {"gpt down", 512, 1536, 384},    {"gpt head", 512, 384, 8192},   {"vit up", 1576, 768, 3072},
    {"lstm gates", 32, 512, 2048},   {"mlp square", 256, 1024, 1024}};

constexpr Sliding kConvolutions[] = {{"mnist-cnn 1", 16, 28, 28, 1, 32, 3, 1, 0},
                                     {"mnist-cnn 2", 16, 26, 26, 32, 32, 3, 1, 0},
                                     {"mnist-bn 1", 512, 28, 28, 1, 16, 3, 1, 0},
                                     {"mnist-bn 2", 512, 26, 26, 16, 32, 3, 1, 0},
                                     {"resnet18 stem", 64, 32, 32, 3, 64, 7, 2, 3},
                                     {"resnet18 1", 64, 8, 8, 64, 64, 3, 1, 1},
                                     {"resnet18 2 down", 64, 8, 8, 64, 128, 3, 2, 1},
                                     {"resnet18 2 skip", 64, 8, 8, 64, 128, 1, 2, 0},
                                     {"resnet18 2", 64, 4, 4, 128, 128, 3, 1, 1},
                                     {"resnet18 3 down", 64, 4, 4, 128, 256, 3, 2, 1},
                                     {"resnet18 3", 64, 2, 2, 256, 256, 3, 1, 1},
                                     {"resnet18 4 down", 64, 2, 2, 256, 512, 3, 2, 1},
                                     {"resnet18 4", 64, 1, 1, 512, 512, 3, 1, 1},
                                     {"resnet50 stem", 8, 224, 224, 3, 64, 7, 2, 3},
                                     {"resnet50 1", 8, 56, 56, 64, 64, 3, 1, 1},
                                     {"resnet50 1 widen", 8, 56, 56, 64, 256, 1, 1, 0},
                                     {"resnet50 2 down", 8, 56, 56, 128, 128, 3, 2, 1},
                                     {"resnet50 2", 8, 28, 28, 128, 128, 3, 1, 1},
                                     {"resnet50 3 skip", 8, 28, 28, 512, 1024, 1, 2, 0},
                                     {"resnet50 3", 8, 14, 14, 256, 256, 3, 1, 1},
                                     {"resnet50 3 narrow", 8, 14, 14, 1024, 256, 1, 1, 0},
                                     {"resnet50 4 down", 8, 14, 14, 512, 512, 3, 2, 1},
                                     {"resnet50 4", 8, 7, 7, 512, 512, 3, 1, 1},
                                     {"resnext 2", 8, 28, 28, 256, 256, 3, 1, 1, 32},
                                     {"mobilenet stem", 8, 224, 224, 3, 32, 3, 2, 1},
                                     {"mobilenet widen", 8, 56, 56, 24, 144, 1, 1, 0},
                                     {"mobilenet 2", 8, 56, 56, 144, 144, 3, 1, 1, 144},
                                     {"mobilenet 2 down", 8, 112, 112, 96, 96, 3, 2, 1, 96},
                                     {"mobilenet 5", 8, 14, 14, 576, 576, 3, 1, 1, 576},
                                     {"convnext 2", 8, 28, 28, 192, 192, 7, 1, 3, 192},
                                     {"vit patches", 8, 224, 224, 3, 384, 16, 16, 0},
                                     {"unet 1", 2, 128, 128, 32, 32, 3, 1, 1},
                                     {"unet up", 2, 64, 64, 64, 128, 2, 2, 0},
                                     {"lenet 2", 64, 14, 14, 6, 16, 5, 1, 0},
                                     {"alexnet 2", 8, 27, 27, 64, 192, 5, 1, 2},
                                     {"audio", 16, 1, 1000, 128, 128, 5, 1, 2}};

constexpr Sliding kPoolings[] = {{"mnist-cnn pool", 16, 24, 24, 32, 32, 2, 2, 0},
                                 {"resnet18 pool", 64, 16, 16, 64, 64, 3, 2, 1},
                                 {"resnet50 pool", 8, 112, 112, 64, 64, 3, 2, 1}};

constexpr Heads kAttentions[] = {{"gpt attention", 4, 6, 128, 64, true},
                                 {"vit attention", 8, 6, 197, 64, false},
                                 {"long attention", 1, 4, 2048, 64, true}};

/// The median.
double milliseconds_of(const std::function<void(size_t)>& run) {
  std::vector<double> times;
  double total = 0;
  while (times.size() < 3 || total < 40) {
    const auto start = std::chrono::steady_clock::now();
    run(times.size());
    times.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
    total += times.back();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

struct Bench {
  bool bf16 = false, contiguous = false, alone = false, sliced = false, avx2 = false;
  int threads = 1;

  using Tensors = std::vector<Tensor>;
  static constexpr size_t kNoWeights = -1;

  DType dtype() const { return bf16 ? DType::BFloat16 : DType::Float32; }
  Tensor random(torch::IntArrayRef sizes) const {
    return torch::rand(sizes, bf16 ? torch::kBFloat16 : torch::kFloat);
  }
  Tensor images(int64_t batch, int64_t channels, int64_t height, int64_t width) const {
    return random({batch, height, width, channels}).permute({0, 3, 1, 2});
  }

  void compare(const std::string& name, double operations, const std::unique_ptr<Kernel>& kernel,
               int64_t units, const Tensors& operands, size_t weights,
               const std::function<void(const Tensors&)>& aten) const {
    if (!kernel) return fmt::print("{:36} left to ATen\n", name);
    std::vector<Tensors> copies = {operands};
    // Small weights would stay in the last-level cache.
    const size_t bytes = weights == kNoWeights ? 0 : operands[weights].nbytes();
    while (bytes > 1 << 19 && copies.size() * bytes < 48 << 20)
      copies.emplace_back(operands)[weights] = operands[weights].clone();
    const Tensor room = torch::zeros(kernel->scratch_bytes(), torch::kByte);
    auto* scratch = static_cast<std::byte*>(room.data_ptr());
    std::vector<std::byte*> addresses;
    const double ours = milliseconds_of([&](size_t turn) {
      addresses.clear();
      for (const Tensor& operand : copies[turn % copies.size()])
        addresses.push_back(static_cast<std::byte*>(operand.data_ptr()));
      kernel->prepare(addresses, scratch);
      const int64_t slice = sliced ? kernel->grain() : units;
      for (int64_t first = 0; first < units; first += slice)
        kernel->run(addresses, scratch, first, std::min(slice, units - first));
      kernel->finish(addresses, scratch);
    });
    fmt::print("{:36} {:8.3f} {:8.0f} {:8} {:6}", name, ours, operations / ours / 1e6, room.numel() >> 10,
               kernel->grain());
    if (!alone) {
      const double theirs = milliseconds_of([&](size_t turn) { aten(copies[turn % copies.size()]); });
      fmt::print(" {:8.3f} {:6.1f}", theirs, theirs / ours);
    }
    fmt::print("\n");
  }

  void product(const std::string& name, const Tensors& abc, size_t weights) const {
    const auto strides = [&](int i) { return MatrixStrides{0, abc[i].stride(0), abc[i].stride(1)}; };
    const int64_t m = abc[2].size(0), n = abc[2].size(1), k = abc[0].size(1);
    const auto axis = weights == 2 ? Matmul::Axis::K : Matmul::Axis::M;
    compare(name, 2.0 * m * n * k,
            plan(Matmul{dtype(), 1, m, n, k, strides(0), strides(1), strides(2), false, axis}, threads),
            weights == 2 ? k : m, abc, weights, [](Tensors t) { torch::mm_out(t[2], t[0], t[1]); });
  }

  void linear(const Linear& layer) const {
    const Tensor x = random({layer.rows, layer.inputs}), y = random({layer.rows, layer.outputs});
    const Tensor w = random({layer.outputs, layer.inputs});
    product(fmt::format("{} output", layer.name), {x, w.t(), y.clone()}, 1);
    product(fmt::format("{} input gradient", layer.name), {y, w, x.clone()}, 1);
    product(fmt::format("{} weight gradient", layer.name), {y.t(), x, w}, 2);
  }

  void convolution(const Sliding& layer) const {
    const Window rows = layer.along(layer.height), columns = layer.along(layer.width);
    const Tensor x = images(layer.batch, layer.inputs, rows.in, columns.in);
    const Tensor y = images(layer.batch, layer.outputs, rows.out, columns.out);
    Tensor w = images(layer.outputs, layer.inputs / layer.groups, rows.taps, columns.taps);
    if (contiguous) w = w.contiguous();
    const std::array<int64_t, 2> stride = {rows.stride, columns.stride},
                                 padding = {rows.padding, columns.padding};
    const auto one = [&](const char* name, Convolution::Product product, const Tensors& operands,
                         size_t weights, const std::function<void(const Tensors&)>& aten) {
      const Convolution convolution = {
          product,      dtype(),       layer.batch,
          layer.inputs, layer.outputs, layer.groups,
          rows,         columns,       {w.stride(0), w.stride(1), w.stride(2), w.stride(3)}};
      compare(fmt::format("{} {}", layer.name, name), 2.0 * y.numel() * w[0].numel(),
              plan(convolution, threads), layer.batch, operands, weights, aten);
    };
    const auto backward = [&](const Tensor& weights, bool to_input) {
      torch::convolution_backward(y, x, weights, {}, stride, padding, {1, 1}, false, {0, 0}, layer.groups,
                                  {to_input, !to_input, false});
    };
    using enum Convolution::Product;
    one("output", Output, {x, w, y.clone()}, 1,
        [&](const Tensors& t) { torch::conv2d(x, t[1], {}, stride, padding, 1, layer.groups); });
    if (layer.inputs > 3)
      one("input gradient", InputGradient, {y, w, x.clone()}, 1,
          [&](const Tensors& t) { backward(t[1], true); });
    one("weight gradient", WeightGradient, {y, x, w}, 2, [&](const Tensors& t) { backward(t[2], false); });
  }

  void max_pooling(const Sliding& layer) const {
    const Window side = layer.along(layer.height);
    const Tensor x = images(layer.batch, layer.inputs, side.in, side.in);
    const auto forward = [&] {
      return torch::max_pool2d_with_indices(x, side.taps, side.stride, side.padding);
    };
    const Tensor y = std::get<0>(forward()), indices = std::get<1>(forward());
    const Tensor winners = torch::empty(y.numel(), torch::kByte);
    Pooling pooling = {Pooling::Kind::Max, dtype(), layer.batch, layer.inputs, side, side};
    compare(fmt::format("{} output", layer.name), 0, plan(pooling, threads), layer.batch, {x, y, winners},
            kNoWeights, [&](const Tensors&) { forward(); });
    pooling.kind = Pooling::Kind::MaxGradient;
    compare(fmt::format("{} gradient", layer.name), 0, plan(pooling, threads), layer.batch,
            {y, winners, x.clone()}, kNoWeights, [&](const Tensors&) {
              torch::max_pool2d_with_indices_backward(y, x, side.taps, side.stride, side.padding, 1, false,
                                                      indices);
            });
  }

  void attention(const Heads& layer) const {
    const auto joined = [&] {
      return random({layer.batch, layer.positions, 3, layer.heads, layer.width})
          .permute({2, 0, 3, 1, 4})
          .unbind();
    };
    const Tensors in = joined(), gradients = joined();
    const auto forward = [&] {
      return torch::_scaled_dot_product_flash_attention_for_cpu(in[0], in[1], in[2], 0, layer.causal);
    };
    const Tensor out = std::get<0>(forward()), sums = std::get<1>(forward());
    const auto strides = [](const Tensor& t) { return HeadStrides{t.stride(0), t.stride(1), t.stride(2)}; };
    const HeadStrides wide = strides(in[0]), narrow = strides(out);
    Attention attention = {false,
                           dtype(),
                           layer.batch,
                           layer.heads,
                           layer.positions,
                           layer.positions,
                           layer.width,
                           1 / std::sqrt(static_cast<float>(layer.width)),
                           layer.causal,
                           false,
                           wide,
                           wide,
                           wide,
                           narrow,
                           strides(sums),
                           {},
                           narrow,
                           wide,
                           wide,
                           wide};
    const double operations = 2.0 * out.numel() * layer.positions;
    compare(fmt::format("{} output", layer.name), 2 * operations, plan(attention, threads), layer.batch,
            {in[0], in[1], in[2], out, sums}, kNoWeights, [&](const Tensors&) { forward(); });
    attention.backward = true;
    compare(fmt::format("{} gradients", layer.name), 5 * operations, plan(attention, threads), layer.batch,
            {in[0], in[1], in[2], out, sums, out, gradients[0], gradients[1], gradients[2]}, kNoWeights,
            [&](const Tensors&) {
              torch::_scaled_dot_product_flash_attention_for_cpu_backward(out, in[0], in[1], in[2], out, sums,
                                                                          0, layer.causal);
            });
  }
};

}  // namespace

int main(int argc, char** argv) {
  Bench bench;
  std::string pattern;
  CLI::App app;
  app.add_flag("--bf16", bench.bf16);
  app.add_flag("--contiguous", bench.contiguous, "Weights are contiguous, not channels-last");
  app.add_flag("--alone", bench.alone, "Leave ATen out");
  app.add_flag("--sliced", bench.sliced,
               "Run in slices of the grain, all on the same images or rows, which so stay in the cache");
  app.add_flag("--avx2", bench.avx2, "Keep our kernels from AVX-512");
  app.add_option("--threads", bench.threads)->check(CLI::PositiveNumber);
  app.add_option("pattern", pattern, "Selects layers by name");
  CLI11_PARSE(app, argc, argv);
  if (bench.avx2) hwy::DisableTargets(HWY_AVX3 | HWY_AVX3_DL);

  // ATen allocates its results, and is at its best if that brings no page faults.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
  torch::set_num_threads(bench.threads);
  fmt::print("{:36} {:>8} {:>8} {:>8} {:>6} {:>8} {:>6}\n", "", "ms", "GFLOP/s", "KiB", "grain", "ATen ms",
             "ratio");
  const auto each = [&](const auto& layers, auto method) {
    for (const auto& layer : layers)
      if (std::regex_search(layer.name, std::regex(pattern))) (bench.*method)(layer);
  };
  each(kLinears, &Bench::linear);
  each(kConvolutions, &Bench::convolution);
  each(kPoolings, &Bench::max_pooling);
  each(kAttentions, &Bench::attention);
}
