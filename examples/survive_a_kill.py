"""Stream an answer from two stages, kill -9 one of them in mid-sentence, and compare with an undisturbed answer."""

import os
import signal

import rayresume

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Why do lighthouses have stripes?"}]

print(f"Starting {MODEL} on two stages and a spare...")
with rayresume.Pipeline(MODEL, stages=2, spares=1) as pipe:
    tokens = []
    for chunk in pipe.stream(QUESTION, max_new_tokens=80):
        print(chunk.text, end="", flush=True)
        if len(tokens) < 25 <= len(tokens) + len(chunk.token_ids):
            print(" [kill -9] ", flush=True)
            os.kill(pipe.stats().stages[1].workers[0].pid, signal.SIGKILL)
        tokens += chunk.token_ids

    (recovery,) = pipe.stats().recoveries
    (undisturbed,) = pipe.generate(QUESTION, max_new_tokens=80)

assert tokens == undisturbed.token_ids
print(f"\n\nStage {recovery.stage} was replaced in {recovery.seconds:.1f} s. All {len(tokens)} tokens are unchanged.")
