#include <algorithm>
#include <cstring>

#include "data/image_file.h"
#include "lockstep/error.h"

// jpeglib.h needs FILE, and jerror.h needs jpeglib.h.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace lockstep::data {
namespace {

constexpr int kExifMarker = JPEG_APP0 + 1;
constexpr std::string_view kExifPrefix("Exif\0\0", 6);
constexpr int kMostReduction = 8;
// Colour is interpolated from neighbours, so the edge of a cropped decoding differs from a whole one.
constexpr int kMargin = 8;
// Encoders write about ten, and each costs a pass over the whole image.
constexpr int kMostScans = 500;

[[noreturn]] void fail(j_common_ptr info) {
  char message[JMSG_LENGTH_MAX];
  info->err->format_message(info, message);
  throw InputError(message);
}

// After these warnings libjpeg would make pixels up. The others concern quirks that real cameras have.
void warn(j_common_ptr info, int level) {
  const int code = info->err->msg_code;
  if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
                    code == JWRN_MUST_RESYNC))
    fail(info);
}

void limit_scans(j_common_ptr info) {
  if (reinterpret_cast<j_decompress_ptr>(info)->input_scan_number > kMostScans)
    throw InputError("it has more than " + std::to_string(kMostScans) + " scans");
}

// Photoshop set the custom that CMYK is stored inverted.
void cmyk_to_rgb(const uint8_t* from, uint8_t* to, size_t count) {
  for (size_t i = 0; i < count; ++i, from += 4) {
    for (int channel = 0; channel < kRgb; ++channel) *to++ = (from[channel] * from[3] + 127) / 255;
  }
}

class Jpeg final : public Decoder {
 public:
  Jpeg() {
    info_.err = jpeg_std_error(&errors_);
    errors_.error_exit = fail;
    errors_.emit_message = warn;
    jpeg_create_decompress(&info_);
    info_.progress = &progress_;
  }
  Jpeg(const Jpeg&) = delete;
  Jpeg& operator=(const Jpeg&) = delete;
  ~Jpeg() override { jpeg_destroy_decompress(&info_); }

  void read_header(std::FILE* file) {
    jpeg_stdio_src(&info_, file);
    jpeg_save_markers(&info_, kExifMarker, UINT16_MAX);
    jpeg_read_header(&info_, TRUE);
    if (info_.out_color_space != JCS_CMYK) info_.out_color_space = JCS_RGB;
    size = {static_cast<int>(info_.image_width), static_cast<int>(info_.image_height)};
    for (auto* marker = info_.marker_list; marker != nullptr && exif.empty(); marker = marker->next) {
      if (std::string_view(reinterpret_cast<char*>(marker->data), marker->data_length)
              .starts_with(kExifPrefix))
        exif = std::span(marker->data, marker->data_length).subspan(kExifPrefix.size());
    }
  }

  void reduce(int least_side) override {
    int factor = kMostReduction;
    while (factor > 1 && std::min(size.width, size.height) / factor < least_side) factor /= 2;
    if (factor == 1) return;
    info_.scale_num = 1;
    info_.scale_denom = factor;
    jpeg_calc_output_dimensions(&info_);
    size = {static_cast<int>(info_.output_width), static_cast<int>(info_.output_height)};
  }

  Pixels decode(Rect area, std::vector<uint8_t>& buffer) override {
    jpeg_start_decompress(&info_);
    JDIMENSION left = std::max(0, area.x - kMargin);
    JDIMENSION width = std::min(size.width, area.x + area.width + kMargin) - left;
    jpeg_crop_scanline(&info_, &left, &width);
    if (area.y > 0) jpeg_skip_scanlines(&info_, area.y);

    const ptrdiff_t stride = ptrdiff_t{width} * kRgb;
    buffer.resize(std::max<size_t>(buffer.size(), stride * area.height));
    std::vector<uint8_t> cmyk(info_.out_color_space == JCS_CMYK ? width * 4 : 0);
    for (int y = 0; y < area.height; ++y) {
      JSAMPROW row = cmyk.empty() ? &buffer[y * stride] : cmyk.data();
      jpeg_read_scanlines(&info_, &row, 1);
      if (!cmyk.empty()) cmyk_to_rgb(row, &buffer[y * stride], width);
    }
    return Pixels{buffer.data(), stride}.from(area.x - left, 0);
  }

 private:
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{.progress_monitor = limit_scans};
  jpeg_decompress_struct info_{};
};

}  // namespace

std::unique_ptr<Decoder> open_jpeg(std::FILE* file) {
  auto jpeg = std::make_unique<Jpeg>();
  jpeg->read_header(file);
  return jpeg;
}

}  // namespace lockstep::data
