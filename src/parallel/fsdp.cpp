#include "lockstep/fsdp.h"

#include "lockstep/parts.h"
#include "parallel/division.h"

namespace lockstep {

FullyShardedDataParallel::FullyShardedDataParallel(const Group& group, const Model& model,
                                                   const ShardOptions& options)
    : FullyShardedDataParallel(Mesh(group, {.shards = group.size()}), model, options) {}

FullyShardedDataParallel::FullyShardedDataParallel(const Mesh& mesh, const Model& model,
                                                   const ShardOptions& options) {
  if (mesh.stages().size() > 1)
    throw InputError("the mesh has several stages: use a Pipeline, which shards too");
  model_ = parallel::Division::divide(mesh, model, {.sharding = options});
}

void FullyShardedDataParallel::run(const std::function<void()>& body) const {
  const at::NoGradGuard no_grad;
  model_.division->pass(body);
}

void FullyShardedDataParallel::enter(size_t unit) const { model_.division->sharding()->enter(unit); }
void FullyShardedDataParallel::leave(size_t unit) const { model_.division->sharding()->leave(unit); }

UnitImpl::UnitImpl(Model module, const UnitOptions& options)
    : Module("lockstep::Unit"),
      module_(std::move(module)),
      wrapped_(module_.modules()[0]),
      options_(options) {
  for (const auto& item : wrapped_->named_parameters(/*recurse=*/false))
    register_parameter(item.key(), item.value(), item->requires_grad());
  for (const auto& item : wrapped_->named_buffers(/*recurse=*/false))
    register_buffer(item.key(), item.value());
  for (const auto& item : wrapped_->named_children()) register_module(item.key(), item.value());
}

at::Tensor UnitImpl::forward(const at::Tensor& inputs) {
  if (!module_.forward)
    throw InputError("this unit has no forward() from one tensor to one tensor: use run()");
  return run([&] {
    return options_.recompute ? recomputed(Part(module_)).forward(inputs) : module_.forward(inputs);
  });
}

void UnitImpl::train(bool on) {
  Module::train(on);
  wrapped_->train(on);
}

void UnitImpl::enter() const {
  if (const auto division = division_.lock()) division->sharding()->enter(index_);
}

void UnitImpl::leave() const {
  if (const auto division = division_.lock()) division->sharding()->leave(index_);
}

}  // namespace lockstep
