#!/usr/bin/env bash
# Usage: setup.sh STORE [PACKAGE...]
# Installs this checkout on a node, and writes ~/rayresume-env.sh for the shells that start Ray.
set -euo pipefail

store=${1:?Give the folder or URL for unnamed runs.}
checkout=$(cd "$(dirname "$0")/.." && pwd)

# Every node needs the same Python and the same Ray, also one that starts a month after the head.
export PATH="$HOME/.local/bin:$PATH"
command -v uv >/dev/null || curl -LsSf https://astral.sh/uv/install.sh | sh
[ -d ~/rayresume-venv ] || uv venv --python 3.11.7 ~/rayresume-venv
uv pip install --python ~/rayresume-venv --constraint "$checkout/cluster/constraints.txt" --editable "${checkout}[serve]" "${@:2}"

cat >~/rayresume-env.sh <<END
export VIRTUAL_ENV=~/rayresume-venv PATH=~/rayresume-venv/bin:~/.local/bin:\$PATH
export RAYRESUME_STORE=$(printf %q "$store")
# A node counts as dead after 5 missed checks: about 15 s if it refuses them, and 40 s if it is silent.
export RAY_health_check_period_ms=3000 RAY_health_check_timeout_ms=5000 RAY_health_check_failure_threshold=5
END
grep -qs rayresume-env.sh ~/.bashrc || echo 'source ~/rayresume-env.sh' >>~/.bashrc
