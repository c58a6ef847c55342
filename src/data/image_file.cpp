#include "data/image_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "lockstep/error.h"
#include "support/descriptor.h"

namespace lockstep::data {
namespace {

// A 200-megapixel photo fits.
constexpr size_t kMostPixels = size_t{1} << 28;
// One bit a pixel at deflate's best. Huffman-coded JPEG stays far below that.
constexpr size_t kMostPixelsPerByte = 8 * 1032;

// From 1 to 8. Like any viewer, this takes damaged EXIF data for upright.
int exif_orientation(std::span<const uint8_t> tiff) {
  constexpr size_t kEntryBytes = 12, kOrientationTag = 0x112;
  const auto number = [&](size_t at, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; i < bytes && at + bytes <= tiff.size(); ++i)
      value = value << 8 | tiff[at + (tiff[0] == 'M' ? i : bytes - 1 - i)];
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + i * kEntryBytes;
    if (number(entry, 2) != kOrientationTag) continue;
    const size_t value = number(entry + 8, 2);
    return value >= 1 && value <= 8 ? value : 1;
  }
  return 1;
}

// Pictures from the web are often named .jpg whatever they are: GIF, BMP, WebP, TIFF, Photoshop, HEIC or
// AVIF.
bool starts_another_format(std::string_view start) {
  using namespace std::string_view_literals;
  constexpr std::pair<size_t, std::string_view> kMarks[] = {
      {0, "GIF8"}, {0, "BM"}, {8, "WEBP"}, {0, "II*\0"sv}, {0, "MM\0*"sv}, {0, "8BPS"}, {4, "ftyp"}};
  return std::ranges::any_of(kMarks, [&](const auto& mark) {
    return start.size() > mark.first && start.substr(mark.first).starts_with(mark.second);
  });
}

}  // namespace

ImageFile::ImageFile(std::string path, int least_side)
    : path_(std::move(path)), file_(std::fopen(path_.c_str(), "rbe"), std::fclose) {
  if (!file_) refuse(std::strerror(errno));
  try {
    read_header(least_side);
  } catch (const InputError& error) {
    refuse(error.what());
  }
}

void ImageFile::read_header(int least_side) {
  const int first = std::ungetc(std::getc(file_.get()), file_.get());
  if (std::ferror(file_.get()) != 0) throw InputError(std::strerror(errno));
  if (first == EOF) throw InputError("it is empty");
  if (first != 0xff && first != 0x89) throw InputError("it is neither JPEG nor PNG");
  decoder_ = first == 0xff ? open_jpeg(file_.get()) : open_png(file_.get());

  struct stat status{};
  fstat(fileno(file_.get()), &status);
  const Size claimed = decoder_->size;
  if (claimed.area() > std::min(kMostPixels, status.st_size * kMostPixelsPerByte)) {
    throw InputError(
        fmt::format("it claims {} x {} pixels, which is more than {}", claimed.width, claimed.height,
                    claimed.area() > kMostPixels ? fmt::format("the limit of {}", kMostPixels)
                                                 : fmt::format("{} bytes can hold", status.st_size)));
  }
  if (least_side > 0) decoder_->reduce(least_side);
  const int turn = exif_orientation(decoder_->exif);
  mirror_x_ = turn == 2 || turn == 3 || turn == 7 || turn == 8;
  mirror_y_ = turn == 3 || turn == 4 || turn == 6 || turn == 7;
  transpose_ = turn >= 5;
}

Size ImageFile::size() const {
  const Size stored = decoder_->size;
  return transpose_ ? Size{stored.height, stored.width} : stored;
}

Pixels ImageFile::decode(Rect area, std::vector<uint8_t>& buffer) try {
  if (!mirror_x_ && !mirror_y_ && !transpose_) return decoder_->decode(area, buffer);

  Rect part = transpose_ ? Rect{area.y, area.x, area.height, area.width} : area;
  if (mirror_x_) part.x = decoder_->size.width - part.x - part.width;
  if (mirror_y_) part.y = decoder_->size.height - part.y - part.height;
  std::vector<uint8_t> stored;
  const Pixels corner =
      decoder_->decode(part, stored).from(mirror_x_ ? part.width - 1 : 0, mirror_y_ ? part.height - 1 : 0);
  ptrdiff_t right = mirror_x_ ? -kRgb : kRgb, down = mirror_y_ ? -corner.stride : corner.stride;
  if (transpose_) std::swap(right, down);

  buffer.resize(Size{area.width, area.height}.area() * kRgb);
  uint8_t* to = buffer.data();
  for (int y = 0; y < area.height; ++y) {
    for (int x = 0; x < area.width; ++x, to += kRgb)
      std::memcpy(to, corner.data + y * down + x * right, kRgb);
  }
  return {buffer.data(), ptrdiff_t{area.width} * kRgb};
} catch (const InputError& error) {
  refuse(error.what());
}

void ImageFile::refuse(std::string_view why) const {
  throw InputError(fmt::format("cannot read the image {}: {}", path_, why));
}

Inspection inspect(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat status{};
  if (fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) return {.verdict = Inspection::Damaged};
  char buffer[64];
  const auto read_at = [&](off_t at) {
    return std::string_view(buffer, std::max<ssize_t>(0, pread(file.get(), buffer, sizeof buffer, at)));
  };
  const auto bytes = static_cast<uint64_t>(status.st_size);
  const std::string_view start = read_at(0);
  if (starts_another_format(start)) return {bytes, Inspection::OtherFormat};
  const char* end_mark = start.starts_with("\xff\xd8")  ? "\xff\xd9"
                         : start.starts_with("\x89PNG") ? "IEND"
                                                        : nullptr;
  // Some cameras put more after the end.
  const bool has_end =
      end_mark != nullptr && read_at(bytes - start.size()).find(end_mark) != std::string_view::npos;
  return {bytes, has_end || damage_of(path).empty() ? Inspection::Sound : Inspection::Damaged};
}

std::string damage_of(const std::string& path) try {
  if (std::error_code missing; std::filesystem::is_other(path, missing))
    return path + " is not a regular file";
  ImageFile file(path, 1);
  std::vector<uint8_t> buffer;
  file.decode({0, 0, file.size().width, file.size().height}, buffer);
  return "";
} catch (const InputError& error) {
  return error.what();
}

}  // namespace lockstep::data
