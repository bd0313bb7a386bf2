#!/usr/bin/env bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#
#   sbatch train.sbatch train.py ARGUMENT...
#
# Traces a PyTorch job on each of its nodes, and ends with the verdict on them all. The folder that
# it is submitted from must be shared. rankscope names the job after Slurm's step, such as
# 123.0, and `--job 123` selects every step.
set -uo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
train=(torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-8}"
    --rdzv-backend c10d --rdzv-endpoint "$head:${PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" "$@")
export RANKSCOPE_TRACES=rankscope-$SLURM_JOB_ID
mkdir -p "$RANKSCOPE_TRACES"

# shellcheck disable=SC2016 # each node expands these
if rankscope ps >/dev/null 2>&1; then
    # The nodes run rankscope.service, which has the rights for kernel events.
    export RANKSCOPE_HOOK=1
    package=$(dirname "$(realpath "$(command -v rankscope)")")/../lib/rankscope/python
    PYTHONPATH=$package${PYTHONPATH:+:$PYTHONPATH} srun "${train[@]}"
    status=$?
    srun sh -c 'rankscope trace --job "${RANKSCOPE_JOB:-$SLURM_JOB_ID}" --last 1h \
        -o "$RANKSCOPE_TRACES/$SLURMD_NODENAME.pb"'
else
    # A monitor of the job's own, with only the user's rights.
    srun sh -c 'exec rankscope run -o "$RANKSCOPE_TRACES/$SLURMD_NODENAME.pb" -- "$@"' \
        sh "${train[@]}"
    status=$?
fi
rankscope why "$RANKSCOPE_TRACES"/*.pb
exit $status
