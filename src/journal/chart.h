#pragma once

#include <string>
#include <vector>

namespace lockstep::journal {

/// Text as HTML that shows just that text.
std::string escaped(std::string_view text);

/// Four significant digits, and no exponent at the usual sizes.
std::string short_number(double value);

struct Curve {
  struct Point {
    double x, y;
  };

  std::string name;
  std::vector<Point> points;
};

/// An HTML figure of curves over steps, with a dashed line at each mark. There is at least one point.
std::string chart(const std::string& title, const std::vector<Curve>& curves,
                  const std::vector<double>& marks);

}  // namespace lockstep::journal
