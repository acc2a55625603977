"""Conversion of a Hugging Face SigLIP or CLIP image tower to timm's plain VisionTransformer.

Fine-tuning, other input sizes and quantisation are written for that class.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zsl_runtime.errors import InputError

_MODEL_TYPES = ("siglip", "clip")
_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}
_TENSOR_PREFIXES = ("vision_model.", "visual_projection.", "logit_scale")
# Substrings of transformers' tensor names and timm's equivalents, applied in this order.
_NAME_REPLACEMENTS = {
    "vision_model.": "",
    "embeddings.patch_embedding": "patch_embed.proj",
    "embeddings.position_embedding.weight": "pos_embed",
    "embeddings.class_embedding": "cls_token",
    "pre_layrnorm": "norm_pre",  # sic
    "post_layernorm": "norm",
    "encoder.layers": "blocks",
    "layer_norm": "norm",
    "self_attn": "attn",
    "out_proj": "proj",
    "head.probe": "attn_pool.latent",
    "head.attention": "attn_pool",
    "head.layernorm": "attn_pool.norm",
    "head.mlp": "attn_pool.mlp",
    "visual_projection": "head",
}


class TextTower(NamedTuple):
    """A text tower whose embeddings share a space with an encoder's `features[:, start:stop]`."""

    name: str  # a Hugging Face name or a local directory
    start: int
    stop: int
    logit_scale: float  # the factor from a cosine similarity to a logit


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Silence transformers' warnings about a checkpoint, which a user cannot act on."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


class VisionLanguageCheckpoint:
    """The image tower of a SigLIP or CLIP model, by Hugging Face name or local directory.

    Attributes:
        native_size: The side of the input in pretraining, in pixels.
        patch_size: The side of a patch in pixels.
        text_tower: The model's other tower.

    Raises:
        InputError: The model is of another type. Failed downloads raise their own types.
    """

    def __init__(self, name: str) -> None:
        import transformers

        raw_config = _read_json(name, "config.json")
        if raw_config.get("model_type") not in _MODEL_TYPES:
            raise InputError(_describe_unsupported_model(name, raw_config))
        with suppress_transformers_logging():
            self._config = transformers.AutoConfig.for_model(**raw_config)
        vision_config = self._config.vision_config
        if vision_config.hidden_act not in _ACTIVATIONS:
            raise InputError(f"{name!r} has unsupported hidden_act {vision_config.hidden_act!r}.")
        self._is_clip = self._config.model_type == "clip"
        self._tensors = _read_tensors(name)
        self._preprocessing = _read_json(name, "preprocessor_config.json")
        self._license = _read_license(name)
        self.native_size: int = vision_config.image_size
        self.patch_size: int = vision_config.patch_size
        feature_dim = self._config.projection_dim if self._is_clip else vision_config.hidden_size
        logit_scale = math.exp(self._tensors.pop("logit_scale").item())
        self.text_tower = TextTower(name, 0, feature_dim, logit_scale)

    def create_model(self, image_size: int) -> nn.Module:
        """Return the tower for inputs of side `image_size`, with timm's `pretrained_cfg`."""
        from timm.models.vision_transformer import VisionTransformer

        config = self._config.vision_config
        with torch.device("meta"):
            model = VisionTransformer(
                img_size=image_size,
                patch_size=self.patch_size,
                embed_dim=config.hidden_size,
                depth=config.num_hidden_layers,
                num_heads=config.num_attention_heads,
                mlp_ratio=(config.intermediate_size + 0.5) / config.hidden_size,  # timm truncates
                act_layer=_ACTIVATIONS[config.hidden_act],
                norm_layer=partial(nn.LayerNorm, eps=config.layer_norm_eps),
                class_token=self._is_clip,
                pre_norm=self._is_clip,
                global_pool="token" if self._is_clip else "map",
                num_classes=0,
                weight_init="skip",
            )
            if self._is_clip:
                model.head = nn.Linear(config.hidden_size, self._config.projection_dim, bias=False)
        model.load_state_dict(self._convert_tensors(model), assign=True)
        # The feature cache's key includes `architecture`, so it has what the weights do not show.
        architecture = (config.num_attention_heads, config.hidden_act, config.layer_norm_eps)
        model.pretrained_cfg = {
            "architecture": f"{self._config.model_type} {architecture}",
            "mean": self._preprocessing["image_mean"],
            "std": self._preprocessing["image_std"],
            "license": self._license,
        }
        return model

    def _convert_tensors(self, model: Any) -> dict[str, Tensor]:
        """Return the checkpoint's tensors as a state dict of `model`."""
        from timm.layers import resample_abs_pos_embed

        state = {_convert_name(name): tensor for name, tensor in self._tensors.items()}
        state.pop("embeddings.position_ids", None)  # a buffer in older checkpoints
        for kind in ("weight", "bias"):
            for index in range(len(model.blocks)):
                prefix = f"blocks.{index}.attn"
                projections = [state.pop(f"{prefix}.{role}_proj.{kind}") for role in "qkv"]
                state[f"{prefix}.qkv.{kind}"] = torch.cat(projections)
            if not self._is_clip:
                projection = state.pop(f"attn_pool.in_proj_{kind}")
                state[f"attn_pool.q.{kind}"] = projection[: model.embed_dim]
                state[f"attn_pool.kv.{kind}"] = projection[model.embed_dim :]
        if self._is_clip:
            state["cls_token"] = state["cls_token"][None, None]
        state["pos_embed"] = resample_abs_pos_embed(
            state["pos_embed"][None].float(),
            model.patch_embed.grid_size,
            num_prefix_tokens=model.num_prefix_tokens,
        )
        return {
            name: tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            for name, tensor in state.items()
        }


def _convert_name(name: str) -> str:
    for old, new in _NAME_REPLACEMENTS.items():
        name = name.replace(old, new)
    return name


def _describe_unsupported_model(name: str, config: dict[str, Any]) -> str:
    if "architecture" in config:
        scheme = "local-dir" if Path(name).is_dir() else "hf-hub"
        return f"{name!r} is a timm model. Name it '{scheme}:{name}'."
    return (
        f"{name!r} has model_type {config.get('model_type')!r}. A Hugging Face encoder must have "
        "model_type 'siglip' or 'clip', which excludes SigLIP 2's NaFlex variants. For another "
        "architecture, use its name in timm."
    )


def _find_file(name: str, filename: str) -> Path | None:
    """Return the local path of a model's file, downloading it; None if the model has none."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    if Path(name).is_dir():
        path = Path(name, filename)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(name, filename))
    except EntryNotFoundError:  # also for a file that is neither cached nor reachable
        return None


def _get_file(name: str, filename: str) -> Path:
    if path := _find_file(name, filename):
        return path
    raise FileNotFoundError(f"its {filename} does not exist or cannot be downloaded.")


def _read_json(name: str, filename: str) -> dict[str, Any]:
    return json.loads(_get_file(name, filename).read_bytes())


def _read_tensors(name: str) -> dict[str, Tensor]:
    """Return the image tower's tensors and `logit_scale`. The other tensors are never paged in."""
    from safetensors.torch import load_file

    if path := _find_file(name, "model.safetensors"):
        shards = [load_file(path)]
    elif path := _find_file(name, "model.safetensors.index.json"):
        filenames = set(json.loads(path.read_bytes())["weight_map"].values())
        shards = [load_file(_get_file(name, filename)) for filename in filenames]
    elif path := _find_file(name, "pytorch_model.bin"):
        shards = [torch.load(path, map_location="cpu", weights_only=True, mmap=True)]
    else:
        raise FileNotFoundError("its model.safetensors does not exist or cannot be downloaded.")
    return {
        key: tensor
        for shard in shards
        for key, tensor in shard.items()
        if key.startswith(_TENSOR_PREFIXES)
    }


def _read_license(name: str) -> str | None:
    """Return the licence that the model card's front matter declares."""
    from huggingface_hub import metadata_load

    path = _find_file(name, "README.md")
    license_id = (metadata_load(path) or {}).get("license") if path else None
    return ", ".join(license_id) if isinstance(license_id, list) else license_id
