"""Map a Hugging Face dataset through a pipeline: `pip install datasets`, then `python examples/with_datasets.py`."""

from pathlib import Path

import datasets

import rayresume

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

tickets = datasets.Dataset.from_csv(str(Path(__file__).with_name("tickets.csv")))
replies = []
with rayresume.Pipeline(MODEL, progress=False) as pipe:
    # Not `Dataset.map`, which pickles its function to name a cache, and a pipeline can't be pickled.
    for batch in tickets.iter(batch_size=1024):
        chats = [[{"role": "user", "content": f"Reply in one sentence: {body}"}] for body in batch["body"]]
        replies += [result.text for result in pipe.generate(chats, max_new_tokens=32)]

for row in tickets.add_column("reply", replies):
    print(row["ticket"], row["reply"])
