// Ranks meet to write an entry after a number of steps that each works out from the same gathered times, so a
// step between entries costs no communication.

#include "lockstep/journal.h"

#include <numeric>

#include "cluster/network.h"
#include "journal/tensorboard.h"
#include "journal/trace.h"
#include "lockstep/agreement.h"

namespace lockstep::journal {
namespace {

// A trace takes 100 bytes a span, and Perfetto opens a few gigabytes.
constexpr size_t kMostSpans = 200'000;
// Entries are a second apart, or this share of the time so far, so that a month's journal stays small.
constexpr double kShareOfRun = 0.002;

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

// What a rank has done since the last entry.
struct Tally {
  double samples = 0, loss = 0;
  // Up to the end of its last step, so that evaluation after that does not count against the speed.
  double stepping_seconds = 0;
  Timeline::Seconds seconds{};
};

struct Files {
  Files(const std::filesystem::path& folder, const Start& start)
      : history(folder / kHistoryFile), events(folder / "tensorboard", start) {
    const bool follows_another = std::filesystem::file_size(folder / kHistoryFile) > 0;
    history.append((follows_another ? "\n" : "") + line_of(start));  // its last line may be cut short
  }

  LogFile history;
  EventFile events;
};

}  // namespace lockstep::journal

namespace lockstep {

using namespace journal;

class Journal::Impl {
 public:
  Impl(Group group, const std::filesystem::path& folder, const JournalOptions& options)
      : group_(std::move(group)), folder_(folder), trace_(options.trace), step_(options.step) {
    if (step_ < 0) throw InputError("a journal cannot start at a negative step");
    require_same(group_, "the journal", {c10::str("step ", step_), trace_ ? "a trace" : "no trace"});
    const Start start{wall_time(), step_, group_.all_gather_strings(cluster::host_name())};
    fail_together(group_, [&] {
      if (group_.rank() == 0) files_.emplace(folder, start);
    });
    origin_ = since_ = Timeline::Clock::now();
    timeline_ = Timeline::start(trace_ ? kMostSpans : 0);
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { timeline_->stop(); }

  void step(double loss, int64_t samples) {
    ++step_;
    tally_.samples += static_cast<double>(samples);
    if (samples > 0) tally_.loss += loss * static_cast<double>(samples);
    tally_.stepping_seconds = std::chrono::duration<double>(Timeline::Clock::now() - since_).count();
    if (++steps_ >= interval_) write({});
  }

  void write(const std::map<std::string, double>& figures) {
    tally_.seconds = timeline_->take_seconds();
    std::vector<Tally> all(group_.size());
    constexpr int64_t kNumbers = sizeof(Tally) / sizeof(double);
    group_.all_gather(at::from_blob(all.data(), {group_.size() * kNumbers}, at::kDouble),
                      at::from_blob(&tally_, {kNumbers}, at::kDouble));
    Entry entry{wall_time(), step_, figures};
    Tally total;
    for (const Tally& tally : all) {
      total.samples += tally.samples;
      total.loss += tally.loss;
      total.stepping_seconds = std::max(total.stepping_seconds, tally.stepping_seconds);
      entry.seconds.push_back(tally.seconds);
    }
    if (total.samples > 0) {
      entry.figures.insert(
          {{kLoss, total.loss / total.samples}, {kSpeed, total.samples / total.stepping_seconds}});
    }
    if (steps_ >= interval_) plan(total.stepping_seconds);
    tally_ = {};
    steps_ = 0;
    since_ = Timeline::Clock::now();
    fail_together(group_, [&] {
      if (!files_) return;
      files_->history.append(line_of(entry));
      files_->events.add(entry);
    });
  }

  void finish() {
    write({});
    timeline_->stop();
    if (trace_) write_trace(group_, *timeline_, origin_, folder_ / "trace.json");
  }

 private:
  // Intervals grow slowly from one step, so that a short run has a curve too.
  void plan(double seconds) {
    elapsed_ += seconds;
    const double wanted = static_cast<double>(steps_) / seconds * std::max(1.0, kShareOfRun * elapsed_);
    interval_ = std::llround(std::clamp(wanted, 1.0, 1.1 * static_cast<double>(interval_) + 1));
  }

  Group group_;
  std::filesystem::path folder_;
  bool trace_;
  std::optional<Files> files_;  // on rank 0
  std::shared_ptr<Timeline> timeline_;
  Timeline::Clock::time_point origin_, since_;
  Tally tally_;
  // The run's steps, those since the last entry, and those between entries.
  int64_t step_, steps_ = 0, interval_ = 1;
  double elapsed_ = 0;
};

Journal::Journal(const Group& group, const std::filesystem::path& folder, const JournalOptions& options)
    : impl_(std::make_unique<Impl>(group, folder, options)) {}
Journal::~Journal() = default;

void Journal::step(double loss, int64_t samples) { impl_->step(loss, samples); }
void Journal::add(const std::map<std::string, double>& figures) { impl_->write(figures); }
void Journal::finish() { impl_->finish(); }

}  // namespace lockstep
