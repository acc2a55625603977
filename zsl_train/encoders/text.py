"""Pretrained text encoders from Hugging Face: SigLIP's text tower, or a sentence encoder."""

from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from zsl_runtime.bundle.manifest import TextEncoderSpec
from zsl_runtime.preprocessing.feature_cache import EncodedSample, get_cached_features
from zsl_runtime.preprocessing.text import TextEncoder
from zsl_runtime.readers.sample_ref import compute_fingerprints
from zsl_train.devices import FastLinear
from zsl_train.encoders.image import create_download_error, get_public_name, hash_tensors
from zsl_train.encoders.vision_language import suppress_transformers_logging

DEFAULT_TEXT_ENCODER = "google/siglip-base-patch16-224"
_MAX_WINDOW = 128  # tokens
_MAX_PROMPTED_WORDS = 8
_TEXT_TOWER_CLASSES = {"siglip": "SiglipTextModel", "clip": "CLIPTextModelWithProjection"}


class TextModel(nn.Module):
    """A frozen text encoder, loaded by its Hugging Face name or from a local directory.

    Attributes:
        tokenizer: The content of the model's `tokenizer.json`.
        spec: The parameters that the runtime needs to prepare this model's input.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        import transformers

        transformers.logging.disable_progress_bar()
        try:
            with suppress_transformers_logging():  # it lists each unused weight of the image tower
                model_type = transformers.AutoConfig.from_pretrained(name).model_type
                self.has_image_tower = model_type in _TEXT_TOWER_CLASSES
                class_name = _TEXT_TOWER_CLASSES.get(model_type, "AutoModel")
                model_class = getattr(transformers, class_name)
                self.model: Any = model_class.from_pretrained(name, dtype=torch.float32)
                pad_id = transformers.AutoTokenizer.from_pretrained(name).pad_token_id
            with open(transformers.utils.cached_file(name, "tokenizer.json") or "", "rb") as file:
                self.tokenizer = file.read()
        except Exception as error:  # transformers and the hub client raise many types
            raise create_download_error(name, error, "--text-encoder DIR") from error

        self.spec = TextEncoderSpec(
            name=get_public_name(name),
            window=min(self.model.config.max_position_embeddings, _MAX_WINDOW),
            pad_id=pad_id,
            name_prompt="a photo of a {}." if self.has_image_tower else "{}",
        )
        self._encoders: dict[TextEncoderSpec, TextEncoder] = {}  # a tokenizer takes seconds to load
        self.eval().requires_grad_(False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Map token `ids` and their `mask`, both (windows, tokens), to (windows, text_dim)."""
        if self.has_image_tower:  # these were trained on padded text, without a mask
            output = self.model(input_ids=ids)
            return output["text_embeds" if "text_embeds" in output else "pooler_output"]
        tokens = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return (tokens * mask[:, :, None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)

    @property
    def prompt_spec(self) -> TextEncoderSpec:
        """The `spec` for texts that are compared with the image tower's embeddings."""
        return replace(self.spec, lowercase=True, max_prompted_words=_MAX_PROMPTED_WORDS)

    def create_encoder(self, spec: TextEncoderSpec | None = None) -> TextEncoder:
        """Return the runtime's text encoder, with this model in place of an ONNX graph.

        Args:
            spec: That of a trained model's description source; by default this model's own.
        """
        spec = spec or self.spec
        if spec not in self._encoders:
            self._encoders[spec] = TextEncoder(spec, self.tokenizer, self._encode_windows)
        return self._encoders[spec]

    @cached_property
    def _cache_key(self) -> str:
        return hash_tensors(self.state_dict().values(), self.model.config.to_json_string())

    def _encode_windows(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        def encode_missing(indices: list[int]) -> Iterator[EncodedSample]:
            with FastLinear():
                vectors = self(torch.from_numpy(ids[indices]), torch.from_numpy(mask[indices]))
            return zip(indices, vectors.numpy(), strict=True)

        fingerprints = compute_fingerprints(np.hstack([ids, mask]))
        return get_cached_features(
            self._cache_key, None, fingerprints, encode_missing, "Encoding texts"
        )[0]


load_text_model = cache(TextModel)
