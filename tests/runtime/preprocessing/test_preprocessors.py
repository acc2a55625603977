import numpy as np

from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.preprocessing.rows import RowPreprocessor
from zsl_runtime.readers.sample_ref import SampleRef


def test_cache_key_differs_between_configurations():
    preprocessors = [
        ImagePreprocessor(image_size=2),
        ImagePreprocessor(image_size=3),
        RowPreprocessor(feature_dim=2),
        RowPreprocessor(feature_dim=3),
        RowPreprocessor(feature_dim=2, columns=("flow", "heat")),
        RowPreprocessor(feature_dim=2, columns=("heat", "flow")),
    ]
    assert len({preprocessor.cache_key for preprocessor in preprocessors}) == len(preprocessors)


def test_cache_key_is_equal_for_equal_configurations():
    assert ImagePreprocessor(224).cache_key == ImagePreprocessor(224).cache_key


def test_image_rebatch_keeps_errors_with_their_samples():
    preprocessor = ImagePreprocessor(image_size=2)
    refs = [SampleRef(np.full((2, 2, 3), value, np.uint8)) for value in range(1, 6)]
    input_batches = [
        Batch(names=["a", "b", "c"], values=refs[:3], errors={2: "c is invalid"}),
        Batch(names=["d", "e"], values=refs[3:], errors={1: "e is invalid"}),
    ]
    batches = list(preprocessor.rebatch(input_batches, batch_size=2))
    expected_errors = [{}, {0: "c is invalid"}, {0: "e is invalid"}]
    assert [batch.names for batch in batches] == [["a", "b"], ["c", "d"], ["e"]]
    assert [batch.errors for batch in batches] == expected_errors

    decoded_batches = [preprocessor.decode(batch) for batch in batches]
    assert [batch.errors for batch in decoded_batches] == expected_errors
    assert [batch.values[:, 0, 0, 0].tolist() for batch in decoded_batches] == [[1, 2], [0, 4], [0]]


def test_row_rebatch_keeps_errors_with_their_samples():
    preprocessor = RowPreprocessor(feature_dim=1)
    input_batches = preprocessor.batch_samples([[1], [np.nan], [3]], batch_size=3)
    errors = {
        batch.names[index]: message
        for batch in preprocessor.rebatch(input_batches, batch_size=1)
        for index, message in batch.errors.items()
    }
    assert errors == {1: "This row cannot be read: value 1 is nan."}
