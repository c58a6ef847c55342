#include "journal/history.h"

#include <nlohmann/json.hpp>

namespace lockstep::journal {
namespace {

using Json = nlohmann::json;

std::string text_of(const Json& line) {
  return line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

void take(History& history, const Json& line) {
  const auto time = line.at("time").get<double>();
  if (!line.at("step").is_number_unsigned() || line.at("step").get<int64_t>() < 0) return;
  const auto step = line.at("step").get<int64_t>();
  if (line.contains("hosts")) {
    history.attempts.push_back({{time, step, line.at("hosts").get<std::vector<std::string>>()}, step, time});
    while (!history.entries.empty() && history.entries.back().step > step) history.entries.pop_back();
    return;
  }
  Entry entry{time, step, {}, line.at("seconds").get<std::vector<Timeline::Seconds>>()};
  for (const auto& [name, value] : line.at("figures").items()) {
    if (value.is_number()) entry.figures[name] = value.get<double>();  // JSON has no NaN
  }
  if (history.attempts.empty()) return;
  history.attempts.back().last_step = step;
  history.attempts.back().last_time = time;
  history.entries.push_back(std::move(entry));
}

}  // namespace

std::string line_of(const Start& start) {
  return text_of({{"time", start.time}, {"step", start.step}, {"hosts", start.hosts}});
}

std::string line_of(const Entry& entry) {
  return text_of(
      {{"time", entry.time}, {"step", entry.step}, {"figures", entry.figures}, {"seconds", entry.seconds}});
}

History read_history(std::istream& lines) {
  History history;
  for (std::string line; std::getline(lines, line);) {
    try {
      take(history, Json::parse(line));
    } catch (const Json::exception&) {
      continue;
    }
  }
  return history;
}

}  // namespace lockstep::journal
