// Rank 0 alone touches the folder, so hosts need no shared file system. A save pauses training only for each
// rank to copy what it holds. A thread then gathers the copies, over a group of its own, and writes them.

#include "lockstep/checkpointer.h"

#include <fmt/format.h>

#include <future>

#include "checkpoint/contents.h"
#include "checkpoint/folder.h"
#include "lockstep/agreement.h"
#include "lockstep/checkpoint.h"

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

// Gives every rank the contents of rank 0.
void broadcast(const Group& group, Contents& contents) {
  if (group.size() == 1) return;
  json plan = {{"manifest", contents.manifest}, {"files", json::object()}};
  for (const auto& [file, tensors] : contents.files) {
    json& list = plan["files"][file] = json::array();
    for (const auto& [name, tensor] : tensors)
      list.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  }
  plan = json::parse(group.all_gather_strings(group.rank() == 0 ? plan.dump() : "")[0]);
  contents.manifest = plan["manifest"];
  for (const auto& [file, list] : plan["files"].items()) {
    NamedTensors& tensors = contents.files[file];
    for (size_t i = tensors.size(); i < list.size(); ++i)
      tensors.emplace_back(
          list[i][0], at::empty(list[i][2].get<std::vector<int64_t>>(), list[i][1].get<at::ScalarType>()));
    for (const auto& [name, tensor] : tensors) group.broadcast(tensor.view(-1).view(at::kByte));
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
        restore = plan_restore(contents, state_, group_);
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
      restore();
    });
    must_resume_ = false;
    return last_step_ = contents.manifest.at("step").get<int64_t>();
  }

  void save(int64_t step) {
    wait();
    require_same(group_, "the step of a checkpoint", {std::to_string(step)});
    if (must_resume_)
      throw InputError(fmt::format(
          "{} holds the checkpoints of an earlier run: resume, or choose another folder", path_.string()));
    if (step < last_step_)
      throw InputError(fmt::format("cannot save step {} after step {}", step, last_step_));
    std::optional<Snapshot> snapshot;
    refuse_together(group_, [&] { snapshot.emplace(state_, step); });
    last_step_ = step;
    saving_ = std::async(std::launch::async, [this, step, own = std::move(*snapshot)]() mutable {
      Contents contents;
      try {
        contents = std::move(own).gather(background_);
      } catch (const InputError&) {
        throw;  // as on every rank
      } catch (const std::exception& error) {
        background_.abort(error.what());
        throw;
      }
      fail_together(background_, [&] {
        if (group_.rank() == 0) write(step, contents);
      });
    });
  }

  void wait() {
    if (saving_.valid()) saving_.get();
  }

 private:
  Contents read_latest(std::vector<std::pair<fs::path, std::string>>& damaged) const {
    for (const Entry& entry : list_checkpoints(path_)) {
      try {
        Contents contents{verified_manifest(entry.path)};
        for (const char* file : {kModelFile, kOptimizerFile, kRanksFile, kValuesFile})
          contents.files[file] = read_safetensors(entry.path / file);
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

  void write(int64_t step, const Contents& contents) const {
    try {
      const fs::path partial = folder_->begin();
      for (const auto& [file, tensors] : contents.files) write_safetensors(partial / file, tensors);
      folder_->commit(step, contents.manifest);
    } catch (...) {
      folder_->clear_debris();
      throw;
    }
    folder_->prune(options_.keep);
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
Checkpointer::~Checkpointer() = default;

std::optional<int64_t> Checkpointer::resume() { return impl_->resume(); }
void Checkpointer::save(int64_t step) { impl_->save(step); }
void Checkpointer::wait() { impl_->wait(); }

}  // namespace lockstep
