"""The options that go with images, once it is known whether the data has any."""

from transformers import PreTrainedConfig

from zerotune import console
from zerotune.data.corpus import Corpus
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.model.loading.blueprint import skeleton
from zerotune.model.structure import towers
from zerotune.model.vision.tower import check_takes_features
from zerotune.settings import Settings

_NEED_IMAGES = ("image_root", "fetch_images", "max_pixels")


def _check_without_images(settings: Settings) -> None:
    if settings.model.train_vision:
        raise UserError("--train_vision needs images to learn from, and the data has none. See `zerotune preview`.")
    for name in _NEED_IMAGES:
        if name in settings.given and getattr(settings.data, name):
            console.notice(f"--{name} has no effect, because the data has no images")


def checked_options(settings: Settings, config: PreTrainedConfig, corpus: Corpus) -> Json:
    """Refuse what cannot be combined with the data, and return the options that follow from it."""
    spec = settings.model_spec
    needs = settings.needs
    assert needs is not None
    if not spec.loading.reads_images:
        _check_without_images(settings)
        return {}
    if spec.trains_vision and not corpus.pool.column("image_count")[corpus.train].any():
        console.notice("--train_vision has nothing to learn from, because no training example has an image")
    if needs.reward_model:
        raise UserError("--reward_model would score the answers without their images. Use reward functions.")
    if needs.sampler_url:
        raise UserError("--sampler_url sends only tokens, and the data has images. Leave it out.")
    if spec.random_init and not spec.trains_vision and not settings.benchmarking.is_on:
        raise UserError("with --random_init, a frozen vision tower would stay random. Pass --train_vision.")

    model = skeleton(config, spec)
    check_takes_features(model)
    if not spec.stored_lora:
        return {}
    has_adapted_tower = towers.has_vision_tower(model)
    if spec.trains_vision and not has_adapted_tower:
        raise UserError(
            f"--train_vision: the adapter {spec.stored_lora} has no layers in the vision tower. Merge it first, with "
            f"zerotune export {spec.stored_lora} FOLDER --merge, and train a new adapter on that."
        )
    if has_adapted_tower and not spec.trains_vision:
        console.say(f"--train_vision is on, because the adapter {spec.stored_lora} has layers in the vision tower")
    return {"train_vision": has_adapted_tower}
