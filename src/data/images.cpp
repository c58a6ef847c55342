// Data sets of images. Whether they lie in a tensor, in the cache or in files, one renderer makes their
// batches, so the three give the same bits.

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <atomic>

#include "data/formats.h"
#include "data/image_file.h"
#include "data/listing.h"
#include "data/on_device.h"

namespace lockstep::data {
namespace {

// Waking threads costs about as much as rendering this many values.
constexpr int64_t kLeastParallelValues = 100'000;

using Draw = std::function<void(int64_t index, uint64_t key, float* out)>;

Dataset drawn(const at::Tensor& targets, int64_t count, int64_t channels, Size size, bool is_slow,
              const Draw& draw) {
  if (targets.dim() == 0 || targets.size(0) != count)
    throw InputError(c10::str(count, " images and targets of shape ", targets.sizes(),
                              " do not have the same number of samples"));
  return {count, [=](at::IntArrayRef indices, uint64_t key) {
            const at::Tensor inputs = at::empty({std::ssize(indices), channels, size.height, size.width},
                                                at::kFloat, at::MemoryFormat::ChannelsLast);
            auto* out = inputs.data_ptr<float>();
            const auto one = [&](int64_t i) { draw(indices[i], key + i, out + i * size.area() * channels); };
            if (is_slow || inputs.numel() >= kLeastParallelValues) {
              parallel_each(std::ssize(indices), one);
            } else {
              for (int64_t i = 0; i < std::ssize(indices); ++i) one(i);
            }
            return Batch{inputs,
                         targets.index_select(
                             0, at::tensor(indices, at::TensorOptions(at::kLong).device(targets.device())))};
          }};
}

void render_whole(const Renderer& renderer, Pixels image, Size size, uint64_t key, float* out) {
  renderer.render(size, key, [&](Rect area) { return image.from(area.x, area.y); }, out);
}

void require_size(Size own, Size common, const std::string& path) {
  if (own == common) return;
  throw InputError(fmt::format(
      "{} comes to {} x {} pixels, but the first image to {} x {}: images of several sizes need a crop", path,
      own.width, own.height, common.width, common.height));
}

// The decoded images of one split, end to end in the host's shared memory.
class Cache {
 public:
  // Reads headers, but stops once the images need more than `limit` bytes.
  Cache(const LabelledFiles& files, const Transform& transform, int64_t limit, Host& host)
      : files_(files), transform_(transform), table_(host.allocate({std::ssize(files.paths), sizeof(Size)})) {
    const at::Tensor shared_total = host.allocate({sizeof(int64_t)});
    const std::atomic_ref total(*static_cast<int64_t*>(shared_total.data_ptr()));
    host.for_each(std::ssize(files.paths), [&](int64_t i) {
      if (total > limit) return;
      sizes(table_)[i] = ImageFile(files.paths[i], least_side(transform)).size();
      total += sizes(table_)[i].area() * kRgb;
    });
    bytes_ = total;
  }

  int64_t bytes() const { return bytes_; }

  Dataset fill(const Normalization& normalization, Host& host) const {
    const Renderer renderer(transform_, normalization, kRgb);
    const int64_t count = std::ssize(files_.paths);
    const Size size = renderer.output_size(sizes(table_)[0]);
    std::vector<size_t> offsets = {0};
    for (int64_t i = 0; i < count; ++i) {
      require_size(renderer.output_size(sizes(table_)[i]), size, files_.paths[i]);
      offsets.push_back(offsets.back() + sizes(table_)[i].area() * kRgb);
    }
    const at::Tensor pixels = host.allocate({bytes_});
    auto* start = pixels.data_ptr<uint8_t>();
    host.for_each(count, [&](int64_t i) { decode(files_.paths[i], sizes(table_)[i], start + offsets[i]); });
    const at::Tensor labels = at::tensor(files_.labels);
    const Size first = sizes(table_)[0];
    const bool are_alike = std::count(sizes(table_), sizes(table_) + count, first) == count;
    return drawn(labels, count, renderer.channels(), size, false,
                 [renderer, pixels, start, offsets, table = table_](int64_t index, uint64_t key, float* out) {
                   const Size own = sizes(table)[index];
                   render_whole(renderer, {start + offsets[index], ptrdiff_t{own.width} * kRgb}, own, key,
                                out);
                 })
        .with_move([=](at::Device device) {
          return are_alike ? images_on(device, renderer, pixels, first, labels) : std::nullopt;
        });
  }

 private:
  static Size* sizes(const at::Tensor& table) { return static_cast<Size*>(table.data_ptr()); }

  void decode(const std::string& path, Size size, uint8_t* to) const {
    ImageFile file(path, least_side(transform_));
    if (file.size() != size) throw InputError(path + " changed while it was being read");
    std::vector<uint8_t> buffer;
    std::memcpy(to, file.decode({0, 0, size.width, size.height}, buffer).data, size.area() * kRgb);
  }

  const LabelledFiles& files_;
  Transform transform_;
  at::Tensor table_;
  int64_t bytes_ = 0;
};

}  // namespace

Dataset Dataset::images(const at::Tensor& pixels, const at::Tensor& targets,
                        const Normalization& normalization, const Transform& transform) {
  if (pixels.dim() != 4 || pixels.scalar_type() != at::kByte || !pixels.is_cpu() ||
      c10::multiply_integers(pixels.sizes().slice(1)) == 0) {
    throw InputError(c10::str("images must be CPU bytes shaped [samples, channels, height, width], not a ",
                              pixels.toString(), pixels.sizes()));
  }
  const int channels = pixels.size(1);
  const Size size = {static_cast<int>(pixels.size(3)), static_cast<int>(pixels.size(2))};
  const Renderer renderer(transform, normalization, channels);
  const at::Tensor interleaved = pixels.permute({0, 2, 3, 1}).contiguous();
  return drawn(targets, pixels.size(0), renderer.channels(), renderer.output_size(size), false,
               [=](int64_t index, uint64_t key, float* out) {
                 const uint8_t* image =
                     interleaved.const_data_ptr<uint8_t>() + index * size.area() * channels;
                 render_whole(renderer, {image, ptrdiff_t{size.width} * channels, channels}, size, key, out);
               })
      .with_move([=](at::Device device) { return images_on(device, renderer, interleaved, size, targets); });
}

Dataset Dataset::image_files(std::vector<std::string> paths, const at::Tensor& targets,
                             const Normalization& normalization, const Transform& transform) {
  if (paths.empty()) throw InputError("the data set has no samples");
  const Renderer renderer(transform, normalization, kRgb);
  const Size size = renderer.output_size(ImageFile(paths[0], 0).size());
  const auto files = std::make_shared<const std::vector<std::string>>(std::move(paths));
  const auto draw = [=](int64_t index, uint64_t key, float* out) {
    ImageFile file((*files)[index], least_side(transform));
    require_size(renderer.output_size(file.size()), size, (*files)[index]);
    thread_local std::vector<uint8_t> buffer;
    renderer.render(file.size(), key, [&](Rect area) { return file.decode(area, buffer); }, out);
  };
  return drawn(targets, std::ssize(*files), renderer.channels(), size, true, draw).with_prefetch();
}

Splits open_image_folder(const std::filesystem::path& folder, const OpenOptions& options, Host& host) {
  const auto& trained = options.trained_on;
  const Inspector inspector = [&](const Names& paths) {
    const at::Tensor table = host.allocate({std::ssize(paths), sizeof(Inspection)});
    auto* findings = static_cast<Inspection*>(table.data_ptr());
    host.for_each(std::ssize(paths), [&](int64_t i) { findings[i] = inspect(paths[i]); });
    return std::vector(findings, findings + paths.size());
  };
  Listing listing = trained
                        ? list_for_evaluation(folder, trained->class_names, trained->fingerprint, inspector)
                        : list_for_training(folder, inspector);
  const int64_t classes = std::ssize(listing.class_names);
  // Without names, only their order can match folders to a model's classes.
  const bool must_match = trained && trained->class_names.empty();
  if (options.classes && (must_match ? classes != *options.classes : classes > *options.classes))
    throw InputError(
        fmt::format("{} has {} classes, but the model has {}", folder.string(), classes, *options.classes));

  // The host's ranks must come to one decision.
  const int64_t limit =
      std::stoll(host.share(std::to_string(options.cache_bytes.value_or(default_cache_bytes()))));
  int64_t room = limit;
  const auto dataset = [&](const LabelledFiles& files, const Transform& transform, std::string_view name) {
    if (const Cache cache(files, transform, room, host); cache.bytes() <= room) {
      room -= cache.bytes();
      return cache.fill(options.normalization, host);
    }
    if (limit > 0)
      listing.notes.push_back(
          fmt::format("The {} images do not fit the cache of {} MiB, so each epoch decodes them anew", name,
                      limit >> 20));
    return Dataset::image_files(files.paths, at::tensor(files.labels), options.normalization, transform);
  };
  return {.train = trained ? Dataset() : dataset(listing.train, options.train, "training"),
          .valid = dataset(listing.valid, options.valid, "validation"),
          .classes = options.classes.value_or(classes),
          .class_names = listing.class_names,
          .fingerprint = listing.fingerprint,
          .notes = listing.notes};
}

}  // namespace lockstep::data
