"""The rows of the comparison on images, in TRL's layout, which zerotune reads too."""

import json
import math
import random
from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from bench.synthetic import WORDS
from bench.synthetic_images import PIXELS_PER_TOKEN, picture
from zerotune.formats import Json

_ASPECT_RATIOS = (1, 4 / 3, 3 / 4, 3 / 2, 2 / 3, 16 / 9)
_QUESTION_TOKENS = 12
_SPREAD = 0.5
"""The standard deviation of the logarithm of a picture's area, and of a text's length."""


def write_image_rows(
    path: Path,
    tokenizer: PreTrainedTokenizerBase,
    count: int,
    answers: Sequence[str],
    image_tokens: int,
    answer_tokens: int,
) -> None:
    """Each row has a picture of its own, a question, and a text in each of the columns `answers`.

    The sizes are log-normal, and the arguments are their medians. A picture's is in Qwen3-VL's tokens.
    """
    rng = random.Random(0)
    size_rng = random.Random(0)  # The pictures are the same whatever the answers.

    def text(median: int) -> Json:
        length = math.ceil(median * rng.lognormvariate(0, _SPREAD))
        ids = tokenizer.encode(" ".join(rng.choices(WORDS, k=length)), add_special_tokens=False)
        return {"type": "text", "text": str(tokenizer.decode(ids[:length])).strip()}

    with path.open("w") as file:
        for index in range(count):
            area = image_tokens * PIXELS_PER_TOKEN * size_rng.lognormvariate(0, _SPREAD)
            width = round(math.sqrt(area * size_rng.choice(_ASPECT_RATIOS)))
            image = path.with_name(f"{index}.jpg").resolve()
            picture(index, width, round(area / width)).save(image, quality=90)
            question = {"role": "user", "content": [{"type": "image"}, text(_QUESTION_TOKENS)]}
            row: Json = {"images": [str(image)], "prompt": [question]}
            for column in answers:
                row[column] = [{"role": "assistant", "content": [text(answer_tokens)]}]
            print(json.dumps(row), file=file)
