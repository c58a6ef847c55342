#include <png.h>

#include <cstring>

#include "data/image_file.h"
#include "lockstep/error.h"

namespace lockstep::data {
namespace {

[[noreturn]] void fail(png_structp /*png*/, const char* message) {
  throw InputError(std::strcmp(message, "Read Error") == 0 ? "it is truncated" : message);
}

class Png final : public Decoder {
 public:
  Png() {
    if (info_ == nullptr) throw std::bad_alloc();
  }
  Png(const Png&) = delete;
  Png& operator=(const Png&) = delete;
  ~Png() override { png_destroy_read_struct(&png_, &info_, nullptr); }

  void read_header(std::FILE* file) {
    png_init_io(png_, file);
    png_read_info(png_, info_);
    size = {static_cast<int>(png_get_image_width(png_, info_)),
            static_cast<int>(png_get_image_height(png_, info_))};
    png_uint_32 length = 0;
    if (png_bytep bytes = nullptr; png_get_eXIf_1(png_, info_, &length, &bytes) != 0) exif = {bytes, length};
  }

  // Alpha is dropped, as PIL and torchvision drop it.
  Pixels decode(Rect area, std::vector<uint8_t>& buffer) override {
    png_set_expand(png_);
    png_set_scale_16(png_);
    png_set_strip_alpha(png_);
    png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    const ptrdiff_t stride = png_get_rowbytes(png_, info_);
    buffer.resize(std::max<size_t>(buffer.size(), stride * size.height));
    for (int pass = 0; pass < passes; ++pass) {
      for (int y = 0; y < size.height; ++y) png_read_row(png_, &buffer[y * stride], nullptr);
    }
    return Pixels{buffer.data(), stride}.from(area.x, area.y);
  }

 private:
  png_structp png_ =
      png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, fail, [](png_structp, const char*) {});
  png_infop info_ = png_create_info_struct(png_);
};

}  // namespace

std::unique_ptr<Decoder> open_png(std::FILE* file) {
  auto png = std::make_unique<Png>();
  png->read_header(file);
  return png;
}

}  // namespace lockstep::data
