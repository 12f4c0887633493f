"""Rewards with TRL's signature, for a random model whose text is noise."""


def low_tokens(completion_ids, **_):
    return [sum(token < 128 for token in tokens) / len(tokens) for tokens in completion_ids]


def some_rows(completion_ids, limit, **_):
    pairs = zip(completion_ids, limit, strict=True)
    return [None if n % 2 else float(tokens[0] % 3) for tokens, n in pairs]


def flat_for_some(completion_ids, limit, **_):
    pairs = zip(completion_ids, limit, strict=True)
    return [0.1 if n > 5 else float(tokens[0] % 5) for tokens, n in pairs]
