"""The image encoder of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from zsl_runtime.errors import InputError
from zsl_train.encoders.fusion import AnyImageEncoder, load_image_encoder
from zsl_train.encoders.image import EncoderSpec


@dataclass(frozen=True)
class EncoderArtifact:
    """A pretrained encoder, by reference, and the weights that training changed.

    Attributes:
        spec: The pretrained model and its input size.
        pretrained_key: `ImageEncoder.compute_key` of the pretrained model at training.
        weights: The weights that the final fit tuned; empty for a frozen encoder.
        fold_weights: The weights that each validation fold tuned.
    """

    spec: EncoderSpec
    pretrained_key: str
    weights: Mapping[str, Tensor]
    fold_weights: Sequence[Mapping[str, Tensor]]

    def load_pretrained(self) -> AnyImageEncoder:
        """Return the untuned encoder, or raise InputError if it has changed since training."""
        encoder = load_image_encoder(self.spec.name, self.spec.image_size, self.spec.parts)
        if encoder.compute_key() != self.pretrained_key:
            raise InputError(
                f"The weights of {self.spec.name!r} have changed since training. Train again."
            )
        return encoder

    def load(self, image_size: int | None = None, fold_index: int | None = None) -> AnyImageEncoder:
        """Return a new encoder with the tuned weights of the final fit, or of one fold."""
        encoder = load_image_encoder(
            self.spec.name, image_size or self.spec.image_size, self.spec.parts
        )
        weights = self.weights if fold_index is None else self.fold_weights[fold_index]
        state = encoder.state_dict()  # position embeddings have another shape at another size
        encoder.load_state_dict(
            {name: value for name, value in weights.items() if value.shape == state[name].shape},
            strict=False,
        )
        return encoder
