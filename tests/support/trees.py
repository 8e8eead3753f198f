"""Random prefix trees, and what they come to by definition."""

import random

import numpy as np
from hypothesis import strategies as st

from tests.support import tiny
from zerotune.data.example import Example, TokenSequence


@st.composite
def sequences(draw, most=10, longest_stretch=12, shortest=1):
    """Each sequence continues a prefix of an earlier one by any number of tokens, even none.

    So there are duplicates, sequences that are a prefix of another, forks at any depth, and separate trees.
    """
    made = []
    for _ in range(draw(st.integers(1, most))):
        earlier = draw(st.sampled_from(made)) if made else []
        kept = earlier[: max(0, len(earlier) - draw(st.sampled_from([0, 0, 1, 2, 3, 7, 99])))]
        length = draw(st.sampled_from([0, 1, 1, 2, 3, longest_stretch]))
        new = draw(st.lists(st.integers(0, 2), min_size=length, max_size=length))
        made.append(kept + new + [0] * (shortest - len(kept) - length))
    return made


@st.composite
def examples(draw, most=12):
    """One to three sequences each, with any loss mask, so that shared tokens are targets in some and not in others."""
    remaining, made = draw(sequences(most)), []
    while remaining:
        count, group = draw(st.integers(1, 3)), []
        for index, tokens in enumerate(remaining[:count]):
            mask = [False, *draw(st.lists(st.booleans(), min_size=len(tokens), max_size=len(tokens)))]
            group.append(TokenSequence(np.array([9, *tokens], np.int32), np.array(mask), side="ab"[index % 2]))
        made.append(Example(tuple(group), prompt_length=1))
        remaining = remaining[count:]
    return made


def rows(kind, count, seed):
    """Data rows that form a random tree. Prompts end at any depth, so one row learns tokens that are another's prompt.

    The first four always include a duplicate, and a row that is a prefix of another, EOS included.
    """
    rng = random.Random(seed)

    def lines(low, high):
        return [tiny.sentence(rng, 1, 4) + "\n" for _ in range(rng.randint(low, high))]

    texts, made = [[tiny.sentence(rng, 25, 30) + "\n", *lines(2, 3)]], []
    for _ in range(count):
        earlier = rng.choice(texts)
        texts.append(text := earlier[: rng.choice([0, 1, 1, 2, 3, 9]) if len(texts) > 3 else 2] + lines(2, 3))
        split, start = rng.randint(1, len(text) - 1), rng.choice([0, 1, 9])
        good, bad = "".join(text[split:]), "".join([*text[split:][:start], "no!\n"])
        answers = {
            "single": {"completion": good},
            "pair": {"chosen": good, "rejected": bad},
            "labelled": {"completion": good, "label": rng.random() < 0.5},
        }
        made.append({"prompt": "".join(text[:split]), **answers[kind]})
    whole_row = made[0]["prompt"] + made[0]["chosen" if kind == "pair" else "completion"] + "</s>"
    made[1], made[3] = made[2], made[3] | {"prompt": whole_row + "a\n"}
    return made


def prefixes(token_lists):
    """One for each token that must be computed."""
    return {tuple(tokens[: end + 1]) for tokens in token_lists for end in range(len(tokens))}


def distinct_tokens(examples):
    return len(prefixes(sequence.input_ids.tolist() for example in examples for sequence in example.sequences))
