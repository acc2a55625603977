"""Fusion of several image encoders, and the factory of single and fused encoders."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.preprocessing.intensity import IntensityRange
from zsl_train.encoders.image import (
    EncoderSpec,
    ImageEncoder,
    hash_tensors,
    split_encoder_names,
    validate_image_size,
)
from zsl_train.encoders.vision_language import TextTower


def fuse_features(member_features: Sequence[Tensor]) -> Tensor:
    """Concatenate the members' (images, feature_dim) features, each L2-normalised."""
    return torch.cat([normalize(features) for features in member_features], dim=1)


class Resize(nn.Module):
    """Bicubic resizing of square pixels as matrix products, which every ONNX provider has."""

    weights: Tensor  # (output_size, input_size)

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        identity = torch.eye(input_size)[None, None]
        weights = interpolate(identity, (output_size, input_size), mode="bicubic", antialias=True)
        self.register_buffer("weights", weights[0, 0], persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Resize (images, size, size, 3) `pixels`. The result is floating-point."""
        # The weights are always the left operand, which int8 quantisation leaves in float.
        planes = self.weights @ pixels.permute(0, 3, 1, 2).float()
        return (self.weights @ planes.mT).permute(0, 3, 2, 1)


class FusedEncoder(nn.Module):
    """Several frozen encoders that run on the same pixels. It has `ImageEncoder`'s interface.

    Args:
        name: The members' names, separated by commas.
        image_size: The side of the input in pixels; by default the members' largest default size.
            Each member's size is in proportion to its default, rounded to a multiple of its patch.
        parts: As for `ImageEncoder`, for each member.

    Attributes:
        members: The encoders.
        branches: For each member, the module that maps the fused encoder's pixels to its features.
    """

    intensity_range: IntensityRange | None = None  # of `preprocessor`; not part of the key

    def __init__(self, name: str, image_size: int | None = None, parts: int = 0) -> None:
        super().__init__()
        names = split_encoder_names(name)
        if not all(names) or len(set(names)) < len(names):
            raise InputError(f"The encoder {name!r} has an empty or a repeated name.")
        if image_size:
            validate_image_size(image_size, patch_size=1)
        self.members = [ImageEncoder(member_name, parts=parts) for member_name in names]
        default_size = max(member.spec.image_size for member in self.members)
        size = image_size or default_size
        if size != default_size:
            self.members = [_rescale_member(member, size / default_size) for member in self.members]
        self.branches = nn.ModuleList(
            member
            if member.spec.image_size == size
            else nn.Sequential(Resize(size, member.spec.image_size), member)
            for member in self.members
        )
        self.spec = EncoderSpec(name=name, image_size=size, parts=parts)
        self.patch_size = max(member.patch_size for member in self.members)
        self.eval()

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.members[0].device

    @property
    def preprocessor(self) -> ImagePreprocessor:
        """The preprocessor that gives this encoder's input."""
        return ImagePreprocessor(self.spec.image_size, self.intensity_range)

    @property
    def license(self) -> str | None:
        """The members' licences, all of which apply; None if no member declares one."""
        licenses = [member.license for member in self.members]
        if not any(licenses):
            return None
        return " AND ".join(dict.fromkeys(license_id or "unknown" for license_id in licenses))

    @property
    def feature_dims(self) -> tuple[int, ...]:
        """The number of features of each member."""
        return tuple(member.feature_dims[0] for member in self.members)

    @property
    def text_tower(self) -> TextTower | None:
        """The text tower of the first member that has one."""
        offset = 0
        for member in self.members:
            if tower := member.text_tower:
                return tower._replace(start=offset + tower.start, stop=offset + tower.stop)
            offset += member.feature_dims[0]
        return None

    def compute_key(self) -> str:
        """Return a hash of all that the features depend on. Runs store it."""
        member_keys = [member.compute_key() for member in self.members]
        return hash_tensors([], member_keys, self.spec.image_size)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map (images, size, size, 3) uint8 `pixels` to (images, sum(feature_dims))."""
        return fuse_features([branch(pixels) for branch in self.branches])


AnyImageEncoder: TypeAlias = ImageEncoder | FusedEncoder


def _rescale_member(member: ImageEncoder, scale: float) -> ImageEncoder:
    spec = member.spec
    patch_count = max(1, round(scale * spec.image_size / member.patch_size))
    return ImageEncoder(spec.name, patch_count * member.patch_size, spec.parts)


def load_image_encoder(name: str, image_size: int | None = None, parts: int = 0) -> AnyImageEncoder:
    """Return an `ImageEncoder`, or a `FusedEncoder` if `name` has the form "A,B"."""
    encoder_class = FusedEncoder if len(split_encoder_names(name)) > 1 else ImageEncoder
    return encoder_class(name, image_size, parts)
