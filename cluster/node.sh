#!/usr/bin/env bash
# Usage: node.sh HEAD RANK NODES COMMAND...
# For a scheduler that starts one task on every machine. Rank 0 runs Ray's head and COMMAND, and the others join it.
# Every machine needs the same RAY_AUTH_TOKEN.
set -euo pipefail

head=$1 rank=$2 nodes=$3
shift 3
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:?Set it to the same secret on every machine.}
# Ports that a scheduler's own Ray, such as SkyPilot's, leaves free.
ports=(--dashboard-agent-listen-port=52366 --min-worker-port=0 --max-worker-port=0)

if [ "$rank" != 0 ]; then
  # It ends when the head has gone. A lost worker is the driver's business, so it never fails the job.
  ray start --block --address="$head:6379" "${ports[@]}" || true
  exit
fi

ray start --block --head --port=6379 --include-dashboard=false "${ports[@]}" &
trap 'kill $! 2>/dev/null' EXIT
export RAY_ADDRESS=$head:6379

# With no autoscaler, a driver goes by the GPUs that it finds. So give the others five minutes to join.
python - "$nodes" <<'END'
import sys, time, ray
ray.init(log_to_driver=False)
deadline = time.monotonic() + 300
while len(ray.nodes()) < int(sys.argv[1]) and time.monotonic() < deadline:
    time.sleep(1)
END
bash "$(dirname "$0")/retry.sh" "$@"
