#!/usr/bin/env bash
# From the checkout: sbatch --nodes=2 --gpus-per-node=8 --time=4:00:00 launch/slurm.sbatch [overrides]
# From elsewhere, set TRAINER_ROOT to the checkout. Before the time limit the job saves, requeues and continues.
#SBATCH --job-name=ddp-trainer
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# sbatch runs a copy of this file, so its own path says nothing.
checkout=${TRAINER_ROOT:-$SLURM_SUBMIT_DIR}
if [[ ! -f $checkout/launch/nodes.sh ]]; then
    echo "error: $checkout is not the ddp-trainer checkout. Submit from there, or set TRAINER_ROOT." >&2
    exit 2
fi
first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# One per node. The warning goes to the ranks and not to torchrun, which would allow them only 30 seconds.
# shellcheck disable=SC2329  # srun calls it
node_task() {
    (trap '' USR1 && exec "$@") &
    local torchrun=$!
    trap 'pkill -USR1 -P "$torchrun"' USR1
    trap 'kill -TERM "$torchrun"' TERM
    while kill -0 "$torchrun" 2>/dev/null; do wait "$torchrun"; done
    wait "$torchrun"
}
export -f node_task

time_is_up=
trap 'time_is_up=1' USR1
JOB_ID=slurm-$SLURM_JOB_ID srun --ntasks-per-node=1 --cpu-bind=none --export=ALL bash -c 'node_task "$@"' task \
    "$checkout/launch/nodes.sh" "$first_host:$((20000 + SLURM_JOB_ID % 10000))" "$SLURM_JOB_NUM_NODES" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    # Repeated, as ranks that are still starting do not hear it.
    if [[ -n $time_is_up ]]; then
        scancel --signal=USR1 "$SLURM_JOB_ID" 2>/dev/null || true
    fi
    sleep 2
done
status=0
wait "$step" || status=$?

if [[ -n $time_is_up && $status == 0 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
