"""A program for tests to kill: python -m tests.api.driver_script MODEL RUN_DIR STAGES GATE_FOLDER GATE_LENGTH [JSON]"""

import json
import sys

import rayresume
from tests.gate import Gate

PROMPTS = [[(7 * n + at) % 256 for at in range(10 + n)] for n in range(3)]
OPTIONS = {"max_new_tokens": 90, "temperature": 1.0, "seed": 5, "logprobs": 0}

if __name__ == "__main__":
    model, run_dir, stages, folder, length, *more = sys.argv[1:]
    gate = Gate(folder, int(length))
    settings = {"stages": int(stages), "progress": False} | (json.loads(*more) if more else {})
    rayresume.generate(model, PROMPTS, run_dir=run_dir, logits_processor=[gate], **settings, **OPTIONS)
