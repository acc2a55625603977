"""Conversion of an 8-bit image to opaque sRGB."""

import io
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

_MAX_PROFILE_BYTES = 16 << 20
_PROFILE_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}  # every other mode is RGB
_PROBE_LEVELS = (0, 16, 64, 128, 192, 255)
_MAX_SRGB_ERROR = 2  # 8-bit levels
_MAX_GREY_SHIFT = 8
_MIN_OPAQUE_ALPHA = 250
_MIN_BINARY_FRACTION = 0.5
_MIN_TRANSPARENT_FRACTION = 0.05
_MIN_OPAQUE_FRACTION = 0.02


class ColorTransform(NamedTuple):
    """The conversion from an ICC profile to sRGB.

    Attributes:
        mode: The mode of its input.
        transform: An `ImageCms.ImageCmsTransform`.
        commutes_with_resize: Whether the profile is RGB with about the tone curve of sRGB, so that
            averaging pixels before the conversion is accurate.
    """

    mode: str
    transform: Any
    commutes_with_resize: bool

    def apply(self, image: Image.Image) -> Image.Image:
        """Return the colours of `image` in sRGB."""
        return self.transform.apply(image if image.mode == self.mode else image.convert(self.mode))


def get_color_transform(profile: object, image_mode: str) -> ColorTransform | None:
    """Return the transform of an embedded `profile`; None if it is absent, sRGB or unusable."""
    if not isinstance(profile, bytes) or not 0 < len(profile) <= _MAX_PROFILE_BYTES:
        return None
    return _build_color_transform(profile, _PROFILE_MODES.get(image_mode, "RGB"))


@lru_cache(maxsize=16)
def _build_color_transform(profile: bytes, mode: str) -> ColorTransform | None:
    from PIL import ImageCms

    srgb = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:  # damaged, or of another colour space
        return None
    if mode == "CMYK":
        return ColorTransform(mode, transform, commutes_with_resize=False)
    colors = np.array([list(product(_PROBE_LEVELS, repeat=3))], np.uint8)
    probe = Image.fromarray(colors).convert(mode)
    errors = np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB")))
    if errors.max() <= _MAX_SRGB_ERROR:
        return None
    grey_shift = errors[np.ptp(colors, axis=2) == 0].max()
    return ColorTransform(mode, transform, mode == "RGB" and grey_shift <= _MAX_GREY_SHIFT)


def has_transparency(image: Image.Image) -> bool:
    """Return whether `image` has transparent pixels, rather than none or a fourth data band.

    Cameras store near infrared or padding as alpha. Unlike a mask, such a band does not divide the
    image into transparent and opaque regions.
    """
    if image.mode not in ("RGBA", "LA"):
        return image.has_transparency_data
    *colors, alpha = np.reshape(image.histogram(), (-1, 256)) / (image.width * image.height)
    if alpha[0] == 1:
        return all(band[0] == 1 for band in colors)  # an empty canvas
    if alpha[255] == 1:
        return False
    opaque_fraction = alpha[_MIN_OPAQUE_ALPHA:].sum()
    return bool(
        alpha[0] + opaque_fraction >= _MIN_BINARY_FRACTION
        or (alpha[0] >= _MIN_TRANSPARENT_FRACTION and opaque_fraction >= _MIN_OPAQUE_FRACTION)
        # A shape that is drawn in the alpha band alone.
        or (alpha[0] > 0 and all(band.max() == 1 for band in colors))
    )


def convert_to_srgb(
    image: Image.Image, transform: ColorTransform | None, *, composite: bool
) -> Image.Image:
    """Return `image` as RGB after `transform`; on white if `composite`, else without its alpha."""
    if not composite:
        if transform:
            return transform.apply(image)
        return image if image.mode == "RGB" else image.convert("RGB")
    foreground = image.convert("RGBA")
    if transform:
        alpha = foreground.getchannel("A")
        foreground = transform.apply(foreground)
        foreground.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), foreground).convert("RGB")
