#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/errands.h"
#include "comm/network.h"
#include "shm/mailbox.h"

namespace lockstep::comm {

/// A standing conversation with each rank on another host, in small frames: messages and offers of large
/// ones, alarms, questions about a rank's last call, and goodbyes. A thread a link takes them in, so a rank
/// answers even while it computes, and the end of a connection is seen at once.
class Links final : public shm::Host::Remote {
 public:
  Links(shm::Host& host, shm::Mailbox& mailbox, std::unique_ptr<Wire> wire);
  /// Gives the peers a moment to confirm that they have all that was sent, as closing could discard it.
  ~Links() override;

  Network& network() { return network_; }
  shm::Status::State state(int rank, bool is_closed);

  /// Starts a send to another host. With `will_wait`, it may also finish it.
  void send(const shm::RequestPtr& request, bool will_wait);

  void ask(std::vector<shm::Status>& statuses) override;
  void alarm(const std::string& failure) override;

 private:
  struct Header;
  struct Link;

  void post(Link& link, Header header, const Buffer& body = {}, shm::RequestPtr request = nullptr);
  template <class Answered>
  void post_to_all(const Header& header, const Buffer& body, Answered answered,
                   std::chrono::milliseconds patience);
  void listen(Link& link);
  void take(Link& link, const Header& header, const std::byte* body);
  void move_body(shm::RequestPtr request, uint32_t offer, bool is_inline);

  shm::Host& host_;
  shm::Mailbox& mailbox_;
  std::unique_ptr<Wire> wire_;
  Network network_;
  const size_t small_bytes_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool has_alarmed_ = false;
  bool is_closing_ = false;
  uint32_t offers_ = 0;
  Errands errands_;
  /// By rank; null for the ranks of this host.
  std::vector<std::unique_ptr<Link>> links_;
};

}  // namespace lockstep::comm
