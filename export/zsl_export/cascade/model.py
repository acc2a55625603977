"""A vision transformer as a two-stage cascade, in PyTorch.

The coarse stage encodes the image at half its size. The fine stage encodes, at full size, the
patches that the coarse stage attended to most. For the other patches, each block
attends to the coarse stage's tokens. The stages share all weights except their layer norms.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from zsl_export.quantization.timm_vit import embed_tokens
from zsl_train.encoders.image import ImageEncoder

if TYPE_CHECKING:
    from timm.models.vision_transformer import VisionTransformer

SALIENCY_BLOCK_COUNT = 3  # in the last blocks, the class token attends to the subject


class StageOutput(NamedTuple):
    """The result of one stage.

    Attributes:
        features: (images, feature_dim).
        attention_inputs: For each block, the normalised (images, tokens, feature_dim) tokens.
        saliency: The class token's attention to each token in the last blocks, (images, tokens).
    """

    features: Tensor
    attention_inputs: list[Tensor]
    saliency: Tensor


def _run_stage(
    model: "VisionTransformer", tokens: Tensor, context: Sequence[Tensor] = ()
) -> StageOutput:
    """Run the blocks on `tokens`. `context` has, for each block, more tokens to attend to."""
    x = model.norm_pre(tokens)
    attention_inputs = []
    class_attentions = []
    for index, block in enumerate(model.blocks):
        attention_inputs.append(block.norm1(x))
        qkv = block.attn.qkv(torch.cat([attention_inputs[-1], *context[index : index + 1]], dim=1))
        query, key, value = qkv.unflatten(2, (3, block.attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
        if block is model.blocks[-1]:  # only the class token is needed
            x = x[:, :1]
        weights = (query[:, :, : x.shape[1]] * block.attn.scale @ key.mT).softmax(dim=3)
        class_attentions.append(weights[:, :, 0].detach().float().sum(dim=1))
        x = x + block.ls1(block.attn.proj((weights @ value).transpose(1, 2).flatten(2)))
        x = x + block.ls2(block.mlp(block.norm2(x)))
    features = model.forward_head(model.norm(x))
    saliency = torch.stack(class_attentions[-SALIENCY_BLOCK_COUNT:]).sum(dim=0)
    return StageOutput(features, attention_inputs, saliency)


class CascadeModel(nn.Module):
    """Both stages. They take the same uint8 pixels, at the fine stage's size.

    Args:
        coarse: The encoder at half the size.
        fine: The same encoder at the full size.
        patch_fraction: The fraction of the patches that the fine stage encodes.

    Attributes:
        grid_size: The coarse patches along one side of an image.
        refined_patch_count: The coarse patches that the fine stage encodes again.
    """

    def __init__(
        self, coarse: ImageEncoder, fine: ImageEncoder, patch_fraction: float = 0.5
    ) -> None:
        super().__init__()
        self.coarse = coarse
        self.fine = fine
        self.grid_size = coarse.spec.image_size // coarse.patch_size
        self.refined_patch_count = int(patch_fraction * self.grid_size**2)

    @property
    def fine_patch_indices(self) -> Tensor:
        """The indices of the four fine patches in each coarse one, (coarse patches, 4)."""
        indices = torch.arange(4 * self.grid_size**2, device=self.fine.device)
        return indices.view(self.grid_size, 2, self.grid_size, 2).transpose(1, 2).reshape(-1, 4)

    def run_coarse_stage(self, pixels: Tensor) -> StageOutput:
        """Encode `pixels`, downsampled by 2."""
        images = avg_pool2d(self.coarse.normalize_pixels(pixels), 2)
        return _run_stage(self.coarse.model, embed_tokens(self.coarse.model, images))

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the fine stage's features. No gradient reaches the coarse stage."""
        model = self.fine.model
        prefix_count = model.num_prefix_tokens
        with torch.no_grad():
            coarse = self.run_coarse_stage(pixels)
        order = coarse.saliency[:, prefix_count:].argsort(dim=1, descending=True)
        refined_indices = self.fine_patch_indices[order[:, : self.refined_patch_count]].flatten(1)
        context_indices = order[:, self.refined_patch_count :]
        tokens = embed_tokens(model, self.fine.normalize_pixels(pixels))
        patches = tokens.take_along_dim(prefix_count + refined_indices[..., None], dim=1)
        context = [
            inputs.take_along_dim(prefix_count + context_indices[..., None], dim=1)
            for inputs in coarse.attention_inputs
        ]
        tokens = torch.cat([tokens[:, :prefix_count], patches], dim=1)
        return _run_stage(model, tokens, context).features
