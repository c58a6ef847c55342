#pragma once

#include "lockstep/group.h"
#include "lockstep/job.h"

namespace lockstep {

/// Joins the job that `lockstep run`, torchrun, srun or mpirun started, and returns the group of all its
/// ranks. With no launcher, that is a group of one. Collective: each call forms a new group.
///
/// The first call also divides the usable cores among the ranks that share them, by setting LibTorch's
/// thread count, unless OMP_NUM_THREADS is set. A program that sets the count itself does so afterwards.
Group init(const GroupOptions& options = {});

}  // namespace lockstep
