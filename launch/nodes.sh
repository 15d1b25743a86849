#!/usr/bin/env bash
# Run on each host, with the same arguments: launch/nodes.sh FIRST_HOST[:PORT] NODES [overrides]
# NODES is a number, or MIN:MAX to go on when hosts come and go. JOB_ID keeps jobs on one port apart.
set -euo pipefail
if (($# < 2)) || [[ ! $2 =~ ^[0-9]+(:[0-9]+)?$ ]]; then
    echo "usage: $0 FIRST_HOST[:PORT] NODES|MIN:MAX [overrides]" >&2
    exit 2
fi
first_host=$1 nodes=$2
shift 2
# shellcheck source=launch/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"
use_venv timm
ranks=$(count_ranks "$@")
patience=${JOIN_SECONDS:-1800}
place=$("$python" -m trainer.cli.address "$first_host" "$patience")
read -r is_first address interface <<<"$place"
conf=join_timeout=$patience
[[ $is_first == - ]] || conf+=,is_host=1
[[ $address == - ]] || LOCAL_ADDR=${LOCAL_ADDR:-$address}
[[ $interface == - ]] || export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$interface}
# With the store shared, a host that comes back waits for an address that the others never announce again.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=${TORCH_DISABLE_SHARE_RDZV_TCP_STORE:-1}
exec "$python" -m trainer.runtime.torchrun --nnodes="$nodes" --nproc_per_node="$ranks" \
    --rdzv-backend=c10d --rdzv-endpoint="$first_host" --rdzv-id="${JOB_ID:-ddp-trainer}" \
    --rdzv-conf="$conf${RDZV_CONF:+,$RDZV_CONF}" ${LOCAL_ADDR:+--local-addr="$LOCAL_ADDR"} \
    --max-restarts="${MAX_RESTARTS:-3}" -m -- trainer "$@"
