import pytest
import torch

from tests.support.synthetic import list_photos, write_photos
from tests.support.training import write_tiny_encoder
from zsl_export import export
from zsl_export.optimization import accuracy_check
from zsl_export.optimization.accuracy_drop import estimate_accuracy_drop
from zsl_export.optimization.config import SearchConfig
from zsl_runtime import Predictor
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_train.core.linalg import compute_whitened_prototypes
from zsl_train.data.loading import DataConfig, build_dataset
from zsl_train.data.splits import create_full_fold, select_distillation_set
from zsl_train.data.statistics import FitData
from zsl_train.encoders import distillation
from zsl_train.encoders.extraction import load_pixel_batches
from zsl_train.encoders.image import ImageEncoder


def create_distiller(dataset):
    indices = select_distillation_set(dataset, 0, SearchConfig().min_distillation_size)
    data = FitData(dataset, create_full_fold(dataset)).normalized
    whitening, _ = compute_whitened_prototypes(data, between=0, shrinkage=0.6)
    refs = [dataset.samples.refs[index] for index in indices]
    return distillation.Distiller(refs, dataset.features[indices], data.mean, whitening)


def encode_images(encoder, refs):
    return encoder(next(load_pixel_batches(refs, encoder.preprocessor, len(refs))))


@pytest.mark.parametrize("architecture", ["test_vit", "test_resnet"])
def test_distillation_reduces_feature_error_and_changes_only_norms(
    photo_directory, tmp_path, architecture
):
    encoder_name = write_tiny_encoder(tmp_path / "encoder", architecture)
    directory = write_photos(tmp_path, count=40)
    dataset = build_dataset(
        directory / "train",
        directory / "classes.csv",
        DataConfig(encoder=encoder_name, image_size=64),
        device=torch.device("cpu"),
    )
    student = ImageEncoder(encoder_name, 32)
    test_refs = [SampleRef(path) for path in list_photos(photo_directory / "test")]
    targets = encode_images(dataset.encoder, test_refs)
    initial_weights = {key: weight.clone() for key, weight in student.state_dict().items()}
    initial_error = (encode_images(student, test_refs) - targets).norm()

    distiller = create_distiller(dataset)
    distiller.distill(student, student, student.preprocessor, distillation.LONG_SCHEDULE)

    assert (encode_images(student, test_refs) - targets).norm() < 0.98 * initial_error
    weights = student.state_dict()
    changed_keys = [key for key in weights if not weights[key].equal(initial_weights[key])]
    assert {weights[key].ndim for key in changed_keys} == {1}


@pytest.mark.parametrize("use_cascade", [True, False])
def test_accuracy_check_excludes_distillation_classes(
    photo_directory, tmp_path, monkeypatch, use_cascade
):
    distilled_names = set()
    evaluated_labels = set()

    def record_distilled_classes(refs, preprocessor, batch_size):
        distilled_names.update(ref.source.parent.name for ref in refs)
        return load_pixel_batches(refs, preprocessor, batch_size)

    def record_evaluated_classes(baseline, predicted, **options):
        if distilled_names:
            evaluated_labels.update(baseline.labels.tolist())
        return estimate_accuracy_drop(baseline, predicted, **options)

    monkeypatch.setattr(distillation, "load_pixel_batches", record_distilled_classes)
    monkeypatch.setattr(accuracy_check, "estimate_accuracy_drop", record_evaluated_classes)
    result = export(
        photo_directory / "run",
        tmp_path / "model.zsl",
        optimize="cpu",
        max_drop=100,
        search_config=SearchConfig(use_cascade=use_cascade, min_distillation_size=8),
    )
    class_names = Predictor(result.path).classes
    evaluated_names = {class_names[label] for label in evaluated_labels}
    assert (len(distilled_names), len(evaluated_names)) == (7, 14)
    assert not distilled_names & evaluated_names
