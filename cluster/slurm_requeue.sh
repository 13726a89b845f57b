#!/usr/bin/env bash
# Usage: slurm_requeue.sh FIRST_NODE
# Runs on each node of a Slurm job, and has the job queued again once Slurm has taken FIRST_NODE out of it.
# It prints nothing, because its output would go to the node that has failed.
exec >/dev/null 2>&1
first=$1

while sleep 60; do
  # No answer from Slurm's controller says nothing about the node.
  nodes=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%N) || continue
  [ -n "$nodes" ] || continue
  names=$(scontrol show hostnames "$nodes") || continue
  if ! grep -qxF "$first" <<<"$names"; then
    scontrol requeue "$SLURM_JOB_ID" && exit
  fi
done
