#pragma once

// All of Lockstep, and LibTorch.

#include <torch/torch.h>

#include "lockstep/agreement.h"
#include "lockstep/autocast.h"
#include "lockstep/autograd.h"
#include "lockstep/checkpoint.h"
#include "lockstep/checkpointer.h"
#include "lockstep/comm_hook.h"
#include "lockstep/data.h"
#include "lockstep/data_parallel.h"
#include "lockstep/ddp.h"
#include "lockstep/download.h"
#include "lockstep/error.h"
#include "lockstep/file_lock.h"
#include "lockstep/group.h"
#include "lockstep/init.h"
#include "lockstep/job.h"
#include "lockstep/loader.h"
#include "lockstep/lr_schedule.h"
#include "lockstep/memory.h"
#include "lockstep/metrics.h"
#include "lockstep/model.h"
#include "lockstep/optim.h"
#include "lockstep/spawn.h"
#include "lockstep/stop.h"
#include "lockstep/sync_batch_norm.h"
#include "lockstep/train_step.h"
#include "lockstep/version.h"
