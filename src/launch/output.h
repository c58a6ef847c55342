#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "support/descriptor.h"

namespace lockstep::launch {

using Clock = std::chrono::steady_clock;

/// The launcher's standard output or error, on which no line holds the text of two writers.
///
/// It queues what its reader is not ready for, so that a stalled reader cannot delay a signal.
class Console {
 public:
  explicit Console(int fd);

  /// Adds `text`, with `prefix` before each line. `writer` tells whose unfinished line it may continue.
  void add(const void* writer, std::string_view prefix, std::string_view text);
  /// Ends the line that `writer` left unfinished, if any.
  void end_line(const void* writer);
  /// Writes until the reader has been unready for `patience`.
  void flush(std::chrono::milliseconds patience = {});

  int fd() const { return fd_; }
  bool is_terminal() const { return terminal_; }
  size_t queued() const { return queue_.size() - written_; }
  /// Whether its reader has gone, as `head` does.
  bool is_closed() const { return closed_; }

 private:
  int fd_;
  bool terminal_;
  bool closed_ = false;
  std::string queue_;
  size_t written_ = 0;
  const void* open_line_ = nullptr;
  bool open_line_is_redrawn_ = false;
};

/// Where one of a worker's streams goes.
struct Route {
  bool to_console = true;
  std::string prefix;
  /// A file that gets every byte, or empty.
  std::string file;
};

/// Carries one of a worker's streams to its route, in whole lines, and remembers how it ended.
class Stream {
 public:
  Stream(Console& console, Route route);

  /// The end to write to. It is a terminal if the text goes only to one, so that progress bars work.
  Descriptor take_workers_end() { return std::move(workers_end_); }
  /// The end to poll: negative after the stream's end, or while the console is far behind.
  int fd_to_poll() const;

  /// Passes on what has arrived.
  void pump(Clock::time_point now);
  /// When pump() must next be called, to show an unfinished line such as a prompt.
  Clock::time_point due() const { return due_; }
  /// Passes on everything, when all writers have ended.
  void finish();

  /// The last few lines.
  std::string tail() const;
  /// When it last showed the report of an uncaught Python or C++ exception.
  Clock::time_point last_traceback() const { return last_traceback_; }

 private:
  bool read_some(Clock::time_point now);
  void show(size_t length);

  Console& console_;
  Route route_;
  Descriptor source_, workers_end_, file_;
  std::string pending_, tail_;
  Clock::time_point due_ = Clock::time_point::max();
  Clock::time_point last_traceback_ = Clock::time_point::min();
};

}  // namespace lockstep::launch
