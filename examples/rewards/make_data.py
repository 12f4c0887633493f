"""Writes data/sums.jsonl: model-written questions, each with the number that answers it."""

import json
from pathlib import Path

rows = [
    {"prompt": f"I have {have} apples and get {more} more. How many now?", "answer": have + more}
    for have in range(2, 15)
    for more in range(1, 11)
]
(path := Path(__file__).parent / "data/sums.jsonl").parent.mkdir(exist_ok=True)
path.write_text("".join(json.dumps(row) + "\n" for row in rows))
print(f"Wrote {len(rows)} rows to {path}")
