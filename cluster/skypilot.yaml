# A batch job on spot machines, through SkyPilot. Never launched: see docs/clusters.md.
# Replace each CHANGE_ME, then from the checkout's root:
#   sky jobs launch cluster/skypilot.yaml --secret RAY_AUTH_TOKEN=$(openssl rand -hex 32) --secret HF_TOKEN
name: rayresume
workdir: .
num_nodes: 4

resources:
  accelerators: L40S:4
  use_spot: true
  disk_size: 300

secrets:
  RAY_AUTH_TOKEN: null
  HF_TOKEN: null

setup: bash cluster/setup.sh s3://CHANGE_ME/rayresume

run: |
  source ~/rayresume-env.sh
  bash cluster/node.sh "$(head -n1 <<<"$SKYPILOT_NODE_IPS")" "$SKYPILOT_NODE_RANK" "$SKYPILOT_NUM_NODES" \
    rayresume run -m meta-llama/Llama-3.3-70B-Instruct --max-model-len 8192 --max-new-tokens 512 --replicas auto \
    -i s3://CHANGE_ME/prompts.jsonl -o s3://CHANGE_ME/results.jsonl --run-dir s3://CHANGE_ME/runs/first
