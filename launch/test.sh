#!/usr/bin/env bash
# Runs the tests: launch/test.sh [pytest arguments]. `-m gpu` picks the GPU's, which are simulated if need be.
set -euo pipefail
# shellcheck source=launch/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"
use_venv test
cd "$root"
exec "$python" -m pytest "$@"
