#include "launch/tcp_store.h"

#include <c10/util/Flags.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <resolv.h>
#include <torch/version.h>

#include <filesystem>
#include <future>
#include <thread>

#include "cluster/text.h"
#include "launch/store.h"

C10_DECLARE_int(caffe2_log_level);

namespace lockstep::launch {
namespace {

using TcpStorePointer = c10::intrusive_ptr<c10d::TCPStore>;

/// Constructs a store on a thread of its own, and returns null if that takes longer than its timeout.
///
/// The constructor waits for ever on a server that accepts and says nothing, so the thread may be abandoned.
/// It also asks DNS for its own socket's name, only to log it, and one lost reply costs five seconds. Name
/// servers are set for each thread, so this one has none, and c10d's warning about that is held back.
TcpStorePointer construct(const std::string& address, const c10d::TCPStoreOptions& options) {
  constexpr int kErrorsOnly = 2;
  std::packaged_task<TcpStorePointer()> task([=] {
    res_init();
    _res.nscount = 0;
    return c10::make_intrusive<c10d::TCPStore>(address, options);
  });
  auto store = task.get_future();
  const int log_level = std::exchange(FLAGS_caffe2_log_level, std::max(FLAGS_caffe2_log_level, kErrorsOnly));
  std::thread(std::move(task)).detach();
  const bool in_time = store.wait_for(options.timeout) == std::future_status::ready;
  FLAGS_caffe2_log_level = log_level;
  return in_time ? store.get() : nullptr;
}

class TcpStore : public Store {
 public:
  explicit TcpStore(TcpStorePointer store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override {
    translated([&] { store_->set(key, {value.begin(), value.end()}); });
  }
  void append(const std::string& key, const std::string& value) override {
    translated([&] { store_->append(key, {value.begin(), value.end()}); });
  }
  std::vector<std::string> get(const std::vector<std::string>& keys) override {
    std::vector<std::string> values;
    translated([&] {
      for (const auto& bytes : store_->multiGet(keys)) values.emplace_back(bytes.begin(), bytes.end());
    });
    return values;
  }

 private:
  static void translated(const std::function<void()>& call) {
    try {
      call();
    } catch (const c10::DistNetworkError&) {
      throw CommError("the connection closed");
    } catch (const c10::Error& error) {
      throw CommError(message_of(error));
    }
  }

  TcpStorePointer store_;
};

/// The number that a function of LibTorch's CUDA libraries reports, or 0.
int cuda_library_version(const char* function) {
  Dl_info c10 = {};
  dladdr(&FLAGS_caffe2_log_level, &c10);
  const auto path = std::filesystem::path(c10.dli_fname).replace_filename("libtorch_cuda.so");
  void* library = dlopen(path.c_str(), RTLD_LAZY);
  void* address = library != nullptr ? dlsym(library, function) : nullptr;
  int version = 0;
  if (address != nullptr) reinterpret_cast<int (*)(int*)>(address)(&version);
  return version;
}

class Module : public TorchModule {
 public:
  std::unique_ptr<Store> serve(const cluster::Listener& listener) const override {
    const c10d::TCPStoreOptions options = {
        .port = listener.endpoint.port,
        .isServer = true,
        .waitWorkers = false,
        .masterListenFd = checked(fcntl(listener.socket.get(), F_DUPFD_CLOEXEC, 0), "serve the store")};
    auto store = construct(listener.endpoint.host, options);
    if (!store) throw Error("the store on " + listener.endpoint.text() + " did not start");
    return std::make_unique<TcpStore>(std::move(store));
  }

  std::unique_ptr<Store> connect(const cluster::Endpoint& endpoint,
                                 std::chrono::milliseconds timeout) const override {
    return std::make_unique<TcpStore>(connect_tcp_store(endpoint, timeout));
  }

  void silence() const override { FLAGS_caffe2_log_level = 3; }

  Versions versions() const override {
    using std::to_string;
    Versions versions = {.torch = TORCH_VERSION};
    if (const int cuda = cuda_library_version("cudaRuntimeGetVersion"))
      versions.cuda = to_string(cuda / 1000) + "." + to_string(cuda % 1000 / 10);
    if (const int nccl = cuda_library_version("ncclGetVersion"))
      versions.nccl =
          to_string(nccl / 10000) + "." + to_string(nccl / 100 % 100) + "." + to_string(nccl % 100);
    return versions;
  }
};

}  // namespace

TcpStorePointer connect_tcp_store(const cluster::Endpoint& endpoint, std::chrono::milliseconds timeout) {
  try {
    if (auto store =
            construct(endpoint.host, {.port = endpoint.port, .waitWorkers = false, .timeout = timeout}))
      return store;
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a wrong answer is reported as none is.
  }
  throw CommError("what listens on " + endpoint.text() + " did not answer as a job's store within " +
                  cluster::seconds_text(timeout) + ": is the port another program's?");
}

std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

const TorchModule* lockstep_torch_module() {
  static const Module module;
  return &module;
}

}  // namespace lockstep::launch
