#include "compute/regions.h"

#include <limits>
#include <set>

namespace lockstep::compute {
namespace {

std::vector<int64_t> taps_of(const std::vector<Zone>& zones) {
  std::set<int64_t> taps;
  for (const Zone& zone : zones)
    for (const Contact& contact : zone.contacts) taps.insert(contact.tap);
  return {taps.begin(), taps.end()};
}

int64_t position_of(int64_t tap, const std::vector<int64_t>& taps) {
  return std::ranges::lower_bound(taps, tap) - taps.begin();
}

}  // namespace

std::vector<Zone> zones_of(const Window& window, bool backward) {
  const auto [in, out, taps, stride, padding, dilation] = window;
  const int64_t phases = backward ? stride : 1;
  std::vector<Zone> zones;
  std::vector<Contact> contacts;
  for (int64_t phase = 0; phase < phases; ++phase) {
    for (int64_t target = phase; target < (backward ? in : out); target += phases) {
      contacts.clear();
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t shift = tap * dilation - padding;
        if (backward && (target - shift) % stride != 0) continue;
        const int64_t source = backward ? (target - shift) / stride : target * stride + shift;
        if (source >= 0 && source < (backward ? out : in)) contacts.push_back({tap, source});
      }
      if (target > phase &&
          std::ranges::equal(contacts, zones.back().contacts, {}, &Contact::tap, &Contact::tap)) {
        ++zones.back().count;
        continue;
      }
      const int64_t source = contacts.empty() ? 0 : contacts[0].source;
      for (Contact& contact : contacts) contact.source -= source;
      zones.push_back({1, target, phases, source, backward ? 1 : stride, contacts});
    }
  }
  return zones;
}

Regions::Regions(const Window& rows, const Window& columns, bool backward, int64_t source_channels,
                 int64_t target_channels) {
  const std::vector<Zone> down = zones_of(rows, backward), across = zones_of(columns, backward);
  const std::vector<int64_t> row_taps = taps_of(down), column_taps = taps_of(across);
  for (const int64_t row : row_taps)
    for (const int64_t column : column_taps) taps.push_back(row * columns.taps + column);

  const int64_t source_row = (backward ? columns.out : columns.in) * source_channels;
  const int64_t target_row = (backward ? columns.in : columns.out) * target_channels;
  const int64_t sources = (backward ? rows.out : rows.in) * source_row;
  const int64_t targets = (backward ? rows.in : rows.out) * target_row;
  const Region::Side samples = {std::numeric_limits<int64_t>::max(), sources, targets};
  for (const Zone& y : down) {
    for (const Zone& x : across) {
      Region region = {{samples,
                        {y.count, y.source_step * source_row, y.target_step * target_row},
                        {x.count, x.source_step * source_channels, x.target_step * target_channels}},
                       y.source * source_row + x.source * source_channels,
                       y.target * target_row + x.target * target_channels,
                       y.count * x.count};
      std::ranges::stable_partition(region.sides, [](const Region::Side& side) { return side.count == 1; });
      for (const Contact& row : y.contacts) {
        for (const Contact& column : x.contacts) {
          region.contacts.push_back({position_of(row.tap * columns.taps + column.tap, taps),
                                     row.source * source_row + column.source * source_channels});
        }
      }
      largest = std::max(largest, region.pixels_per_sample);
      contacts += region.pixels_per_sample * std::ssize(region.contacts);
      all.push_back(std::move(region));
    }
  }
}

}  // namespace lockstep::compute
