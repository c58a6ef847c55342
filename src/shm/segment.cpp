#include "shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <string>

namespace lockstep::shm {
namespace {

struct flock lock_on(int seat) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = seat, .l_len = 1};
}

}  // namespace

Segment::Segment() : file_(checked(memfd_create("lockstep", MFD_CLOEXEC), "create shared memory")) {
  checked(fchmod(file_.get(), S_IRUSR | S_IWUSR), "protect shared memory");
}

Mapping Segment::map(size_t offset, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(mappings_, [](const auto& entry) { return entry.second.expired(); });
  if (Mapping known = mappings_[offset].lock()) return known;

  const std::string action = "map " + std::to_string(bytes) + " bytes of shared memory";
  // Unlike ftruncate, this cannot shrink the file when a faster rank has grown it further.
  while (fallocate(file_.get(), 0, offset + bytes - 1, 1) != 0) {
    if (errno != EINTR) throw_system_error(action);
  }
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), offset);
  if (start == MAP_FAILED) throw_system_error(action);
  // A core dump would bring every untouched page into being.
  madvise(start, bytes, MADV_DONTDUMP);
  Mapping mapping(static_cast<std::byte*>(start), [bytes](std::byte* at) { munmap(at, bytes); });
  mappings_[offset] = mapping;
  return mapping;
}

void Segment::take_seat(int seat) {
  struct flock lock = lock_on(seat);
  checked(fcntl(file_.get(), F_SETLK, &lock), "lock shared memory");
}

bool Segment::is_seat_taken(int seat) const {
  // Asked in this way, the kernel reports this process's own locks too.
  struct flock lock = lock_on(seat);
  checked(fcntl(file_.get(), F_OFD_GETLK, &lock), "test a lock on shared memory");
  return lock.l_type != F_UNLCK;
}

}  // namespace lockstep::shm
