#!/bin/bash
# Trains on 4 nodes of 8 GPUs, saves before the time limit, and goes on in a new allocation.
# From the repository's root: sbatch examples/train.sbatch
#
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Five minutes before the limit each task gets SIGUSR1, and autopar.should_stop() turns true.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    autopar run --memory 70GiB examples/resumable.py "runs/$SLURM_JOB_ID"
code=$?

# The script exits with 75 if it has saved and is not done.
if [ "$code" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
