#pragma once

#include <cstdio>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/pixels.h"

namespace lockstep::data {

/// Has read one file's header. Sizes and areas are those of the stored rows. Errors are InputErrors.
struct Decoder {
  virtual ~Decoder() = default;
  /// Shrinks `size` where the format makes that cheap, keeping the shorter side at `least_side` or more.
  virtual void reduce(int /*least_side*/) {}
  /// RGB from the corner of `area`, held in `buffer`. It works once.
  virtual Pixels decode(Rect area, std::vector<uint8_t>& buffer) = 0;

  Size size;
  /// A TIFF structure, or empty.
  std::span<const uint8_t> exif;
};

std::unique_ptr<Decoder> open_jpeg(std::FILE* file);
std::unique_ptr<Decoder> open_png(std::FILE* file);

/// A JPEG or PNG file, told apart by content, as upright RGB. Every error is an InputError that names it.
class ImageFile {
 public:
  /// Reads the header. With a `least_side` above 0, a much larger image may come smaller than it is stored.
  ImageFile(std::string path, int least_side);

  Size size() const;
  /// The pixels of `area` are those of the whole image, but the rest may go unread. It works once.
  Pixels decode(Rect area, std::vector<uint8_t>& buffer);

 private:
  void read_header(int least_side);
  [[noreturn]] void refuse(std::string_view why) const;

  std::string path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::unique_ptr<Decoder> decoder_;
  // What makes the stored rows upright: mirroring them, and then swapping the axes.
  bool mirror_x_ = false, mirror_y_ = false, transpose_ = false;
};

/// What a quick look at a file finds.
struct Inspection {
  enum Verdict : uint8_t { Sound, OtherFormat, Damaged };
  uint64_t bytes = 0;
  Verdict verdict = Sound;
};

/// Reads a file's first and last bytes, and decodes it only if those are unusual.
Inspection inspect(const std::string& path);
/// The error of decoding the whole file, or nothing.
std::string damage_of(const std::string& path);

}  // namespace lockstep::data
