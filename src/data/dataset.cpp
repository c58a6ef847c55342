#include <ATen/ATen.h>
#include <fmt/format.h>

#include <fcntl.h>

#include "data/formats.h"
#include "data/on_device.h"
#include "device/streams.h"
#include "support/descriptor.h"

namespace lockstep::data {
namespace {

int64_t common_size(const at::Tensor& inputs, const at::Tensor& targets) {
  if (inputs.dim() == 0 || targets.dim() == 0 || inputs.size(0) != targets.size(0)) {
    throw InputError(c10::str("inputs of shape ", inputs.sizes(), " and targets of shape ", targets.sizes(),
                              " do not have the same number of samples"));
  }
  return inputs.size(0);
}

at::Tensor rows(const at::Tensor& tensor, at::IntArrayRef indices) {
  return tensor.index_select(0, device::upload(at::tensor(indices), tensor.device()));
}

// Runs of `context` + 1 bytes, each starting on the last byte of the one before.
Dataset text_runs(const std::shared_ptr<Descriptor>& file, const std::string& name, int64_t start,
                  int64_t count, int64_t context) {
  return {count, [=](at::IntArrayRef indices) {
            const int64_t length = context + 1;
            const at::Tensor bytes = at::empty({std::ssize(indices), length}, at::kByte);
            for (int64_t i = 0; i < std::ssize(indices); ++i) {
              const auto got = pread(file->get(), bytes.data_ptr<uint8_t>() + i * length, length,
                                     start + indices[i] * context);
              if (checked(got, "read " + name) != length) throw InputError(name + " has become shorter");
            }
            return Batch{bytes.narrow(1, 0, context).to(at::kLong),
                         bytes.narrow(1, 1, context).to(at::kLong)};
          }};
}

// Covers all of a file up to 64 MiB, and that much of a larger one, evenly spread.
std::string sampled_checksum(const Descriptor& file, int64_t bytes) {
  constexpr int64_t kBlocks = 1024, kBlockBytes = 64 << 10;
  std::vector<Bytef> block(kBlockBytes);
  uLong checksum = 0;
  for (int64_t at = 0; at < bytes; at += std::max(kBlockBytes, bytes / kBlocks))
    checksum = crc32_z(checksum, block.data(),
                       checked(pread(file.get(), block.data(), kBlockBytes, at), "read the text"));
  return fmt::format("{:08x}-{}", checksum, bytes);
}

}  // namespace

Batch stack(const std::vector<Batch>& samples) {
  std::vector<at::Tensor> inputs, targets;
  for (const Batch& sample : samples) {
    inputs.push_back(sample.inputs);
    targets.push_back(sample.targets);
  }
  return {at::stack(inputs), at::stack(targets)};
}

Dataset::Dataset(int64_t size, Gather gather)
    : Dataset(size,
              [gather = std::move(gather)](at::IntArrayRef indices, uint64_t) { return gather(indices); }) {}

Dataset Dataset::with_prefetch() const {
  Dataset copy = *this;
  copy.prefetch_ = true;
  return copy;
}

Dataset::Dataset(const at::Tensor& inputs, const at::Tensor& targets)
    : Dataset(common_size(inputs, targets),
              [=](at::IntArrayRef indices) { return Batch{rows(inputs, indices), rows(targets, indices)}; }) {
  move_ = [=](at::Device device) {
    const bool fits = inputs.device() == device || fits_on(device, inputs.nbytes() + targets.nbytes());
    return fits ? std::optional(Dataset(inputs.to(device), targets.to(device))) : std::nullopt;
  };
}

Dataset Dataset::with_move(Move move) const {
  Dataset copy = *this;
  copy.move_ = std::move(move);
  return copy;
}

Dataset Dataset::from_examples(std::optional<size_t> size,
                               const std::function<Batch(const std::vector<size_t>&)>& fetch) {
  if (!size) throw InputError("a data set must know its size to be divided among ranks");
  return {static_cast<int64_t>(*size), [fetch](at::IntArrayRef indices) {
            if (!indices.empty()) return fetch({indices.begin(), indices.end()});
            const Batch first = fetch({0});
            return Batch{first.inputs.narrow(0, 0, 0), first.targets.narrow(0, 0, 0)};
          }};
}

Batch Dataset::gather(at::IntArrayRef indices, uint64_t key) const {
  for (const int64_t index : indices) {
    if (index >= 0 && index < size_) continue;
    throw InputError(fmt::format("there is no sample {} in a data set of {}", index, size_));
  }
  return gather_(indices, key);
}

Splits open_text(const std::filesystem::path& file, int64_t context) {
  if (context < 1 || context > INT32_MAX)
    throw InputError(fmt::format("a context of {} bytes cannot work", context));
  const std::string name = file;
  std::error_code error;
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(file, error));
  const auto text = std::make_shared<Descriptor>(error ? -1 : ::open(name.c_str(), O_RDONLY | O_CLOEXEC));
  if (!*text)
    throw InputError(fmt::format("cannot read the text file {}: {}", name,
                                 error ? error.message() : std::strerror(errno)));
  // The two splits share no byte, so each needs one beyond its runs.
  const int64_t runs = (bytes - 2) / context, valid = std::max<int64_t>(1, runs / 10), train = runs - valid;
  if (train < 1)
    throw InputError(
        fmt::format("{} has {} bytes, but training needs {} or more", name, bytes, 2 * context + 2));
  return {.train = text_runs(text, name, 0, train, context),
          .valid = text_runs(text, name, train * context + 1, valid, context),
          .classes = 256,
          .shape = {context},
          .fingerprint = sampled_checksum(*text, bytes),
          .notes = {fmt::format("Holding out the last {} of {} bytes for validation",
                                bytes - train * context - 1, bytes)}};
}

}  // namespace lockstep::data
