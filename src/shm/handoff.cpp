#include "shm/handoff.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/utsname.h>

#include <cstring>
#include <fstream>
#include <random>

#include "lockstep/error.h"

namespace lockstep::shm {
namespace {

using Clock = std::chrono::steady_clock;

Descriptor unix_socket() {
  return Descriptor(checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "create a Unix socket"));
}

int attach(int (*how)(int, const sockaddr*, socklen_t), const Descriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return how(socket.get(), reinterpret_cast<sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + 1 + length);
}

bool is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

bool becomes_readable(const Descriptor& socket, Clock::time_point deadline) {
  pollfd watched{.fd = socket.get(), .events = POLLIN};
  while (poll(&watched, 1, 100) <= 0) {
    if (Clock::now() > deadline) return false;
  }
  return true;
}

/// A number, with room for a descriptor.
class Packet {
 public:
  int number = 0;

  bool send(const Descriptor& socket, int descriptor = -1) {
    if (descriptor >= 0) {
      cmsghdr* header = CMSG_FIRSTHDR(&message_);
      *header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
      std::memcpy(CMSG_DATA(header), &descriptor, sizeof(int));
    } else {
      message_.msg_controllen = 0;
    }
    return sendmsg(socket.get(), &message_, MSG_NOSIGNAL) > 0;
  }

  bool receive(const Descriptor& socket, Clock::time_point deadline) {
    return becomes_readable(socket, deadline) && recvmsg(socket.get(), &message_, MSG_CMSG_CLOEXEC) > 0;
  }

  Descriptor take_descriptor() {
    int descriptor = -1;
    if (cmsghdr* header = CMSG_FIRSTHDR(&message_)) std::memcpy(&descriptor, CMSG_DATA(header), sizeof(int));
    return Descriptor(descriptor);
  }

 private:
  alignas(cmsghdr) char control_[CMSG_SPACE(sizeof(int))]{};
  iovec body_{&number, sizeof number};
  msghdr message_{
      .msg_iov = &body_, .msg_iovlen = 1, .msg_control = control_, .msg_controllen = sizeof control_};
};

/// Returns the ranks that did not come.
std::vector<int> serve(const Descriptor& listener, const Segment& segment, std::span<const int> members,
                       Clock::time_point deadline) {
  std::vector<int> missing(members.begin() + 1, members.end());
  std::vector<Descriptor> seated;
  while (!missing.empty() && becomes_readable(listener, deadline)) {
    Descriptor peer(checked(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept a rank"));
    if (!is_same_user(peer)) continue;
    Packet answer;
    if (!Packet().send(peer, segment.descriptor()) || !answer.receive(peer, deadline)) continue;
    std::erase(missing, answer.number);
    seated.push_back(std::move(peer));
  }
  if (missing.empty()) {
    for (const Descriptor& peer : seated) Packet().send(peer);
  }
  return missing;
}

std::shared_ptr<Segment> fetch(const std::string& name, int rank, int seat, Clock::time_point deadline) {
  const Descriptor socket = unix_socket();
  Packet offer;
  if (attach(connect, socket, name) != 0 || !is_same_user(socket) || !offer.receive(socket, deadline))
    return {};
  auto segment = std::make_shared<Segment>(offer.take_descriptor());
  segment->take_seat(seat);
  Packet answer;
  answer.number = rank;
  return answer.send(socket) && Packet().receive(socket, deadline) ? segment : nullptr;
}

}  // namespace

std::string host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  // Virtual machines that were cloned while running differ in their names alone.
  utsname system{};
  uname(&system);
  return fmt::format("{} {} {} {}", system.nodename, boot, network.st_ino, geteuid());
}

Handoff::Handoff() : listener_(unix_socket()) {
  std::random_device random;
  name_ = fmt::format("lockstep-{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
  checked(attach(bind, listener_, name_), "name a Unix socket");
  checked(listen(listener_.get(), SOMAXCONN), "listen on a Unix socket");
}

std::shared_ptr<Segment> Handoff::join(const std::string& first_name, std::span<const int> members, int seat,
                                       const Wording& wording, std::chrono::milliseconds timeout) {
  const auto deadline = Clock::now() + timeout;
  if (seat > 0) {
    if (auto segment = fetch(first_name, members[seat], seat, deadline)) return segment;
    throw CommError(
        fmt::format("init cannot finish: rank {} did not share its memory. It has died, or it gave up "
                    "on another rank of this host",
                    wording.name(members[0])));
  }
  auto segment = std::make_shared<Segment>();
  segment->take_seat(0);
  const std::vector<int> missing = serve(listener_, *segment, members, deadline);
  if (missing.empty()) return segment;
  throw CommError(fmt::format("init timed out after {:g} s: {} did not come for this host's shared memory",
                              timeout.count() / 1e3, wording.ranks(missing)));
}

}  // namespace lockstep::shm
