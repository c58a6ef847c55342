#pragma once

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>

#include "comm/wire.h"

namespace lockstep::testing {

/// Gloo's behaviour between threads, in code that the sanitizers can see into.
class MemoryWire final : public comm::Wire {
  struct Pending;

 public:
  struct Switch {
    std::mutex mutex;
    std::condition_variable changed;
    /// By sender, receiver and tag. A queue holds only sends, or only receives.
    std::map<std::tuple<int, int, int>, std::deque<Pending*>> queues;
    std::set<int> gone;
  };

  MemoryWire(Switch& hub, int rank) : hub_(hub), rank_(rank) {}
  ~MemoryWire() override {
    const std::scoped_lock lock(hub_.mutex);
    hub_.gone.insert(rank_);
    hub_.changed.notify_all();
  }

  comm::TransferPtr send(int rank, int tag, const std::byte* data, size_t bytes) override {
    return std::make_shared<Pending>(hub_, std::tuple(rank_, rank, tag), true, const_cast<std::byte*>(data),
                                     bytes);
  }
  comm::TransferPtr receive(int rank, int tag, std::byte* data, size_t bytes) override {
    return std::make_shared<Pending>(hub_, std::tuple(rank, rank_, tag), false, data, bytes);
  }

 private:
  struct Pending final : comm::Transfer {
    Pending(Switch& hub, std::tuple<int, int, int> key, bool is_send, std::byte* data, size_t bytes)
        : hub(hub), key(key), is_send(is_send), data(data), bytes(bytes) {
      const std::scoped_lock lock(hub.mutex);
      auto& queue = hub.queues[key];
      if (queue.empty() || queue.front()->is_send == is_send) {
        queue.push_back(this);
        return;
      }
      Pending& other = *queue.front();
      queue.pop_front();
      const Pending& from = is_send ? *this : other;
      std::memcpy(is_send ? other.data : data, from.data, from.bytes);
      is_done = other.is_done = true;
      hub.changed.notify_all();
    }
    ~Pending() override {
      const std::scoped_lock lock(hub.mutex);
      std::erase(hub.queues[key], this);
    }

    Result wait() override {
      const int peer = is_send ? std::get<1>(key) : std::get<0>(key);
      std::unique_lock lock(hub.mutex);
      hub.changed.wait(lock, [&] { return is_done || is_interrupted || hub.gone.contains(peer); });
      if (!is_done && hub.gone.contains(peer)) return Result::Broken;
      return std::exchange(is_interrupted, false) ? Result::Interrupted : Result::Done;
    }
    void interrupt() override {
      const std::scoped_lock lock(hub.mutex);
      is_interrupted = true;
      hub.changed.notify_all();
    }

    Switch& hub;
    std::tuple<int, int, int> key;
    bool is_send;
    std::byte* data;
    size_t bytes;
    bool is_done = false;
    bool is_interrupted = false;
  };

  Switch& hub_;
  int rank_;
};

}  // namespace lockstep::testing
