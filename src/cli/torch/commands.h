#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

// Only main.cpp parses flags, since CLI11 is slow to compile.
namespace lockstep::cli {

struct DataFlags {
  std::filesystem::path data;
  std::optional<int64_t> image_size, cache_mib;
};

struct LayoutFlags {
  std::string device = "auto";
  std::string shard = "optimizer";
  std::optional<int> shards;
  int stages = 1;
  std::vector<int> split;
  std::optional<int> micro_batches;
  std::string schedule = "1f1b";
  bool recompute = false;
};

struct TrainFlags : DataFlags {
  std::string model;
  std::filesystem::path out;
  int nproc = 1;
  int epochs = 10;
  std::optional<int64_t> batch_size;
  std::optional<double> lr;
  int64_t seed = 0;
  /// In steps, or 0 if not given.
  int64_t checkpoint_every = 0;
  bool resume = false;
  std::string precision = "fp32";
  std::string pretrained;
  bool augment = true;
  LayoutFlags layout;
  bool dry_run = false;
  bool trace = false;
  bool json = false;
};

void train(const TrainFlags& flags);

struct EvalFlags : DataFlags {
  std::string model, weights;
  int nproc = 1;
  std::optional<int64_t> batch_size;
  LayoutFlags layout;
  bool json = false;
};

void eval(const EvalFlags& flags);

struct PredictFlags {
  /// Image files and folders, after a model's name or not.
  std::vector<std::string> arguments;
  std::string weights;
  std::optional<int64_t> image_size;
  int64_t top = 3;
  std::string device = "auto";
  bool json = false;
};

void predict(const PredictFlags& flags);

struct BenchTrainFlags {
  std::vector<std::string> workloads;
  std::filesystem::path data;
  int nproc = 1;
  double seconds = 3;
  std::string precision = "fp32";
  std::optional<int64_t> batch_size;
  LayoutFlags layout;
  bool json = false;
};

void bench_train(const BenchTrainFlags& flags);

struct BenchCollectiveFlags {
  std::string operation;
  std::vector<int64_t> bytes = {4, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20};
  int nproc = 1;
  bool shared = false;
  bool json = false;
};

void bench_collective(const BenchCollectiveFlags& flags);

}  // namespace lockstep::cli
