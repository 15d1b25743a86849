#!/usr/bin/env bash
# Tries launch/slurm.sbatch, with a requeue, on a one-machine SLURM that lives in a temporary folder.
# Needs root and Debian's slurmctld, slurmd, slurm-client and munge. It touches no system-wide setting.
set -euo pipefail
# shellcheck source=launch/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/../launch/venv.sh"
use_venv timm
work=$(mktemp -d)
chmod 755 "$work"
daemons=()
trap 'scancel --user=root 2>/dev/null || true; kill "${daemons[@]}"; wait; rm -rf "$work"' EXIT
cd "$work"
mkdir state spool
export SLURM_CONF=$work/slurm.conf
host=$(hostname -s)
cat >slurm.conf <<CONF
ClusterName=trial
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SchedulerParameters=sched_interval=2
NodeName=$host NodeAddr=127.0.0.1 CPUs=$(nproc)
PartitionName=all Nodes=ALL Default=YES State=UP
CONF

mungekey --create --keyfile="$work/munge.key"
munged --foreground --force --key-file="$work/munge.key" --socket="$work/munge.socket" \
    --pid-file="$work/munged.pid" --seed-file="$work/munged.seed" >munged.log 2>&1 &
daemons+=($!)
sleep 1
slurmctld -D >slurmctld.log 2>&1 &
daemons+=($!)
slurmd -D >slurmd.log 2>&1 &
daemons+=($!)

wait_for() {
    for _ in $(seq 300); do
        if "$@" >/dev/null 2>&1; then return; fi
        sleep 1
    done
    tail -n 30 ./*.log ./*.out >&2
    echo "FAILED: waited in vain for: $*" >&2
    exit 1
}
node_is_idle() { [[ $(sinfo --noheader --format=%t) == idle ]]; }
job_is_over() { [[ -z $(squeue --noheader) ]]; }
wait_for node_is_idle

# SLURM's own warning arrives some time in the first minute, long before these epochs are done.
overrides=(train.epochs=100000 schedule=constant optimizer.lr=0.001 "optimizer.groups=[{match: 'fc*', lr: 0.002}]")
job=$(TRAINER_ROOT=$root sbatch --parsable --time=4 --output=job.out "$root/launch/slurm.sbatch" "${overrides[@]}")
wait_for grep -q "continuing from step" job.out
saved=$(sed -n 's/^interrupted at step \([0-9]*\).*/\1/p' job.out)
grep -q "continuing from step $saved$" job.out
grep -q "Restarts=1" <<<"$(scontrol show job "$job")"
scancel "$job"
wait_for job_is_over
folders=(runs/*/)
[[ ${#folders[@]} == 1 ]]
grep -q "match: fc\*" "${folders[0]}config.yaml"
grep -E "^(interrupted|continuing|run folder)" job.out
echo "PASSED: saved at step $saved before the time limit, requeued, and continued from there in the same folder"
