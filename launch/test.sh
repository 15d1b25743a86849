#!/usr/bin/env bash
# Runs the quick tests: launch/test.sh [pytest arguments]. `--all` runs all, and `-m gpu` the GPU's.
set -euo pipefail
# shellcheck source=launch/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"
use_venv test
cd "$root"
# A test mostly keeps one core busy, or waits for a time limit. With three at once, two cores are seldom idle.
exec "$python" -m pytest -n 3 --dist loadgroup "$@"
