"""Plain PyTorch inference loops, which `zsl bench` times as baselines."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch.nn.functional import normalize

from zsl_runtime.evaluation.timing import load_baseline_pixels
from zsl_runtime.utils.concurrency import iter_chunks
from zsl_runtime.utils.words import humanize_name
from zsl_train.encoders.fusion import load_image_encoder
from zsl_train.encoders.text import DEFAULT_TEXT_ENCODER

_BATCH_SIZE = 8


def create_torch_loop(encoder_name: str, image_size: int) -> Callable[[Sequence[Path]], None]:
    """Return a function that decodes and encodes image files with an unoptimised model."""
    encoder = load_image_encoder(encoder_name, image_size)

    @torch.inference_mode()
    def encode_files(paths: Sequence[Path]) -> None:
        for chunk in iter_chunks(paths, _BATCH_SIZE):
            encoder(torch.from_numpy(load_baseline_pixels(chunk, image_size)))

    return encode_files


def create_siglip_loop(
    class_names: Sequence[str], model_name: str = DEFAULT_TEXT_ENCODER
) -> Callable[[Sequence[Path]], list[int]]:
    """Return a function that gives each image file's index in `class_names`, by SigLIP.

    The model runs through transformers. The prompts' embeddings are computed only once.
    """
    from transformers import AutoModel, AutoProcessor

    model = AutoModel.from_pretrained(model_name).eval()
    processor = AutoProcessor.from_pretrained(model_name)
    prompts = [f"a photo of a {humanize_name(name)}." for name in class_names]
    with torch.inference_mode():
        tokens = processor(text=prompts, padding="max_length", return_tensors="pt")
        class_embeddings = normalize(model.text_model(tokens["input_ids"]).pooler_output)

    @torch.inference_mode()
    def classify_files(paths: Sequence[Path]) -> list[int]:
        labels = []
        for chunk in iter_chunks(paths, _BATCH_SIZE):
            images = [Image.open(path).convert("RGB") for path in chunk]
            inputs = processor(images=images, return_tensors="pt")
            embeddings = model.vision_model(**inputs).pooler_output
            labels += (embeddings @ class_embeddings.T).argmax(1).tolist()
        return labels

    return classify_files
