#!/bin/bash
# Runs a program on several nodes, and puts the job back in the queue if it is preempted or runs out of time:
#
#     sbatch train.sbatch train.py --resume
#
# On SIGTERM or SIGUSR1 the program should save and exit. When it starts again, it should load what it saved.

#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Two minutes before the time limit, this script gets SIGUSR1, and passes it on to the job's steps.
out_of_time=false
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

# A shell runs its traps only while it waits for a job in the background. Each one cuts the wait short.
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" lockstep run --nproc-per-node auto --shutdown-timeout 100 "$@" &
step=$!
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?

# Preemption and scancel both send SIGTERM, and only a preempted job should come back.
preempted_at=$(squeue --noheader --jobs="$SLURM_JOB_ID" --Format=PreemptTime)
if $out_of_time || [[ $status != 0 && $preempted_at == [0-9]* ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
