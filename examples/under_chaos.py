"""Run a job twice, once while another process kills its stages, and compare.

python examples/under_chaos.py [MODEL]
"""

import subprocess
import sys
import tempfile

import rayresume

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = [f"Here is a short story about {thing}." for thing in ("a fox", "the sea", "a clock", "a train")]
options = {"max_new_tokens": 400, "ignore_eos": True, "temperature": 0.8, "seed": 7}

with tempfile.TemporaryDirectory() as run_dir, rayresume.Pipeline(model, stages=2, spares=1) as pipe:
    clean = pipe.generate(prompts, **options)

    command = [sys.executable, "-m", "rayresume", "chaos", run_dir, "--every", "4", "--count", "3", "--seed", "1"]
    with subprocess.Popen(command):
        disturbed = pipe.generate(prompts, run_dir=run_dir, **options)
    recoveries = pipe.stats().recoveries

assert recoveries, "the job was over before chaos struck"
assert disturbed == clean
print(f"{len(recoveries)} stages were replaced, and all {sum(len(r.token_ids) for r in clean)} tokens are the same.")
