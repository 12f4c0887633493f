"""Writes data/answers.jsonl and the pairs in data/pairs/. The phrases are model-written.

A pair prefers the note's answer if it has one, and else admitting that it has none. The test pairs
have names that no training row has.
"""

import json
import random
from pathlib import Path

NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana", "Ivo", "Jo", "Kai", "Lena"]
TEST_NAMES = ["Mira", "Nico", "Omar", "Pia"]
# A question, its answer, and the values that the answer may have.
FACTS = [
    ("Where does {} live?", "{} lives in {}.", ["Oslo", "Lima", "Cairo", "Perth", "Kyoto"]),
    ("What is {}'s job?", "{} works as a {}.", ["nurse", "baker", "pilot", "teacher", "farmer"]),
    ("How old is {}?", "{} is {} years old.", ["19", "27", "34", "48", "61"]),
    ("What pet does {} have?", "{} has a {}.", ["cat", "dog", "parrot", "rabbit", "turtle"]),
]
UNKNOWN = "It does not say."


def pair(draw: random.Random, names: list[str], is_known: bool) -> dict[str, str]:
    name, (asked, other) = draw.choice(names), draw.sample(FACTS, 2)
    answer, unrelated = (
        form.format(name, draw.choice(values)) for _, form, values in (asked, other)
    )
    prompt = f"Note: {answer if is_known else unrelated}\n{asked[0].format(name)}"
    chosen, rejected = (answer, UNKNOWN) if is_known else (UNKNOWN, answer)
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def main() -> None:
    draw = random.Random(0)
    known = (pair(draw, NAMES, is_known=True) for _ in range(64))
    files = {
        "answers": [{"prompt": row["prompt"], "completion": row["chosen"]} for row in known],
        "pairs/train": [pair(draw, NAMES, n % 2 == 0) for n in range(240)],
        "pairs/test": [pair(draw, TEST_NAMES, n % 2 == 1) for n in range(40)],
    }
    for name, rows in files.items():
        (path := Path(__file__).parent / f"data/{name}.jsonl").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"Wrote {len(rows)} rows to {path}")


if __name__ == "__main__":
    main()
