#!/usr/bin/env bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#
#   sbatch train.sbatch train.py ARGUMENT...
#
# Traces a PyTorch job on each of its nodes, and ends with the verdict on them all. The folder that
# it is submitted from must be shared. The job's name in rankscope is Slurm's job id.
set -uo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
train=(torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-8}"
    --rdzv-backend c10d --rdzv-endpoint "$head:${PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" "$@")
export TRACES=rankscope-$SLURM_JOB_ID
mkdir -p "$TRACES"

# shellcheck disable=SC2016 # each node expands these
if rankscope ps >/dev/null 2>&1; then
    # The nodes run rankscope.service, which has the rights for kernel events.
    export RANKSCOPE_HOOK=1
    PYTHONPATH=$(dirname "$(command -v rankscope)")/../lib/rankscope/python${PYTHONPATH:+:$PYTHONPATH} \
        srun "${train[@]}"
    status=$?
    srun sh -c 'rankscope trace --job "$SLURM_JOB_ID" --last 1h -o "$TRACES/$SLURMD_NODENAME.pb"'
else
    # A monitor of the job's own, with only the user's rights.
    srun sh -c 'exec rankscope run -o "$TRACES/$SLURMD_NODENAME.pb" -- "$@"' sh "${train[@]}"
    status=$?
fi
rankscope why "$TRACES"/*.pb
exit $status
