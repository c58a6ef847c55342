#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

/// What a job's hosts tell each other. Each host keeps a Status up to date, and the host of the store answers
/// with one Plan for all. Both are whole states, not events, so a host that misses some loses nothing.
namespace lockstep::launch {

/// The flags on which all hosts must agree, with their values.
using Terms = std::map<std::string, std::string>;

/// How likely a failure is to be the cause of the others, likeliest first.
enum class Blame {
  Crashed,   ///< Killed by a signal that no peer's failure brings about.
  Failed,    ///< Ended with an error by itself.
  Provoked,  ///< Ended with an error after it was told to stop.
};

/// A worker's failure, as other hosts hear of it.
struct Fault {
  int round = 0;
  Blame blame = Blame::Failed;
  /// By the wall clock, since hosts share no other.
  int64_t microseconds = 0;
  int exit_code = 1;
  std::string text;
  std::string last_lines;
};

struct Status {
  enum State {
    Ready,    ///< It has no workers, and has seen the plan for `round`.
    Running,  ///< It has the workers of `round`, or they have failed.
    Done,     ///< They have all succeeded.
    Gone,
  };

  std::string id;
  std::string name;
  Terms terms;
  /// Its place among the hosts, or -1 for any.
  int node_rank = -1;
  int workers = 1;
  std::string role;
  /// The address by which it reached the store.
  std::string reached;

  /// Changes for as long as the host is alive.
  int64_t beat = 0;
  State state = Ready;
  int round = -1;
  std::vector<Fault> faults;
  /// The signal that makes it leave, or 0.
  int leaving = 0;
  /// How many notices, such as SIGUSR1, its workers have had, and the last.
  int notices = 0;
  int notice_signal = 0;
  /// Whether its workers failed soon after a notice, which is how they say that they have stopped for it.
  bool failed_on_notice = false;
  /// From the store's host: the port of the next round's store.
  uint16_t store_port = 0;
};

struct Member {
  std::string id;
  int workers = 1;
  std::string role;
};

struct Plan {
  enum Phase {
    Gathering,  ///< Hosts stop their workers with `signal`, and get ready for `round`.
    Running,    ///< The members run workers. Other hosts wait.
    Ended,
  };

  /// Changes whenever the rest does.
  int64_t version = 0;
  Phase phase = Gathering;
  /// How many times the workers have been restarted, for any reason.
  int round = 0;
  std::vector<Member> members;
  /// An address of the store's host that is not loopback, if a member knows one.
  std::string address;
  uint16_t store_port = 0;
  int signal = 0;
  int notices = 0;
  int notice_signal = 0;
  /// The latest message for the user, and how many there have been.
  std::string news;
  int news_number = 0;
  int exit_code = 0;
  /// Hosts that may not join, by id, with the reason.
  std::map<std::string, std::string> refusals;
};

}  // namespace lockstep::launch
