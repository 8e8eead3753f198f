"""A row's images as arguments of the user's reward function or scorer. The names are those of TRL's columns."""

from collections.abc import Collection, Sequence

from PIL import Image

from zerotune.data.images import files
from zerotune.data.images.record import StoredImage
from zerotune.errors import UserError

ONE_IMAGE = "image"
ALL_IMAGES = "images"


def image_parameters(parameters: Collection[str]) -> list[str]:
    """Those of a function's parameters that ask for images. `**kwargs` does not, since decoding takes time."""
    return [name for name in (ONE_IMAGE, ALL_IMAGES) if name in parameters]


class ImageArguments:
    """Decodes the images of prompts, if the function asks for them."""

    def __init__(self, function_name: str, parameters: Collection[str]) -> None:
        self.function_name = function_name
        self.names = image_parameters(parameters)
        self._last_row: list[StoredImage] = []
        self._decoded: list[Image.Image] = []

    def of_row(self, images: Sequence[StoredImage], origin: str) -> dict[str, object]:
        """The arguments for one prompt. The function may draw on its images, so each is a copy."""
        if ONE_IMAGE in self.names and ALL_IMAGES not in self.names and len(images) > 1:
            raise UserError(
                f"{self.function_name} has the parameter {ONE_IMAGE}, and {origin} has {len(images)} images. "
                f"Name it {ALL_IMAGES}, to get a list for each prompt."
            )
        if self.names and list(images) != self._last_row:  # The episodes of a group follow each other.
            self._decoded = list(map(files.load, images))
            self._last_row = list(images)
        arguments: dict[str, object] = {}
        if ONE_IMAGE in self.names:
            arguments[ONE_IMAGE] = self._decoded[0].copy() if images else None
        if ALL_IMAGES in self.names:
            arguments[ALL_IMAGES] = [picture.copy() for picture in self._decoded]
        return arguments
