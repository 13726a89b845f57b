"""Turn the support tickets in a CSV file into typed fields: `python examples/extract_fields.py [FILE]`."""

import csv
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

import rayresume

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # small enough for a laptop, and often wrong. Its JSON is always valid.
RULES = "Describe the support ticket as JSON with a short summary, its topic, and whether it is urgent."


class Ticket(BaseModel):
    summary: str = Field(max_length=60)
    topic: Literal["billing", "bug", "account", "other"]
    urgent: bool


def main(path: Path) -> None:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    chats = [
        [{"role": "system", "content": RULES}, {"role": "user", "content": f"{row['subject']}\n{row['body']}"}]
        for row in rows
    ]
    results = rayresume.generate(MODEL, chats, json_schema=Ticket, max_new_tokens=100)
    for row, result in zip(rows, results, strict=True):
        print(row["ticket"], repr(Ticket(**result.parsed)) if result.parsed else result.error or "cut short")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("tickets.csv"))
