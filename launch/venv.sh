# shellcheck shell=bash
# Sourced by the other scripts. `use_venv EXTRAS` leaves $root and $python set, with the package installed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${TRAINER_VENV:-$root/.venv}
python=$venv/bin/python

install_into_venv() {
    local extras=$1 stamp wanted base=${PYTHON:-python3}
    stamp=$venv/installed-$extras
    # The stamp is written last and names what was installed, so a failed or outdated install is redone.
    wanted="$root $(cksum <"$root/pyproject.toml")"
    if [[ -x $python && -f $stamp && $(<"$stamp") == "$wanted" ]]; then
        return
    fi
    if ! "$python" -m pip --version >/dev/null 2>&1; then
        if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
            echo "error: $base is missing or older than Python 3.10. Set PYTHON to a newer one." >&2
            exit 2
        fi
        rm -f "$venv"/installed-* "$venv"/bin/python*
        "$base" -m venv "$venv"
    fi
    echo "installing ddp-trainer[$extras] into $venv" >&2
    # An older pip would run a dependency's setup.py in this environment, where its build tools may clash.
    "$python" -m pip install --quiet --use-pep517 --editable "${root}[$extras]" >&2
    echo "$wanted" >"$stamp"
}

use_venv() {
    (
        # Nodes that share this folder take turns.
        if command -v flock >/dev/null && { exec 9>"$venv.lock"; } 2>/dev/null; then
            flock 9 || true
        fi
        install_into_venv "$1"
    )
}

# One rank per GPU that the overrides and CUDA_VISIBLE_DEVICES allow, unless NPROC says otherwise.
count_ranks() {
    if [[ -n ${NPROC:-} ]]; then
        echo "$NPROC"
    else
        "$python" -m trainer.cli.ranks "$@"
    fi
}
