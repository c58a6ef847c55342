#pragma once

#include "lockstep/job.h"

namespace lockstep::cluster {

/// The job of mpirun or srun that this process is in, whatever torchrun's variables say.
Job scheduler_job();

}  // namespace lockstep::cluster
