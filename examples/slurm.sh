#!/bin/bash
# sbatch --nodes 4 examples/slurm.sh --config job.yaml --max_minutes 225
#SBATCH --ntasks-per-node=8 --gpus-per-node=8 --exclusive --mem=0
#SBATCH --time=4:00:00 --requeue --open-mode=append

# Slurm signals this shell as well as the ranks. It must outlive them, or Slurm would kill them in the middle of a save.
trap 'signalled=true' TERM

srun zerotune train "$@"
status=$?

# Status 75 means that the run has saved and stopped. After a preemption, Slurm requeues the job by itself.
if [ "$status" -eq 75 ] && [ -z "$signalled" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
