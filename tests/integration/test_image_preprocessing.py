from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.preprocessing.pixels import load_pixels
from zsl_runtime.readers.image_files import list_images
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_train.encoders.extraction import load_pixel_batches


def test_training_and_runtime_decode_equal_pixels(data_directory):
    refs = [SampleRef(path) for path in list_images(data_directory / "formats" / "images")]
    training_batch = next(load_pixel_batches(refs, ImagePreprocessor(image_size=64), 64))
    for ref, training_pixels in zip(refs, training_batch, strict=True):
        assert (load_pixels(ref, 64) == training_pixels.numpy()).all()
        assert training_pixels.float().mean() < 250
