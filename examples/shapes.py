"""Pictures of four shapes with made-up names, and a score for an adapter that has been taught those names.

`make FOLDER` writes the pictures and their rows. `score FOLDER ADAPTER` needs only transformers and peft.
"""

import argparse
import json
import random
import re
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor, ProcessorMixin

SIDES = {"dax": 3, "wug": 4, "fep": 6, "zup": 64}
"""A triangle, a square, a hexagon and a circle."""
QUESTION = "Is this a dax, a wug, a fep or a zup?"
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
EDGE = 256


def draw(name: str, generator: random.Random) -> Image.Image:
    """Only the shape tells the name. Its colour, size, place and tilt are random."""
    picture = Image.new("RGB", (EDGE, EDGE), "white")
    radius = generator.randint(60, 100)
    x = generator.randint(radius, EDGE - radius)
    y = generator.randint(radius, EDGE - radius)
    tilt = generator.uniform(-15, 15)
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), SIDES[name], tilt, fill=generator.choice(COLOURS))
    return picture


def make(folder: Path, train_rows: int, test_rows: int) -> None:
    """Each name has a quarter of each file's rows."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = random.Random(0)
    names = list(SIDES)
    for split, count in {"train": train_rows, "test": test_rows}.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for index in range(count):
                name = names[index % len(names)]
                image = f"{split}_{index}.png"
                draw(name, generator).save(folder / image)
                print(json.dumps({"image": image, "question": QUESTION, "answer": f"A {name}."}), file=file)


def answer(model: PeftModel, processor: ProcessorMixin, inputs: dict) -> str:
    """The model's greedy answer."""
    output = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def names_in(text: str) -> list[str]:
    """The made-up names that a text mentions."""
    return re.findall("|".join(SIDES), text.lower())


@torch.no_grad()
def score(folder: Path, adapter: str) -> None:
    """An answer is right if it has the right name and no other."""
    processor = AutoProcessor.from_pretrained(adapter)  # It has the resolution of the run.
    base_name = PeftConfig.from_pretrained(adapter).base_model_name_or_path
    base = AutoModelForImageTextToText.from_pretrained(base_name, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, adapter).eval()
    rows = [json.loads(line) for line in (folder / "test.jsonl").read_text().splitlines()]
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    prompt = processor.apply_chat_template([question], add_generation_prompt=True)

    # The vision tower is most of the work and has no adapter, so its features serve all three scores.
    prompts = []
    for row in rows:
        inputs = dict(processor(text=prompt, images=[Image.open(folder / row["image"])], return_tensors="pt"))
        features = base.get_image_features(inputs.pop("pixel_values"), inputs.pop("pixel_attention_mask"))
        prompts.append(inputs | {"mm_encoder_outputs": {"image": features}})

    def report(title: str, prompts: list[dict]) -> None:
        right = 0
        for row, inputs in zip(rows, prompts, strict=True):
            right += names_in(answer(model, processor, inputs)) == names_in(row["answer"])
        print(f"{title}: {right} of {len(rows)} ({right / len(rows):.0%})", flush=True)

    with model.disable_adapter():
        report("Before training", prompts)
    report("After training", prompts)
    report("After training, with shuffled pictures", random.Random(0).sample(prompts, len(prompts)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    making = commands.add_parser("make")
    making.add_argument("folder", type=Path)
    making.add_argument("--train_rows", type=int, default=48)
    making.add_argument("--test_rows", type=int, default=40)
    scoring = commands.add_parser("score")
    scoring.add_argument("folder", type=Path)
    scoring.add_argument("adapter")
    parsed = parser.parse_args()
    if parsed.command == "make":
        make(parsed.folder, parsed.train_rows, parsed.test_rows)
    else:
        score(parsed.folder, parsed.adapter)
