// Autograd has one thread for all of the CPU, so the replicas' graphs are kept out of the caller's. That sees
// one node, from the inputs and the model's parameters to the outputs, whose backward pass runs each
// replica's graph on that replica's thread.

#include "lockstep/data_parallel.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>
#include <c10/core/thread_pool.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <future>

#include "replay/pause.h"

namespace lockstep::parallel {

struct Worker {
  at::Device device;
  Model replica;
  std::unique_ptr<c10::ThreadPool> thread;
};

}  // namespace lockstep::parallel

namespace lockstep {

namespace {

using at::Tensor;
using parallel::Worker;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

using Workers = std::vector<Worker>;

// Runs task(i) on the threads of the first `count` workers, in the caller's modes, and waits for them all.
void run_on(const Workers& workers, size_t count, const std::function<void(size_t)>& task) {
  const at::ThreadLocalState modes;
  std::vector<std::future<void>> results;
  for (size_t i = 0; i < count; ++i) {
    const auto job = std::make_shared<std::packaged_task<void()>>([&, i] {
      const at::ThreadLocalStateGuard in_modes(modes);
      const c10::DeviceGuard on_device(workers[i].device);
      task(i);
    });
    results.push_back(job->get_future());
    workers[i].thread->run([job] { (*job)(); });
  }
  for (const auto& result : results) result.wait();
  for (auto& result : results) result.get();
}

// A tensor that the replica has under two names is undefined the second time, so that its gradient counts
// once. If cloning has cut that tie, both halves' gradients reach the model's one tensor.
variable_list leaves_of(const Tensor& inputs, const Model& replica) {
  variable_list leaves = {inputs};
  std::unordered_set<const void*> seen;
  for (const auto& [name, tensor] : replica.parameters())
    leaves.push_back(seen.insert(tensor.unsafeGetTensorImpl()).second ? tensor : Tensor());
  return leaves;
}

// One call's graphs.
struct Pass : torch::CustomClassHolder {
  struct Part {
    variable_list leaves;  // its inputs, and then its replica's parameters
    Tensor outputs;
  };

  std::shared_ptr<const Workers> workers;
  std::vector<Part> parts;
  std::vector<at::Device> homes;  // of the caller's tensors, in the order of the leaves

  variable_list gradients_of(const Part& part, const Tensor& upstream, bool keep_graph) const {
    variable_list wanted, all(part.leaves.size());
    std::ranges::copy_if(part.leaves, std::back_inserter(wanted), &Tensor::requires_grad);
    if (!part.outputs.requires_grad()) return all;
    const variable_list found =
        torch::autograd::grad({part.outputs}, wanted, {upstream.to(part.outputs.device())}, keep_graph,
                              /*create_graph=*/false, /*allow_unused=*/true);
    auto next = found.begin();
    for (size_t i = 0; i < all.size(); ++i) {
      if (part.leaves[i].requires_grad()) all[i] = *next++;
      if (all[i].defined()) all[i] = all[i].to(homes[i]);
    }
    return all;
  }

  variable_list backward(const Tensor& upstream) const {
    if (at::GradMode::is_enabled())
      throw InputError("DataParallel has no second derivatives: use DistributedDataParallel");
    const bool keep_graph = torch::autograd::get_current_graph_task_keep_graph();
    std::vector<int64_t> rows;
    rows.reserve(parts.size());
    for (const Part& part : parts) rows.push_back(part.outputs.size(0));
    const auto pieces = upstream.split_with_sizes(rows);
    std::vector<variable_list> each(parts.size());
    run_on(*workers, parts.size(), [&](size_t i) {
      c10::AutogradState::get_tls_state().set_multithreading_enabled(
          false);  // the engine's threads wait for us
      each[i] = gradients_of(parts[i], pieces[i], keep_graph);
    });

    variable_list sums(homes.size()), of_inputs;
    for (size_t part = 0; part < parts.size(); ++part) {
      const Tensor &inputs = parts[part].leaves[0], &gradient = each[part][0];
      if (inputs.requires_grad())
        of_inputs.push_back(gradient.defined() ? gradient : at::zeros_like(inputs, homes[0]));
      for (size_t i = 1; i < sums.size(); ++i) {
        if (const Tensor& term = each[part][i]; term.defined())
          sums[i] = sums[i].defined() ? sums[i] + term : term;
      }
    }
    if (!of_inputs.empty()) sums[0] = at::cat(of_inputs);
    return sums;
  }
};

struct Joined : torch::autograd::Function<Joined> {
  static Tensor forward(AutogradContext* context, at::TensorList sources,
                        const c10::intrusive_ptr<Pass>& pass) {
    context->saved_data["pass"] = c10::IValue::make_capsule(pass);
    context->save_for_backward(sources.vec());
    variable_list pieces;
    for (const Pass::Part& part : pass->parts) pieces.push_back(part.outputs.to(pass->homes.back()));
    return at::cat(pieces);
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    const replay::Pause pause;
    context->get_saved_variables();  // throws if a weight has changed since, as for a plain model
    auto gradients = c10::static_intrusive_pointer_cast<Pass>(context->saved_data["pass"].toCapsule())
                         ->backward(upstream[0]);
    gradients.emplace_back();  // for `pass`
    return gradients;
  }
};

// On the model's own device, a replica's weights are the very memory of the model's.
void follow(const Worker& worker, const Model& model) {
  const NamedTensors from = model.state(), to = worker.replica.state();
  const size_t parameters = model.parameters().size();
  if (!std::ranges::equal(from, to, {}, &NamedTensors::value_type::first, &NamedTensors::value_type::first))
    throw InputError("DataParallel's replicas do not have the model's parameters and buffers: build it anew");
  for (size_t i = 0; i < from.size(); ++i) {
    const Tensor &source = from[i].second, &target = to[i].second;
    if (source.is_same(target))
      throw InputError("DataParallel needs replicas that are new modules, but " + from[i].first +
                       " is shared");
    target.set_data(source.detach().to(worker.device, source.scalar_type(), false, /*copy=*/i >= parameters));
    target.set_requires_grad(source.requires_grad());
  }
  const auto parts = model.modules(), copies = worker.replica.modules();
  for (size_t i = 0; i < parts.size(); ++i) {
    if (copies.at(i)->is_training() != parts[i]->is_training()) copies[i]->train(parts[i]->is_training());
  }
}

}  // namespace

struct DataParallel::Impl {
  Model model;
  Workers workers;
};

DataParallel::DataParallel(const Model& model, const std::vector<at::Device>& devices,
                           const std::function<Model()>& build)
    : impl_(std::make_shared<Impl>(Impl{model})) {
  if (devices.empty()) throw InputError("DataParallel needs a device");
  const int threads = at::get_num_threads();
  at::Generator random = at::detail::getDefaultCPUGenerator();
  // Building draws weights that are never used, and a thread's count also becomes the process's default.
  const auto restore = c10::make_scope_exit([&, state = random.get_state()] {
    random.set_state(state);
    at::set_num_threads(threads);
  });
  for (const at::Device device : devices) {
    const Worker& worker =
        impl_->workers.emplace_back(Worker{device, build(), std::make_unique<c10::ThreadPool>(1)});
    if (!worker.replica.forward)
      throw InputError("DataParallel needs a forward() from one tensor to one tensor");
    follow(worker, model);
  }
  std::mutex one_at_a_time;
  run_on(impl_->workers, devices.size(), [&](size_t) {
    const std::lock_guard lock(one_at_a_time);
    at::internal::lazy_init_num_threads();
    at::set_num_threads(std::max<int>(1, threads / devices.size()));
  });
}

Tensor DataParallel::operator()(const Tensor& inputs) const {
  const replay::Pause pause;  // the replicas' threads are not recorded
  if (inputs.dim() == 0)
    throw InputError("DataParallel needs inputs whose first dimension numbers the samples");
  const Model& model = impl_->model;
  const Workers& workers = impl_->workers;
  const auto shares =
      inputs.detach().tensor_split(std::clamp<int64_t>(inputs.size(0), 1, std::ssize(workers)));
  variable_list sources = {inputs};
  for (const auto& [name, parameter] : model.parameters()) sources.push_back(parameter);

  const auto pass = c10::make_intrusive<Pass>();
  pass->workers = {impl_, &workers};
  pass->parts.resize(shares.size());
  for (const Tensor& source : sources) pass->homes.push_back(source.device());
  run_on(workers, shares.size(), [&](size_t i) {
    follow(workers[i], model);
    Pass::Part& part = pass->parts[i];
    part.leaves =
        leaves_of(shares[i].to(workers[i].device).detach().set_requires_grad(inputs.requires_grad()),
                  workers[i].replica);
    // A copy, since the shares have one version counter, and a model may work in place.
    part.outputs = workers[i].replica.forward(part.leaves[0].clone());
    if (part.outputs.dim() == 0)
      throw InputError("DataParallel needs outputs whose first dimension numbers the samples");
  });

  const NamedTensors buffers = model.buffers(), first = workers[0].replica.buffers();
  for (size_t i = 0; i < buffers.size(); ++i)
    buffers[i].second.variable_data().copy_(first[i].second.detach());
  return Joined::apply(at::TensorList(sources), pass);
}

DataParallel::operator Model() const {
  Model model = impl_->model;
  model.forward = *this;
  return model;
}

}  // namespace lockstep
