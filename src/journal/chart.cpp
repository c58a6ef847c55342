#include "journal/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace lockstep::journal {
namespace {

// The plot's edges within a picture of 460 by 250.
constexpr double kLeft = 58, kRight = 440, kTop = 10, kBottom = 214;
// More points than pixels would only make the page heavy, and more dots than this would hide the line.
constexpr size_t kMostPoints = 400, kMostDots = 40;

// A range that starts and ends on round numbers, laid over some pixels.
class Axis {
 public:
  Axis(double least, double most, double from, double to, double finest) : from_(from), to_(to) {
    const double span = std::max({most - least, std::abs(most) * 0.01, 1e-30});
    const double power = std::pow(10, std::floor(std::log10(span / 5)));
    const double ratio = span / 5 / power;
    tick_ = std::max(finest, power * (ratio <= 1 ? 1 : ratio <= 2 ? 2 : ratio <= 5 ? 5 : 10));
    first_ = std::floor(least / tick_);
    count_ = std::max(1.0, std::ceil(most / tick_) - first_);
  }

  double operator()(double value) const { return from_ + (value / tick_ - first_) / count_ * (to_ - from_); }

  std::vector<double> ticks() const {
    std::vector<double> all;
    for (int i = 0; i <= count_; ++i) all.push_back((first_ + i) * tick_);
    return all;
  }

 private:
  double from_, to_, tick_, first_, count_;
};

std::vector<Curve::Point> thinned(const std::vector<Curve::Point>& points) {
  const size_t run = (points.size() + kMostPoints - 1) / kMostPoints;
  std::vector<Curve::Point> means;
  for (size_t i = 0; i < points.size(); ++i) {
    if (i % run == 0) means.push_back({0, 0});
    const auto count = static_cast<double>(i % run + 1);
    means.back().x += (points[i].x - means.back().x) / count;
    means.back().y += (points[i].y - means.back().y) / count;
  }
  return means;
}

std::string drawn(const Curve& curve, size_t colour, const Axis& x, const Axis& y) {
  std::string line, dots;
  for (const auto& point : thinned(curve.points)) {
    line += fmt::format("{:.1f},{:.1f} ", x(point.x), y(point.y));
    if (curve.points.size() > kMostDots) continue;
    dots += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3"><title>{} at step {:.0f}</title></circle>)",
                        x(point.x), y(point.y), short_number(point.y), point.x);
  }
  return fmt::format(R"(<g class="c{}"><polyline points="{}"/>{}</g>)", colour, line, dots);
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string html;
  for (const char letter : text) {
    const bool is_markup = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    html += is_markup ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return html;
}

std::string short_number(double value) {
  const double size = std::abs(value);
  if (size >= 1e6 && size < 1e9) return fmt::format("{:.4g}M", value / 1e6);
  return size >= 1e4 && size < 1e6 ? fmt::format("{:.4g}k", value / 1e3) : fmt::format("{:.4g}", value);
}

std::string chart(const std::string& title, const std::vector<Curve>& curves,
                  const std::vector<double>& marks) {
  double last = 1, least = INFINITY, most = -INFINITY;
  for (const Curve& curve : curves) {
    for (const auto& point : curve.points)
      last = std::max(last, point.x), least = std::min(least, point.y), most = std::max(most, point.y);
  }
  const Axis x(0, last, kLeft, kRight, 1), y(least, most, kBottom, kTop, 0);
  std::string picture, legend;
  for (const double tick : y.ticks()) {
    picture += fmt::format(
        R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text class="y" x="{3}" y="{1:.1f}">{4}</text>)", kLeft,
        y(tick), kRight, kLeft - 6, short_number(tick));
  }
  for (const double tick : x.ticks())
    picture += fmt::format(R"(<text x="{:.1f}" y="{}">{}</text>)", x(tick), kBottom + 16, short_number(tick));
  picture += fmt::format(R"(<text x="{}" y="{}">step</text>)", (kLeft + kRight) / 2, kBottom + 32);
  for (const double mark : marks) {
    if (mark <= last)
      picture += fmt::format(R"(<path class="mark" d="M{:.1f} {}V{}"/>)", x(mark), kTop, kBottom);
  }
  for (size_t i = 0; i < curves.size(); ++i) {
    picture += drawn(curves[i], i, x, y);
    legend += fmt::format(R"(<span><i class="c{}"></i>{} <b>{}</b></span> )", i, escaped(curves[i].name),
                          short_number(curves[i].points.back().y));
  }
  return fmt::format(R"(<figure><h3>{0}</h3><svg viewBox="0 0 460 250" role="img" aria-label="{0}">{1}</svg>)"
                     "<figcaption>{2}</figcaption></figure>\n",
                     escaped(title), picture, legend);
}

}  // namespace lockstep::journal
