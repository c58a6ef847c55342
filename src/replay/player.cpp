#include "replay/player.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <bitset>
#include <chrono>
#include <list>
#include <set>

#include "lockstep/error.h"
#include "replay/shortcut.h"
#include "replay/storage.h"

namespace lockstep::replay {
namespace {

using Clock = std::chrono::steady_clock;

// A program holds no tensors, but its plans take about a kilobyte for each operation.
constexpr size_t kMostOperations = 100'000, kMostRoutines = 64;
// Compiling costs more than an eager run, so replay ends if most of the recent runs needed it.
constexpr size_t kRecentRuns = 128, kMostMisses = 96;
// How often a tape must come again before it runs alone.
constexpr int kRecordingsBeforeTrust = 8;
// Recording is exact, so it goes on at every run while it takes less than this share of the time. Otherwise
// its intervals grow until it takes the second share, or they reach the limit.
constexpr double kAffordableShare = 0.04, kShareOfChecks = 0.004;
constexpr int kLongestInterval = 1024;

// Finds the item for which `matches` holds, and moves it to the front, from where the list drops it last.
template <class Item, class Matches>
Item* recall(std::list<Item>& items, const Matches& matches) {
  const auto found = std::ranges::find_if(items, matches);
  if (found == items.end()) return nullptr;
  items.splice(items.begin(), items, found);
  return &items.front();
}

// Nothing if an input is of a kind that only a recording can follow.
std::optional<std::vector<int64_t>> key_of(const Circumstances& circumstances) {
  std::vector<int64_t> key = circumstances.facts;
  key.push_back(at::get_num_threads());
  for (const at::Tensor& input : circumstances.inputs) {
    if (!input.defined() || !is_plain(input) || input.requires_grad()) return std::nullopt;
    key.insert(key.end(), {static_cast<int64_t>(input.scalar_type()),
                           input.is_cpu() ? -1 : input.device().index(), input.dim()});
    key.insert(key.end(), input.sizes().begin(), input.sizes().end());
    key.insert(key.end(), input.strides().begin(), input.strides().end());
    for (const at::Tensor& other : circumstances.inputs) {
      if (&other == &input) break;
      const int64_t distance = input.storage_offset() - other.storage_offset();
      const bool overlap = is_same(other.storage(), input.storage()) && distance < extent_of(other) &&
                           -distance < extent_of(input);
      key.insert(key.end(), {overlap, overlap ? distance : 0});
    }
  }
  return key;
}

}  // namespace

class Player::Impl {
 public:
  Tensors run(const Circumstances* circumstances, const std::function<Tensors()>& body) {
    workspace_.latest.reset();
    if (!eager_ && !Recorder::is_available())
      give_up("another library has taken the dispatch key that it needs");
    if (eager_) return ++status.eager, body();
    const auto key = circumstances != nullptr && trusting_ ? key_of(*circumstances) : std::nullopt;
    if (!key) return record(circumstances, body, nullptr);

    Routine* routine = recall(routines_, [&](const Routine& known) { return known.key == *key; });
    if (routine == nullptr) routine = &routines_.emplace_front(Routine{*key});
    if (routines_.size() > kMostRoutines) routines_.pop_back();
    if (routine->repeats + 1 >= routine->interval || !routine->shortcut->is_current())
      return record(circumstances, body, routine);
    ++routine->repeats, ++status.repeated;
    return routine->shortcut->run(circumstances->inputs, workspace_);
  }

  const Workspace& workspace() const { return workspace_; }

  ReplayStatus status;

 private:
  struct Compiled {
    Tape tape;
    std::shared_ptr<Program> program;
  };

  // What has been seen under one set of circumstances.
  struct Routine {
    std::vector<int64_t> key;
    std::optional<Shortcut> shortcut;
    // How many recordings in a row gave that shortcut, and the runs of it alone since the last.
    int recordings = 0, repeats = 0;
    int interval = 1;
    // The least that recording and running have taken.
    Clock::duration recording_time = Clock::duration::max(), running_time = Clock::duration::max();
  };

  Tensors record(const Circumstances* circumstances, const std::function<Tensors()>& body, Routine* routine) {
    const int64_t misses = signatures_.misses() + status.programs_compiled;
    const Clock::time_point start = Clock::now();
    Tensors results;
    std::optional<Shortcut> shortcut;
    Clock::time_point recorded;
    bool finishing = false;
    {
      Recorder recorder(
          signatures_, device_,
          [&](Tape tape, std::span<const Port> ports) {
            const Compiled& compiled = compile(std::move(tape));
            compiled.program->run(
                ports, workspace_,
                finishing && recorder.events().divider.empty() && !recorder.events().irreversible);
            if (finishing && routine != nullptr)
              shortcut = Shortcut::of(compiled.program, compiled.tape, ports, recorder.events(),
                                      circumstances->inputs, results);
          },
          circumstances != nullptr ? circumstances->inputs : Tensors());
      try {
        results = body();
        finishing = true, recorded = Clock::now();
        recorder.finish();
      } catch (const std::exception& error) {
        if (!is_from_seal(error)) throw;
        constexpr std::string_view kWhy =
            "the step reaches a tensor's memory directly, as tolist() or data_ptr() does";
        if (recorder.events().irreversible)
          throw InputError(
              fmt::format("{}, after it has communicated: use item(), or turn replay off", kWhy));
        recorder.undo();
        give_up(kWhy);
      }
      if (!eager_ && !recorder.events().divider.empty()) {
        note("divided",
             fmt::format(
                 "replay is slower than it could be: {} cannot be recorded, so the step runs in pieces",
                 recorder.events().divider));
      }
    }
    if (eager_) return ++status.eager, body();

    ++status.recorded;
    if (routine != nullptr) {
      routine->recording_time = std::min(routine->recording_time, recorded - start);
      routine->running_time = std::min(routine->running_time, Clock::now() - recorded);
      compare(*routine, std::move(shortcut), circumstances->check_every);
    }
    recent_misses_ <<= 1;
    recent_misses_[0] = signatures_.misses() + status.programs_compiled > misses;
    if (recent_misses_.count() > kMostMisses)
      give_up(
          "almost every step has new shapes or constants. Pad batches to a few sizes, and keep a number that "
          "changes in a tensor");
    return results;
  }

  void compare(Routine& routine, std::optional<Shortcut> shortcut, std::optional<int> check_every) {
    const bool same = shortcut && shortcut == routine.shortcut;
    if (!same && routine.repeats > 0 && routine.shortcut->is_current()) {
      trusting_ = false;
      note("changed",
           fmt::format(
               "the model's code now does something else, which replay may have missed for the last {} "
               "steps. From now on it records every step, as replay_check_every = 1 does from the start",
               routine.repeats));
    }
    routine.recordings = same ? routine.recordings + 1 : 1;
    routine.shortcut = std::move(shortcut);
    routine.repeats = 0;
    // The host does not see how long a GPU takes, and is rarely ahead of one.
    const double share = device_.is_cpu()
                             ? std::chrono::duration<double>(routine.recording_time) / routine.running_time
                             : INFINITY;
    const int longest = check_every.value_or(
        share < kAffordableShare
            ? 1
            : static_cast<int>(std::min<double>(share / kShareOfChecks, kLongestInterval)));
    routine.interval =
        routine.recordings < kRecordingsBeforeTrust ? 1 : std::min<int64_t>(2L * routine.interval, longest);
  }

  const Compiled& compile(Tape tape) {
    if (const Compiled* known = recall(programs_, [&](const Compiled& other) { return other.tape == tape; }))
      return *known;
    ++status.programs_compiled;
    auto program = std::make_shared<Program>(tape);
    for (; operations_ > kMostOperations; programs_.pop_back())
      operations_ -= programs_.back().tape.calls.size();
    operations_ += tape.calls.size();
    return programs_.emplace_front(Compiled{std::move(tape), std::move(program)});
  }

  void give_up(std::string_view why) {
    eager_ = true;
    routines_.clear();
    programs_.clear();
    workspace_ = {};
    note("eager", fmt::format("replay is off, because {}", why));
  }

  void note(std::string_view topic, const std::string& text) {
    if (!topics_.insert(topic).second) return;
    status.notes.push_back(text);
    fmt::print(stderr, "lockstep: {}\n", text);
  }

  Signatures signatures_;
  std::list<Compiled> programs_;
  size_t operations_ = 0;
  std::list<Routine> routines_;
  Workspace workspace_;
  at::Device device_ = at::kCPU;
  std::bitset<kRecentRuns> recent_misses_;
  std::set<std::string_view> topics_;
  bool eager_ = false, trusting_ = true;
};

Player::Player() : impl_(std::make_unique<Impl>()) {}
Player::~Player() = default;

void Player::run(const std::function<void()>& body) {
  impl_->run(nullptr, [&] { return body(), Tensors(); });
}

Tensors Player::run(const Circumstances& circumstances, const std::function<Tensors()>& body) {
  return impl_->run(&circumstances, body);
}

bool Player::await_writes_to(const c10::Storage& storage) const {
  const auto& latest = impl_->workspace().latest;
  return latest && latest->await_writes_to(storage);
}

const ReplayStatus& Player::status() const { return impl_->status; }

}  // namespace lockstep::replay
