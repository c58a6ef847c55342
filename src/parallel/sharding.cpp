#include "parallel/sharding.h"

#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "lockstep/agreement.h"
#include "parallel/graph.h"
#include "replay/pause.h"

namespace lockstep::parallel {
namespace {

namespace autograd = torch::autograd;

constexpr size_t kRoot = 0;

bool is_cast_by_autocast(const at::Tensor& parameter) {
  return at::autocast::is_autocast_enabled(parameter.device().type()) && parameter.requires_grad() &&
         parameter.scalar_type() == at::kFloat && parameter.dim() > 1;
}

}  // namespace

class Sharding::Hook : public autograd::FunctionPreHook {
 public:
  Hook(Sharding& sharding, Call call, uint64_t node)
      : sharding_(sharding), call_(std::move(call)), node_(node) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    if (call_) sharding_.reopen(*std::exchange(call_, {}), node_);
    return gradients;
  }

 private:
  Sharding& sharding_;
  std::optional<Call> call_;
  uint64_t node_;
};

Sharding::Sharding(const Mesh& mesh, const Model& model, const Units& units,
                   const std::unordered_set<const void*>& apart)
    : Holder(mesh.data(), model, {mesh.replicas(), {.hold_weights = true}}),
      shards_(mesh.shards()),
      exchange_(shards_, lay_out(mesh, units, apart)) {}

// Parameters share a flat if they are alike, and in just the same units.
std::vector<std::vector<Flat*>> Sharding::lay_out(const Mesh& mesh, const Units& units,
                                                  const std::unordered_set<const void*>& apart) {
  const NamedTensors parameters = model_.parameters();
  std::unordered_map<const void*, int> unplaced;
  std::unordered_map<const void*, std::set<size_t>> units_of;
  for (const auto& [name, parameter] : parameters) ++unplaced[parameter.unsafeGetTensorImpl()];
  for (size_t unit = 0; unit < units.size(); ++unit) {
    for (const at::Tensor& parameter : units[unit]) {
      --unplaced[parameter.unsafeGetTensorImpl()];
      units_of[parameter.unsafeGetTensorImpl()].insert(unit + 1);
    }
  }
  std::vector<std::pair<std::set<size_t>, NamedTensors>> plans;
  std::map<std::string, size_t> plan_of;
  for (const auto& [name, parameter] : parameters) {
    const void* key = parameter.unsafeGetTensorImpl();
    if (!homes_.emplace(key, Home{}).second) continue;
    if (unplaced[key] > 0) units_of[key].insert(kRoot);
    const std::string kind =
        fmt::format("{} {} {} {} {}", units_of[key], parameter.toString(), parameter.device().str(),
                    parameter.requires_grad(), apart.contains(key) ? name : "");
    const auto [plan, is_new] = plan_of.emplace(kind, plans.size());
    if (is_new) plans.emplace_back(units_of[key], NamedTensors());
    plans[plan->second].second.emplace_back(name, parameter);
  }
  std::vector<std::vector<Flat*>> flats(units.size() + 1);
  for (const auto& [users, members] : plans) {
    Flat& flat = flats_.emplace_back(mesh, members);
    for (const size_t unit : users) flats[unit].push_back(&flat);
    for (size_t i = 0; i < members.size(); ++i) homes_[members[i].second.unsafeGetTensorImpl()] = {&flat, i};
  }
  return flats;
}

void Sharding::take(const at::Tensor& parameter, const at::Tensor& whole, Piece piece) {
  const Home& home = homes_.at(parameter.unsafeGetTensorImpl());
  const Flat::Member& member = home.flat->members[home.member];
  piece.begin = member.piece.begin;
  member.own.copy_(memory_of(whole).narrow(0, piece.begin, member.own.numel()));
  cut(parameter, piece, member.own);
}

void Sharding::refresh() {
  for (Flat& flat : flats_) {
    const auto trainable = [](const Flat::Member& member) { return member.parameter.requires_grad(); };
    if (flat.bucket != nullptr || std::ranges::none_of(flat.members, trainable)) continue;
    require_same(group_, "the set of trainable parameters", {flat.members[0].name});
    std::vector<Slot> slots;
    slots.reserve(flat.members.size());
    for (const Flat::Member& member : flat.members)
      slots.push_back({.name = member.name, .parameter = member.parameter, .offset = member.shard_offset});
    flat.bucket = &buckets_.add(flat.shard, std::move(slots));
  }
}

bool Sharding::knows(const at::Tensor& parameter) const {
  return homes_.contains(parameter.unsafeGetTensorImpl());
}

const Slot* Sharding::slot_of(const at::Tensor& parameter) const {
  const auto found = homes_.find(parameter.unsafeGetTensorImpl());
  if (found == homes_.end() || found->second.flat->bucket == nullptr) return nullptr;
  return &found->second.flat->bucket->slots[found->second.member];
}

void Sharding::require_joinable() const {
  throw InputError(
      "join cannot stand in for a rank that holds a shard: give one that has run out empty batches instead");
}

void Sharding::pass(const std::function<void()>& body) {
  if (in_pass_) return body();
  begin_pass();
  try {
    for (Flat& flat : flats_) {
      if (flat.in_place()) flat.open();
    }
    acquire(kRoot, /*in_backward=*/false);
    body();
    end_pass();
  } catch (...) {
    close_all();
    throw;
  }
  close_all();
}

// The barrier lets each rank's changes to its shard be seen, and tells a new pass from another rank's last.
void Sharding::begin_pass() {
  const replay::Pause pause;
  for (const Flat& flat : flats_) {
    for (const Flat::Member& member : flat.members) {
      if (!member.parameter.is_alias_of(member.own)) throw converted(member.name);
    }
  }
  shards_.barrier();
  in_pass_ = true;
  for (Flat& flat : flats_) {
    for (Flat::Member& member : flat.members) {
      member.used = std::exchange(member.parameter.mutable_grad(), {}).defined();
      member.version = member.parameter._version();
    }
    flat.has_sums = std::ranges::any_of(flat.members, &Flat::Member::used);
  }
}

void Sharding::end_pass() {
  for (Flat& flat : flats_) {
    if (flat.has_gradients()) exchange_.reduce(flat);
  }
  exchange_.settle();
  const replay::Pause pause;
  std::vector<uint8_t> used;
  for (const Flat& flat : flats_) {
    flat.require_unchanged();
    for (const Flat::Member& member : flat.members) used.push_back(member.used);
  }
  shards_.all_reduce(at::from_blob(used.data(), {std::ssize(used)}, at::kByte), ReduceOp::Max);
  auto next = used.begin();
  for (Flat& flat : flats_) {
    for (Flat::Member& member : flat.members) member.used = *next++ != 0;
  }
}

void Sharding::close_all() {
  for (Flat& flat : flats_) {
    flat.users = 0;
    if (flat.is_open()) flat.close();
    for (size_t i = 0; flat.bucket != nullptr && i < flat.members.size(); ++i)
      flat.bucket->slots[i].expose(flat.members[i].used);
  }
  exchange_.reset();
  entered_.clear();
  reopened_.clear();
  in_pass_ = false;
}

void Sharding::acquire(size_t unit, bool in_backward) {
  const std::vector<Flat*>& flats = exchange_.flats_of(unit);
  if (!std::ranges::all_of(flats, &Flat::is_open)) {
    const std::vector<at::Tensor> wholes = exchange_.gather(unit, in_backward);
    for (size_t i = 0; i < flats.size(); ++i) {
      if (!flats[i]->is_open()) flats[i]->open(wholes[i]);
    }
  }
  for (Flat* flat : flats) ++flat->users;
}

void Sharding::release(size_t unit) {
  for (Flat* flat : exchange_.flats_of(unit)) {
    if (--flat->users > 0) continue;
    if (flat->has_gradients()) exchange_.reduce(*flat);
    if (!flat->in_place()) flat->close();
  }
}

void Sharding::enter(size_t unit) {
  if (!in_pass_)
    throw InputError("the model is sharded: call the FullyShardedDataParallel or Pipeline in its place");
  if (const auto node = autograd::get_current_node()) {  // it is being recomputed
    return reopen({unit + 1, node->sequence_nr()}, node->sequence_nr());
  }
  acquire(unit + 1, /*in_backward=*/false);
  Call& call = entered_.emplace_back(Call{unit + 1, at::sequence_number::peek()});
  if (!at::GradMode::is_enabled()) return;
  // Autocast will find these in its cache. Autograd saves them, so they must be freed as the weights are.
  for (const Flat* flat : exchange_.flats_of(call.unit)) {
    for (const Flat::Member& member : flat->members) {
      if (!is_cast_by_autocast(member.parameter)) continue;
      const at::DeviceType device = member.parameter.device().type();
      const at::Tensor cast =
          at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), member.parameter, device);
      call.casts.emplace_back(cast.detach(), member.parameter);
    }
  }
}

void Sharding::leave(size_t unit) {
  if (autograd::get_current_node()) return;
  if (entered_.empty() || entered_.back().unit != unit + 1)
    throw InputError(fmt::format("unit {} cannot be left, as it is not the one that was last entered", unit));
  Call call = std::move(entered_.back());
  entered_.pop_back();
  call.end = at::sequence_number::peek();
  if (!call.casts.empty()) at::autocast::clear_cache();
  std::erase_if(call.casts, [](const auto& cast) { return cast.first.storage().use_count() == 1; });
  for (const auto& [cast, parameter] : call.casts) free_memory(cast);
  release(call.unit);
  if (call.end > call.first) calls_.push_back(std::move(call));
}

// Hooks go on the graph itself, so it does not matter by which tensors a unit's results have left it.
void Sharding::backward(const at::Tensor& root, const at::Tensor& gradient) {
  std::vector<autograd::Node*> nodes = nodes_below(root);
  std::ranges::sort(nodes, std::greater(), &autograd::Node::sequence_nr);
  std::vector<Call> others;
  for (Call& call : calls_) {
    const auto highest =
        std::ranges::upper_bound(nodes, call.end, std::greater(), &autograd::Node::sequence_nr);
    if (highest == nodes.end() || (*highest)->sequence_nr() < call.first) {
      others.push_back(std::move(call));
    } else {
      (*highest)->add_pre_hook(std::make_unique<Hook>(*this, std::move(call), (*highest)->sequence_nr()));
    }
  }
  calls_ = std::move(others);
  root.backward(gradient);
  finish_calls_above(0);
}

void Sharding::reopen(Call call, uint64_t node) {
  finish_calls_above(node);
  acquire(call.unit, /*in_backward=*/true);
  for (const auto& [cast, parameter] : call.casts)
    restore_memory(cast, parameter.detach().to(cast.scalar_type()));
  reopened_.push_back(std::move(call));
}

void Sharding::finish_calls_above(uint64_t node) {
  for (Call& call : std::exchange(reopened_, {})) {
    if (call.first > node) {
      call.casts.clear();
      release(call.unit);
    } else {
      reopened_.push_back(std::move(call));
    }
  }
}

}  // namespace lockstep::parallel
