"""Pretrained image encoders from timm or Hugging Face, taking the runtime's uint8 pixels."""

import hashlib
import json
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from zsl_runtime.bundle.stored import StoredStruct
from zsl_runtime.errors import InputError, ZslError
from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.preprocessing.intensity import IntensityRange
from zsl_runtime.utils.names import format_suggestion
from zsl_train.encoders.vision_language import TextTower, VisionLanguageCheckpoint

DEFAULT_ENCODER = "vit_small_patch14_dinov2.lvd142m"
DEFAULT_VISION_LANGUAGE_ENCODER = "google/siglip2-base-patch16-224"
DEFAULT_IMAGE_SIZE = 224
_MAX_NATIVE_SIZE = 384  # a model with a larger native input defaults to DEFAULT_IMAGE_SIZE
_MIN_IMAGE_SIZE = 16
_MAX_IMAGE_SIZE = 2048


class EncoderSpec(StoredStruct, frozen=True):
    """The arguments that recreate an encoder through `load_image_encoder`."""

    name: str
    image_size: int
    parts: int = 0  # the side of a grid of regions whose features are appended


def split_encoder_names(name: str) -> list[str]:
    """Return the members of "A,B". An existing directory is one name, even with a comma."""
    if "," not in name or os.path.isdir(name.removeprefix("local-dir:")):
        return [name]
    return [member_name.strip() for member_name in name.split(",")]


def get_public_name(name: str) -> str:
    """Return a model's `name`, or each one in "A,B", without the path of a local directory."""
    return ",".join(map(_strip_directory, split_encoder_names(name)))


def _strip_directory(name: str) -> str:
    path = PurePath(name.removeprefix("local-dir:"))
    is_local = name.startswith(("local-dir:", ".")) or path.is_absolute() or len(path.parts) > 2
    return path.name if is_local else name


def hash_tensors(tensors: Iterable[Tensor], *metadata: object) -> str:
    """Return a hash of the `repr` of `metadata` and the bytes of `tensors`. Runs store it."""
    digest = hashlib.sha256(repr(metadata).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().numpy().reshape(-1).data)
    return digest.hexdigest()[:32]


def create_download_error(name: str, error: Exception, local_option: str) -> ZslError:
    """Return the error for a model that failed to load; `local_option` selects a local copy."""
    cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
    return ZslError(
        f"The weights of {name!r} cannot be loaded: {cause}\nWithout a network, download the "
        f"model on another machine (`hf download NAME --local-dir DIR`), copy the directory, "
        f"and pass {local_option}."
    )


def _get_patch_size(model: nn.Module) -> int:
    """Return the side of a patch in pixels; 1 for a model without a patch embedding."""
    patch_size = getattr(getattr(model, "patch_embed", None), "patch_size", 1)
    return patch_size[0] if isinstance(patch_size, tuple) else patch_size


def validate_image_size(size: int, patch_size: int) -> None:
    """Raise InputError unless `size` is in range and a multiple of `patch_size`."""
    if size % patch_size or not _MIN_IMAGE_SIZE <= size <= _MAX_IMAGE_SIZE:
        raise InputError(
            f"The image size must be a multiple of {patch_size} from {_MIN_IMAGE_SIZE} to "
            f"{_MAX_IMAGE_SIZE}, not {size}."
        )


def _is_transformers_model(name: str) -> bool:
    """Return whether `name` is in transformers' format, as opposed to timm's."""
    import timm

    if name.startswith("local-dir:"):
        with suppress(OSError, ValueError, TypeError):  # timm reports an unreadable directory
            config = json.loads(Path(name.removeprefix("local-dir:"), "config.json").read_bytes())
            return "model_type" in config and "architecture" not in config
        return False
    return not timm.is_model(name) and (os.path.isdir(name) or ("/" in name and ":" not in name))


def _load_vision_language_model(
    name: str, image_size: int | None
) -> tuple[nn.Module, int, TextTower]:
    """Return a pretrained image tower, its validated input size and its text tower."""
    try:
        checkpoint = VisionLanguageCheckpoint(name.removeprefix("local-dir:"))
        size = image_size or checkpoint.native_size
        if size != checkpoint.native_size:  # which need not be a multiple of the patch size
            validate_image_size(size, checkpoint.patch_size)
        return checkpoint.create_model(size), size, checkpoint.text_tower
    except InputError:
        raise
    except Exception as error:  # transformers and the hub client raise many types
        raise create_download_error(name, error, "--encoder local-dir:DIR") from error


def _load_timm_model(name: str, image_size: int | None) -> tuple[nn.Module, int]:
    """Return a pretrained model without its classifier, and its validated input size."""
    import timm

    if ":" not in name and not timm.is_model(name):
        raise InputError(
            f"timm has no encoder {name!r}.{format_suggestion(name, timm.list_models())}"
        )
    try:
        model = timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:  # timm and the hub client raise many types
        raise create_download_error(name, error, "--encoder local-dir:DIR") from error
    native_size = model.pretrained_cfg["input_size"][-1]
    size = image_size or (native_size if native_size <= _MAX_NATIVE_SIZE else DEFAULT_IMAGE_SIZE)
    validate_image_size(size, _get_patch_size(model))
    if model.pretrained_cfg.get("fixed_input_size") and size != native_size:
        try:
            model = timm.create_model(name, pretrained=True, num_classes=0, img_size=size)
        except Exception as error:
            raise InputError(
                f"{name!r} takes only {native_size} px images, not {size} px."
            ) from error
    return model, size


class ImageEncoder(nn.Module):
    """A frozen timm model, together with the normalisation of its input.

    Args:
        name: A timm model's name, a SigLIP or CLIP model's Hugging Face name or directory, or
            "local-dir:DIR" for either kind.
        image_size: The side of the input in pixels. By default it is the model's native size, or
            224 if a timm model's exceeds 384.
        parts: The side of a grid of regions whose features are appended; 0 for none.
    """

    intensity_range: IntensityRange | None = None  # of `preprocessor`; not part of the key
    text_tower: TextTower | None = None
    model: Any  # timm's models share methods but no base class
    mean: Tensor
    std: Tensor
    region_weights: Tensor  # average pooling as a matrix, (parts², patches)

    def __init__(self, name: str, image_size: int | None = None, parts: int = 0) -> None:
        super().__init__()
        if _is_transformers_model(name):
            self.model, image_size, self.text_tower = _load_vision_language_model(name, image_size)
        else:
            self.model, image_size = _load_timm_model(name, image_size)
        self.license: str | None = self.model.pretrained_cfg.get("license")
        self.patch_size = _get_patch_size(self.model)
        self.spec = EncoderSpec(name=name, image_size=image_size, parts=parts)
        for key in ("mean", "std"):
            values = 255 * torch.tensor(self.model.pretrained_cfg[key])[:, None, None]
            self.register_buffer(key, values, persistent=False)
        self.eval().requires_grad_(False)
        if parts:
            self.register_buffer("region_weights", self._build_region_weights(), persistent=False)

    def _build_region_weights(self) -> Tensor:
        size = self.spec.image_size
        parts = self.spec.parts
        blank_image = self.normalize_pixels(torch.zeros(1, size, size, 3))
        patch_count = self._get_patch_features(self.model.forward_features(blank_image)).shape[1]
        grid_size = math.isqrt(patch_count)
        if not 1 <= parts <= grid_size:
            raise InputError(
                f"--parts must be from 1 to {grid_size} for this encoder, not {parts}."
            )
        one_hot_maps = torch.eye(grid_size**2).view(-1, grid_size, grid_size)
        return adaptive_avg_pool2d(one_hot_maps, parts).flatten(1).T.contiguous()

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.mean.device

    @property
    def preprocessor(self) -> ImagePreprocessor:
        """The preprocessor that gives this encoder's input."""
        return ImagePreprocessor(self.spec.image_size, self.intensity_range)

    @cached_property
    def feature_dims(self) -> tuple[int, ...]:
        """The number of features, as a 1-tuple; a fused encoder has one for each member."""
        size = self.spec.image_size
        with torch.no_grad():
            return (self(self.mean.new_zeros(1, size, size, 3)).shape[1],)

    def compute_key(self) -> str:
        """Return a hash of all that the features depend on.

        Runs store it, so its value for an existing encoder must never change.
        """
        tensors = [*self.state_dict().values(), self.mean, self.std]
        architecture = self.model.pretrained_cfg["architecture"]
        return hash_tensors(tensors, architecture, self.spec.image_size, self.spec.parts)

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Convert (images, size, size, 3) `pixels` to the model's standardised NCHW input."""
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std

    def _get_patch_features(self, feature_map: Tensor) -> Tensor:
        """Return the last `feature_map` as (images, patches, channels), whatever its layout."""
        if feature_map.ndim == 3:
            return feature_map[:, getattr(self.model, "num_prefix_tokens", 0) :]
        if getattr(self.model, "output_fmt", "NCHW") == "NHWC":
            return feature_map.flatten(1, 2)
        return feature_map.flatten(2).transpose(1, 2)

    def pool_features(self, feature_map: Tensor) -> Tensor:
        """Pool the last `feature_map` to the global features, followed by each region's."""
        global_features = self.model.forward_head(feature_map)
        if not self.spec.parts:
            return global_features
        # Scaled so that all regions together have about the norm of the global features.
        regions = self.region_weights @ self._get_patch_features(feature_map) / self.spec.parts
        return torch.cat([global_features, regions.flatten(1)], dim=1)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map (images, size, size, 3) uint8 `pixels` to (images, feature_dim)."""
        return self.pool_features(self.model.forward_features(self.normalize_pixels(pixels)))
