"""Add a column of labels to a data frame: `pip install pandas`, then `python examples/with_pandas.py`."""

from pathlib import Path

import pandas

import rayresume

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

tickets = pandas.read_csv(Path(__file__).with_name("tickets.csv"))
questions = "Is this ticket about billing, a bug or an account? " + tickets["subject"] + ". " + tickets["body"]
chats = [[{"role": "user", "content": question}] for question in questions]

results = rayresume.generate(MODEL, chats, choice=["billing", "bug", "account"])  # in the order of the rows
print(tickets.assign(label=[result.text for result in results])[["ticket", "subject", "label"]])
