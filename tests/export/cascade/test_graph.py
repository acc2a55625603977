import numpy as np
import pytest
import torch

from tests.support.synthetic import list_photos, measure_h
from zsl_export.cascade.graph import build_cascade_graph
from zsl_export.cascade.model import CascadeModel
from zsl_runtime import Predictor
from zsl_runtime.backends.compatibility import limit_split_outputs
from zsl_runtime.backends.sessions import OnnxSession
from zsl_runtime.bundle.archive import Bundle
from zsl_train.encoders.image import ImageEncoder


def create_coarse_encoder(fine):
    """Return `fine` at half its size, with different layer norms."""
    coarse = ImageEncoder(fine.spec.name, fine.spec.image_size // 2)
    weights = {key: weight for key, weight in fine.state_dict().items() if "pos_embed" not in key}
    coarse.load_state_dict(weights, strict=False)
    for name, weight in coarse.named_parameters():
        if "norm" in name:
            weight *= 1.1
    return coarse


def test_float_cascade_graph_matches_pytorch(perturbed_vit):
    image_size = perturbed_vit.spec.image_size
    pixels = torch.randint(256, (3, image_size, image_size, 3), dtype=torch.uint8)
    cascade = CascadeModel(create_coarse_encoder(perturbed_vit), perturbed_vit)
    session = OnnxSession(build_cascade_graph(cascade, pixels, int8=False), "graph")

    coarse_features, context = session(pixels=pixels.numpy(), earlier=np.zeros((3, 0), np.float32))
    downsampled = pixels.float().unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).mean((2, 4))
    assert coarse_features == pytest.approx(cascade.coarse(downsampled).numpy(), abs=1e-3)
    fine_features, _ = session(pixels=pixels.numpy(), earlier=context)
    assert fine_features == pytest.approx(cascade(pixels).numpy(), abs=1e-3)

    cascade.refined_patch_count = cascade.grid_size**2
    assert cascade(pixels).numpy() == pytest.approx(perturbed_vit(pixels).numpy(), abs=1e-3)


def test_cascade_graph_supports_split_workaround_for_onnxruntime_1_23(cascade_path):
    graph = Bundle.load(cascade_path).files["encoder.onnx"]
    assert limit_split_outputs(graph) != graph


def test_cascade_refines_only_uncertain_images(photo_directory, cascade_path):
    predictor = Predictor(cascade_path)
    pipeline = predictor.pipeline
    batches = list(predictor.batch_samples(list_photos(photo_directory / "test")))
    fine_embeddings = np.vstack([pipeline.embed(batch).embeddings for batch in batches])
    embeddings = np.vstack([pipeline.score(batch).embedded.embeddings for batch in batches])
    is_refined = np.isclose(fine_embeddings, embeddings, atol=1e-5).all(axis=1)
    assert 0.1 < is_refined.mean() < 0.5
    assert measure_h(cascade_path, photo_directory) > 60


def test_cascade_stages_share_weights(photo_directory, cascade_path):
    assert cascade_path.stat().st_size < 1.3 * (photo_directory / "fast.zsl").stat().st_size


def test_cascade_prediction_is_independent_of_batch(photo_directory, cascade_path):
    predictor = Predictor(cascade_path)
    white_image = np.full((64, 64, 3), 255, np.uint8)
    images = list_photos(photo_directory / "test")[::5]
    interleaved = [sample for image in images for sample in (image, white_image, b"no image")]
    batched_predictions = list(predictor.predict_many(interleaved))[::3]
    for image, actual in zip(images, batched_predictions, strict=True):
        expected = predictor.predict(image)
        assert actual.nearest == expected.nearest
        assert actual.confidence == pytest.approx(expected.confidence, abs=1e-4)
