#!/usr/bin/env bash
# Trains on this machine: launch/train.sh [overrides]. NPROC sets the number of ranks, MAX_RESTARTS the retries.
set -euo pipefail
# shellcheck source=launch/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"
use_venv timm
ranks=$(count_ranks "$@")
exec "$python" -m trainer.runtime.torchrun --standalone --nproc_per_node="$ranks" \
    --max-restarts="${MAX_RESTARTS:-0}" -m -- trainer "$@"
