#include "journal/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <numeric>

#include "journal/chart.h"

namespace lockstep::journal {
namespace {

constexpr auto kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1, h3, figcaption { overflow-wrap: anywhere } h2 { margin-top: 2rem } h3 { margin: 0; font-size: 1rem }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 1.5rem }
figure { margin: 0 } figcaption span { margin-right: .8rem }
text { font-size: 11px; fill: currentColor; opacity: .75; text-anchor: middle }
text.y { text-anchor: end; dominant-baseline: middle }
.grid { stroke: #8884 } .mark { stroke: #888; stroke-dasharray: 4 3 }
polyline { fill: none; stroke: var(--c); stroke-width: 1.6 } circle { fill: var(--c) }
.c0 { --c: #e69f00 } .c1 { --c: #0072b2 } .c2 { --c: #009e73 } .c3 { --c: #d55e00 } .c4 { --c: #cc79a7 } .c5 { --c: #999 }
i { display: inline-block; width: .7em; height: .7em; margin-right: .35em; background: var(--c) }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #8884; text-align: right; white-space: nowrap }
.bar { display: flex; min-width: 10rem } .bar i { height: 1em; margin: 0 }
</style>
)";

// Past this, differences overflow, and no figure of a run that is still sound comes near it.
constexpr double kLargest = 1e100;

std::string duration_text(double seconds) {
  if (seconds < 120) return fmt::format("{:.1f} s", seconds);
  return seconds < 7200 ? fmt::format("{:.1f} min", seconds / 60) : fmt::format("{:.1f} h", seconds / 3600);
}

std::string date_text(double time) {
  const auto whole = static_cast<std::time_t>(std::clamp(time, 0.0, 1e11));
  std::tm parts{};
  char text[32];
  return {text, std::strftime(text, sizeof text, "%F %T", gmtime_r(&whole, &parts))};
}

std::string counted(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string summary(const History& history) {
  double seconds = 0;
  for (const auto& attempt : history.attempts) seconds += attempt.last_time - attempt.start.time;
  const History::Attempt& last = history.attempts.back();
  return fmt::format("<p>{} on {} in {}, with {}.</p>\n", counted(last.last_step, "step"),
                     counted(last.start.hosts.size(), "rank"), duration_text(seconds),
                     counted(history.attempts.size() - 1, "restart"));
}

// Figures share a chart if their names differ only in a "train_" or "valid_" before them.
std::string charts(const History& history) {
  std::map<std::string, Curve> curves;
  for (const Entry& entry : history.entries) {
    for (const auto& [name, value] : entry.figures) {
      if (std::abs(value) < kLargest) curves[name].points.push_back({static_cast<double>(entry.step), value});
    }
  }
  std::map<std::pair<bool, std::string>, std::vector<Curve>> by_title;
  for (auto& [name, curve] : curves) {
    std::string title = name.starts_with("train_") || name.starts_with("valid_") ? name.substr(6) : name;
    std::ranges::replace(title, '_', ' ');
    curve.name = name;
    by_title[{title != kLoss, title}].push_back(std::move(curve));
  }
  std::vector<double> restarts;
  for (size_t i = 1; i < history.attempts.size(); ++i)
    restarts.push_back(static_cast<double>(history.attempts[i].start.step));
  std::string html;
  for (const auto& [title, members] : by_title) html += chart(title.second, members, restarts);
  return R"(<div class="charts">)" + html + "</div>\n";
}

// The ranks of a step finish together, so the slowest is the one that the others wait for: the busiest.
std::string slowest_rank(const std::vector<Timeline::Seconds>& ranks, const std::vector<std::string>& hosts) {
  if (ranks.size() < 2) return "";
  std::vector<double> busy;
  busy.reserve(ranks.size());
  for (const auto& seconds : ranks) {
    busy.push_back(std::reduce(seconds.begin(), seconds.end()) - seconds[size_t(Activity::Waiting)] -
                   seconds[size_t(Activity::Communication)]);
  }
  const auto [least, most] = std::ranges::minmax_element(busy);
  return fmt::format("<p>The slowest is <b>rank {}</b> on {}. It was busy for {}, and rank {} for {}.</p>\n",
                     most - busy.begin(), escaped(hosts[most - busy.begin()]), duration_text(*most),
                     least - busy.begin(), duration_text(*least));
}

// Of the stretches that had as many ranks as the last.
std::string time_by_rank(const History& history) {
  const std::vector<std::string>& hosts = history.attempts.back().start.hosts;
  std::vector<Timeline::Seconds> ranks(hosts.size());
  for (const Entry& entry : history.entries) {
    for (size_t rank = 0; entry.seconds.size() == ranks.size() && rank < ranks.size(); ++rank)
      std::ranges::transform(ranks[rank], entry.seconds[rank], ranks[rank].begin(), std::plus());
  }
  std::string rows = "<tr><th>rank<th>host<th>";
  for (size_t i = 0; i < kActivityNames.size(); ++i)
    rows += fmt::format(R"(<th><i class="c{}"></i>{})", i, kActivityNames[i]);
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const double total = std::max(1e-9, std::reduce(ranks[rank].begin(), ranks[rank].end()));
    std::string bar, cells;
    for (size_t i = 0; i < kActivityNames.size(); ++i) {
      bar += fmt::format(R"(<i class="c{}" style="width:{:.2f}%"></i>)", i, 100 * ranks[rank][i] / total);
      cells += fmt::format("<td>{:.1f}%", 100 * ranks[rank][i] / total);
    }
    rows += fmt::format("\n<tr><td>{}<td>{}<td><div class=\"bar\">{}</div>{}", rank, escaped(hosts[rank]),
                        bar, cells);
  }
  return "<h2>Where the time goes</h2>\n" + slowest_rank(ranks, hosts) + R"(<div class="wide"><table>)" +
         rows + "</table></div>\n";
}

std::string restarts(const History& history) {
  if (history.attempts.size() == 1) return "";
  std::string rows =
      "<tr><th>time (UTC)<th>from step<th>ranks<th>steps taken again<th>time since the last entry";
  for (size_t i = 1; i < history.attempts.size(); ++i) {
    const History::Attempt& before = history.attempts[i - 1];
    const Start& start = history.attempts[i].start;
    rows += fmt::format("\n<tr><td>{}<td>{}<td>{}<td>{} or more<td>{}", date_text(start.time), start.step,
                        start.hosts.size(), std::max<int64_t>(0, before.last_step - start.step),
                        duration_text(start.time - before.last_time));
  }
  return R"(<h2>Restarts</h2><p>Each is a dashed line in the charts.</p><div class="wide"><table>)" + rows +
         "</table></div>\n";
}

}  // namespace

std::string report(const std::string& title, const History& history) {
  return fmt::format("{0}<title>{1}</title>\n<h1>{1}</h1>\n", kHead, escaped(title)) + summary(history) +
         charts(history) + time_by_rank(history) + restarts(history) + "</html>\n";
}

}  // namespace lockstep::journal
