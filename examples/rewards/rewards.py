"""A reward of your own has TRL's signature. The dataset's columns come as further arguments."""


def is_brief(completions: list[str], **_: object) -> list[float]:
    return [float(len(completion.split()) <= 8) for completion in completions]
