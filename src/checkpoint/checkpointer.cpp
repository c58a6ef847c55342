// Rank 0 alone touches the folder, so hosts need no shared file system. Tensors pass through it one at a
// time, and are whole in the files, whatever the ranks' layout. A save in the background pauses training only
// for each rank to copy what it holds. A thread then writes the copies, over a group of its own.

#include "lockstep/checkpointer.h"

#include <fmt/format.h>
#include <unistd.h>

#include <future>

#include "checkpoint/contents.h"
#include "checkpoint/folder.h"
#include "lockstep/agreement.h"
#include "support/timeline.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using namespace checkpoint;
using nlohmann::json;

// As fail_together, but an InputError stays one.
void refuse_together(const Group& group, const std::function<void()>& local) {
  std::string refusal;
  fail_together(group, [&] {
    try {
      local();
    } catch (const InputError& error) {
      refusal = error.what();
    }
  });
  for (const std::string& each : group.all_gather_strings(refusal)) {
    if (!each.empty()) throw InputError(each);
  }
}

// Gives every rank the manifest of rank 0, the forms of its tensors, and the values of the small files.
void broadcast(const Group& group, Contents& contents) {
  if (group.size() == 1) return;
  json plan = {{"manifest", contents.manifest}, {"files", json::object()}};
  for (const auto& [file, tensors] : contents.files) {
    json& list = plan["files"][file] = json::array();
    for (const auto& [name, tensor] : tensors)
      list.push_back({name, tensor.form.scalar_type(), tensor.form.sizes().vec()});
  }
  plan = json::parse(group.all_gather_strings(group.rank() == 0 ? plan.dump() : "")[0]);
  contents.manifest = plan["manifest"];
  for (const auto& [file, list] : plan["files"].items()) {
    for (const json& entry : list) {
      Lazy& tensor = contents.files[file][entry[0]];
      tensor.form = at::empty(entry[2].get<std::vector<int64_t>>(),
                              at::device(at::kMeta).dtype(entry[1].get<at::ScalarType>()));
      if (file == kRanksFile || file == kValuesFile) tensor = Lazy::of(fetch(group, tensor));
    }
    contents.files.try_emplace(file);
  }
}

// For a failure of one rank amid collectives, which would leave the others waiting.
void abort_on_failure(const Group& group, const std::function<void()>& collectives) {
  try {
    collectives();
  } catch (const std::exception& error) {
    group.abort(error.what());
    throw;
  }
}

}  // namespace

class Checkpointer::Impl {
 public:
  Impl(const Group& group, const fs::path& path, TrainingState state, const CheckpointOptions& options)
      : group_(group), background_(group.split(0)), path_(path), state_(std::move(state)), options_(options) {
    std::vector<Entry> found;
    refuse_together(group_, [&] {
      if (options.keep < 1) throw InputError(fmt::format("keep is {}, but must be 1 or more", options.keep));
      check_savable(state_);
      if (group_.rank() == 0) folder_.emplace(path_);
      if (group_.local_rank() == 0) found = list_checkpoints(path_);
    });
    // Otherwise a job whose hosts have changed places would quietly go back, or start afresh.
    const auto steps = group_.all_gather_strings(std::to_string(found.empty() ? -1 : found[0].step));
    for (int rank = 1; rank < group_.size(); ++rank) {
      if (std::stoll(steps[rank]) <= std::stoll(steps[0])) continue;
      throw InputError(
          fmt::format("{} has a checkpoint of step {} on the host of rank {}, but not on that of rank 0, "
                      "which reads and writes "
                      "them: copy the folder there, or use a shared file system",
                      path_.string(), steps[rank], rank));
    }
    must_resume_ = steps[0] != "-1";
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    try {
      wait();
    } catch (const std::exception& error) {
      if (group_.rank() == 0)
        fmt::print(stderr, "lockstep: the last checkpoint may be lost: {}\n", error.what());
    }
  }

  std::optional<int64_t> resume() {
    wait();
    Contents contents;
    std::vector<std::pair<fs::path, std::string>> damaged;
    refuse_together(group_, [&] {
      if (group_.rank() == 0) contents = read_latest(damaged);
    });
    broadcast(group_, contents);
    if (contents.files.empty()) return std::nullopt;

    std::function<void()> restore;
    refuse_together(group_, [&] {
      try {
        restore = plan_restore(contents, state_, background_);
      } catch (const InputError& why) {
        throw InputError(fmt::format("cannot resume from {}: {}", path_.string(), why.what()));
      }
    });
    fail_together(group_, [&] {
      for (const auto& [checkpoint, why] : damaged) {
        fmt::print(stderr,
                   "lockstep: {} is damaged: {}. It is kept as {}, and an earlier checkpoint is used\n",
                   checkpoint.string(), why, set_aside(checkpoint).filename().string());
      }
    });
    abort_on_failure(background_, restore);
    must_resume_ = false;
    return last_step_ = contents.manifest.at("step").get<int64_t>();
  }

  void save(int64_t step) {
    const Span span(Activity::Checkpoint, "save a checkpoint");
    wait();
    require_same(group_, "the step of a checkpoint", {std::to_string(step)});
    if (must_resume_)
      throw InputError(fmt::format(
          "{} holds the checkpoints of an earlier run: resume, or choose another folder", path_.string()));
    if (step < last_step_)
      throw InputError(fmt::format("cannot save step {} after step {}", step, last_step_));
    std::optional<Snapshot> snapshot;
    const bool in_background = options_.background.value_or(std::ranges::none_of(
        state_.model.parameters(), [](const auto& item) { return parallel::piece_of(item.second); }));
    refuse_together(group_, [&] {
      snapshot.emplace(state_, step, group_);
      if (in_background) snapshot->copy();
    });
    last_step_ = step;
    if (!in_background) return write(step, std::move(*snapshot));
    saving_ = std::async(std::launch::async,
                         [this, step, own = std::move(*snapshot)]() mutable { write(step, std::move(own)); });
  }

  void wait() {
    const Span span(Activity::Checkpoint, "wait for a checkpoint");
    if (saving_.valid()) saving_.get();
  }

  const pid_t process = getpid();

 private:
  Contents read_latest(std::vector<std::pair<fs::path, std::string>>& damaged) const {
    for (const Entry& entry : list_checkpoints(path_)) {
      try {
        Contents contents{verified_manifest(entry.path)};
        for (const char* file : {kModelFile, kOptimizerFile, kRanksFile, kValuesFile})
          contents.files[file] = read_lazily(entry.path / file);
        return contents;
      } catch (const Damage& why) {
        damaged.emplace_back(entry.path, why.what());
      }
    }
    if (damaged.empty()) return {};
    throw InputError(fmt::format(
        "{} is damaged: {}. There is no sound checkpoint before it: to start afresh, choose another folder",
        damaged[0].first.string(), damaged[0].second));
  }

  void write(int64_t step, Snapshot snapshot) const {
    const auto on_rank_0 = [&](const std::function<void()>& local) {
      fail_together(background_, [&] {
        if (folder_) local();
      });
    };
    fs::path partial;
    on_rank_0([&] { partial = folder_->begin(); });
    try {
      for (auto& [file, shares] : snapshot.files)
        Assembly(background_, std::move(shares)).write(partial / file);
      on_rank_0([&] { folder_->commit(step, snapshot.manifest); });
    } catch (const std::exception& error) {
      if (dynamic_cast<const Error*>(&error) == nullptr)
        background_.abort(error.what());  // this rank's alone
      on_rank_0([&] { folder_->clear_debris(); });
      throw;
    }
    on_rank_0([&] { folder_->prune(options_.keep); });
  }

  Group group_, background_;
  fs::path path_;
  TrainingState state_;
  CheckpointOptions options_;
  std::optional<Folder> folder_;  // on rank 0
  bool must_resume_ = false;
  int64_t last_step_ = 0;
  std::future<void> saving_;
};

Checkpointer::Checkpointer(const Group& group, const fs::path& folder, TrainingState state,
                           const CheckpointOptions& options)
    : impl_(std::make_unique<Impl>(group, folder, std::move(state), options)) {}
Checkpointer::Checkpointer(Checkpointer&&) noexcept = default;
Checkpointer& Checkpointer::operator=(Checkpointer&&) noexcept = default;
Checkpointer::~Checkpointer() {
  // A forked process, such as a DataLoader's worker, has no thread to wait for.
  if (impl_ && impl_->process != getpid()) std::ignore = impl_.release();
}

std::optional<int64_t> Checkpointer::resume() { return impl_->resume(); }
void Checkpointer::save(int64_t step) { impl_->save(step); }
void Checkpointer::wait() { impl_->wait(); }

}  // namespace lockstep
