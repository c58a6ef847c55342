#pragma once

#include <cstdint>
#include <string>

namespace lockstep {

/// This process's place in a job, as its launcher tells it. With no launcher, the only rank of a job of one.
struct Job {
  /// "torchrun" for whatever sets its variables, as `lockstep run` does; "slurm"; "mpirun"; or "none".
  std::string launcher = "none";
  std::string id;
  int rank = 0;
  int size = 1;
  /// This rank's place among those that the launcher started on its host, and their number.
  int local_rank = 0;
  int local_size = 1;
  /// How many times the job's workers have been restarted.
  int restarts = 0;
  /// Where the ranks meet. The address is empty if the launcher names none.
  std::string master_address;
  uint16_t master_port = 0;
  /// Whether the launcher serves the store there. If not, rank 0 does.
  bool launcher_has_store = false;

  /// Which of the `visible` devices this rank uses. A scheduler may show each rank only its own.
  int device_index(int visible) const { return visible > 0 ? local_rank % visible : -1; }
};

/// Reads the innermost launcher's variables. Throws an InputError if they are incomplete or senseless.
Job current_job();

/// The physical cores that this process may use, within its affinity mask and its container's quota.
int usable_cores();

}  // namespace lockstep
