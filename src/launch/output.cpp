#include "launch/output.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <climits>
#include <cstdlib>
#include <cstring>
#include <deque>

namespace lockstep::launch {
namespace {

using namespace std::chrono_literals;

constexpr auto kNone = std::string_view::npos;
/// Beyond this, workers wait for the console, and an unfinished line is passed on in pieces.
constexpr size_t kBufferBytes = size_t{4} << 20;
constexpr size_t kTailBytes = 4096, kTailLines = 12;
/// How long a terminal waits for the rest of a line.
constexpr auto kLinePatience = 50ms;

bool open_terminal(int like, Descriptor& source, Descriptor& workers_end) {
  source = Descriptor(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  if (!source || unlockpt(source.get()) != 0) return false;
  workers_end = Descriptor(ioctl(source.get(), TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC));
  termios mode = {};
  if (tcgetattr(workers_end.get(), &mode) != 0) return false;
  mode.c_oflag &= ~OPOST;  // The real terminal translates line ends.
  tcsetattr(workers_end.get(), TCSANOW, &mode);
  winsize size = {};
  if (ioctl(like, TIOCGWINSZ, &size) == 0) ioctl(workers_end.get(), TIOCSWINSZ, &size);
  return true;
}

bool write_all(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(fd, text.data(), text.size()));
    if (written < 0) return false;
    text.remove_prefix(written);
  }
  return true;
}

}  // namespace

Console::Console(int fd) : fd_(fd), terminal_(isatty(fd) == 1) {}

void Console::add(const void* writer, std::string_view prefix, std::string_view text) {
  if (text.empty()) return;
  if (open_line_ != nullptr && open_line_ != writer) {
    // The progress bars of several ranks take turns on one line, instead of scrolling.
    queue_ += terminal_ && open_line_is_redrawn_ && text.front() == '\r' ? "\r\033[K" : "\n";
    open_line_ = nullptr;
  }
  while (!text.empty()) {
    const auto line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    if (open_line_ == nullptr) {
      queue_ += prefix;
      open_line_is_redrawn_ = false;
    }
    queue_ += line;
    open_line_ = line.back() == '\n' ? nullptr : writer;
    open_line_is_redrawn_ |= line.find('\r') != kNone;
    text.remove_prefix(line.size());
  }
}

void Console::end_line(const void* writer) {
  if (open_line_ == writer) add(writer, "", "\n");
}

void Console::flush(std::chrono::milliseconds patience) {
  for (pollfd ready = {fd_, POLLOUT}; queued() > 0 && poll(&ready, 1, int(patience.count())) > 0;) {
    // A pipe that is ready takes this much without blocking, and in one piece even if others write to it.
    auto piece = std::string_view(queue_).substr(written_, PIPE_BUF);
    if (const size_t end = piece.rfind('\n'); end != kNone) piece = piece.substr(0, end + 1);
    const ssize_t written = write(fd_, piece.data(), piece.size());
    if (written < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    closed_ |= written < 0 && errno == EPIPE;
    written_ += written < 0 ? queued() : written;
  }
  if (written_ >= queued()) queue_.erase(0, std::exchange(written_, 0));
}

Stream::Stream(Console& console, Route route) : console_(console), route_(std::move(route)) {
  if (!route_.file.empty()) {
    const int flags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC;
    file_ = Descriptor(checked(open(route_.file.c_str(), flags, 0666), "create " + route_.file));
  }
  const bool interactive = route_.to_console && !file_ && console.is_terminal();
  if (!interactive || !open_terminal(console.fd(), source_, workers_end_)) {
    int ends[2];
    checked(pipe2(ends, O_CLOEXEC), "open a pipe for a worker's output");
    source_ = Descriptor(ends[0]);
    workers_end_ = Descriptor(ends[1]);
  }
  fcntl(source_.get(), F_SETFL, O_NONBLOCK);
}

int Stream::fd_to_poll() const {
  return route_.to_console && console_.queued() > kBufferBytes ? -1 : source_.get();
}

bool Stream::read_some(Clock::time_point now) {
  char buffer[1 << 16];
  const ssize_t length = source_ ? read(source_.get(), buffer, sizeof buffer) : 0;
  if (length <= 0) {
    if (length == 0 || (errno != EAGAIN && errno != EINTR)) source_ = {};
    return false;
  }
  const std::string_view text(buffer, length);
  if (file_ && !write_all(file_.get(), text)) {
    const std::string reason = std::strerror(errno);
    console_.add(&file_,
                 "lockstep: ", "cannot write " + route_.file + ": " + reason + "; the rest is shown\n");
    file_ = {};
    route_.to_console = true;
  }
  for (const auto* mark : {"Traceback (most recent call last)", "terminate called after throwing"})
    if (text.find(mark) != kNone) last_traceback_ = now;
  tail_ += text.substr(text.size() - std::min(text.size(), kTailBytes));
  tail_.erase(0, tail_.size() - std::min(tail_.size(), kTailBytes));

  if (!route_.to_console) return true;
  pending_ += text;
  if (const size_t end = text.find_last_of("\r\n"); end != kNone)
    show(pending_.size() - text.size() + end + 1);
  if (pending_.size() > kBufferBytes) show(pending_.size());
  if (!pending_.empty() && console_.is_terminal()) due_ = std::min(due_, now + kLinePatience);
  return true;
}

void Stream::show(size_t length) {
  console_.add(this, route_.prefix, std::string_view(pending_).substr(0, length));
  pending_.erase(0, length);
  due_ = Clock::time_point::max();
}

void Stream::pump(Clock::time_point now) {
  read_some(now);
  if (now >= due_ || !source_) show(pending_.size());
}

void Stream::finish() {
  // The limit is for a writer that could not be killed.
  for (int reads = 0; reads < 64 && read_some(Clock::now());) ++reads;
  show(pending_.size());
  console_.end_line(this);
  source_ = {};
}

std::string Stream::tail() const {
  std::deque<std::string_view> lines;
  for (std::string_view rest = tail_; !rest.empty();) {
    auto line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (line.ends_with('\r')) line.remove_suffix(1);
    line.remove_prefix(line.rfind('\r') + 1);  // Of a line that was redrawn, only the last state.
    if (!line.empty()) lines.push_back(line);
    if (lines.size() > kTailLines) lines.pop_front();
  }
  std::string text;
  for (const auto line : lines) text.append(line).push_back('\n');
  return text;
}

}  // namespace lockstep::launch
