// An event file is a sequence of TFRecords, each of which holds a protocol buffer of the type Event. So few
// fields are needed that they are encoded here, and no protobuf library can clash with LibTorch's own.

#include "journal/tensorboard.h"

#include <fmt/format.h>

#include <bit>

namespace lockstep::journal {
namespace {

static_assert(std::endian::native == std::endian::little);

// Field numbers, from TensorBoard's event.proto and summary.proto.
constexpr int kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7;
constexpr int kSummaryValue = 1, kTag = 1, kSimpleValue = 2;
constexpr int kStatus = 1, kStarted = 1;

std::string raw(auto number) { return {reinterpret_cast<const char*>(&number), sizeof number}; }

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string field(int number, double value) { return varint(number << 3 | 1) + raw(value); }
std::string field(int number, float value) { return varint(number << 3 | 5) + raw(value); }
std::string field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

// The bytes, and their masked CRC-32C.
std::string guarded(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const uint8_t byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82f63b78;
  }
  return bytes + raw(std::rotr(~crc, 15) + 0xa282ead8);
}

std::string record(double time, int64_t step, const std::string& what) {
  const std::string event = field(kWallTime, time) + field(kStep, step) + what;
  return guarded(raw(uint64_t{event.size()})) + guarded(event);
}

}  // namespace

EventFile::EventFile(const std::filesystem::path& folder, const Start& start)
    : file_(folder / fmt::format("events.out.tfevents.{:.6f}.lockstep", start.time)) {
  file_.append(record(start.time, 0, field(kFileVersion, "brain.Event:2")) +
               record(start.time, start.step + 1, field(kSessionLog, field(kStatus, int64_t{kStarted}))));
}

void EventFile::add(const Entry& entry) const {
  std::string summary;
  for (const auto& [name, value] : entry.figures)
    summary += field(kSummaryValue, field(kTag, name) + field(kSimpleValue, static_cast<float>(value)));
  file_.append(record(entry.time, entry.step, field(kSummary, summary)));
}

}  // namespace lockstep::journal
