"""Generate with a model that is offloaded to disk, and survive being killed.

python examples/resumable_forward.py --kill-after 100    # dies in the middle of a pass; or press Ctrl-C
python examples/resumable_forward.py                     # continues from that layer
"""

import argparse
import itertools
import os
import signal

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rayresume

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--prompt", default="The best way to survive a power cut is")
parser.add_argument("--max-new-tokens", type=int, default=16)
parser.add_argument("--kill-after", type=int, metavar="N", help="kill -9 this process after N layers")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(
    arguments.model, device_map="auto", max_memory={"cpu": "100MB"}, offload_folder="checkpoints/offload"
)
inputs = tokenizer(arguments.prompt, return_tensors="pt")

layers_done = itertools.count(1)


def call_and_die_on_cue(layer, *args, **kwargs):
    output = torch.nn.Module.__call__(layer, *args, **kwargs)
    if next(layers_done) == arguments.kill_after:
        os.kill(os.getpid(), signal.SIGKILL)
    return output


# Not a hook: a module with a hook is never skipped.
for layers in model.base_model.children() if arguments.kill_after else ():
    for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
        type(layer).__call__ = call_and_die_on_cue

torch.manual_seed(0)  # Sampling continues only from the same seed.
with rayresume.resumable(model, "checkpoints", every=0, progress=True):
    tokens = model.generate(**inputs, max_new_tokens=arguments.max_new_tokens, do_sample=True)
print(tokenizer.decode(tokens[0]))
