"""Read rows with images in this process, as a new run would."""

import functools
import io

from PIL import Image

from tests.support import tiny, vision
from zerotune.data.tokenizer import load_tokenizer
from zerotune.settings import Settings
from zerotune.training.data_defaults import new_corpus

QUESTION = "what is it"
ANSWER = "a cat"
BAD = "a dog"
_SIZES = [(24, 24), (24, 24), (40, 16), (17, 33)]

_processor = functools.cache(vision.processor)


def asked(image):
    return {"question": QUESTION, "answer": ANSWER, "image": image}


def blob(seed, size=(24, 24), kind="PNG"):
    file = io.BytesIO()
    vision.picture(seed, size).save(file, kind)
    return file.getvalue()


def folder_with_pictures(folder):
    """0.png and 1.png differ only in their pixels, and 2.png and 3.png have other sizes."""
    for seed, size in enumerate(_SIZES):
        (folder / f"{seed}.png").write_bytes(blob(seed, size))
    return folder


def corpus_of(model, folder, data, **options):
    """`data` is a list of rows, a source or a tuple of sources. Nothing is held out unless asked."""
    if isinstance(data, list):
        data = tiny.write_jsonl(folder / "data.jsonl", data)
    sources = list(map(str, data if isinstance(data, tuple) else [data]))
    settings = Settings.of({"model_name": str(model), "dataset_name": sources, "eval_fraction": 0} | options)
    return new_corpus(settings, load_tokenizer(settings.model_spec))


def notices(corpus):
    return "\n".join(notice for part in corpus.pool.parts for notice in part.counts.notices())


def served(model, folder, turns, names, generation=True, **variables):
    """The token ids that the model's own processor gives."""
    processor = _processor(model)
    text = processor.apply_chat_template(turns, add_generation_prompt=generation, **variables)
    images = [Image.open(folder / name) for name in names]
    return list(processor(text=[text], images=images or None, add_special_tokens=False)["input_ids"][0])
