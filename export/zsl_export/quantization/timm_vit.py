"""What the graph builders and the cascade read from timm's vision transformers."""

from typing import TYPE_CHECKING, Literal, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from zsl_train.encoders.finetuning import is_plain_vit
from zsl_train.encoders.fusion import AnyImageEncoder
from zsl_train.encoders.image import ImageEncoder

if TYPE_CHECKING:
    from timm.layers import Mlp
    from timm.models.vision_transformer import Block, VisionTransformer

Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]
_ACTIVATIONS: dict[str, Activation] = {
    "GELU": "gelu",
    "GELUTanh": "gelu_tanh",
    "QuickGELU": "quick_gelu",
}


class PositionEmbeddings(NamedTuple):
    """The part of the input tokens that does not depend on the image."""

    prefix_tokens: Tensor  # the class token and any registers, (prefix tokens, feature_dim)
    patch_positions: Tensor  # added to the patch embeddings, (patches, feature_dim)


class _StopForward(Exception):  # noqa: N818  (control flow, like StopIteration)
    """Ends a forward pass from a hook. Its argument is the hooked module's input."""


def is_identity(module: nn.Module | None) -> bool:
    """Return whether an optional layer is disabled."""
    return module is None or isinstance(module, nn.Identity)


def get_activation(mlp: "Mlp") -> Activation | None:
    """Return the activation of `mlp`; None if it has another one, or more layers than two."""
    from timm.layers import Mlp

    if type(mlp) is not Mlp or not is_identity(mlp.norm):
        return None
    if getattr(mlp.act, "approximate", None) == "tanh":
        return "gelu_tanh"
    return _ACTIVATIONS.get(type(mlp.act).__name__)  # torch and timm each have a GELU class


def get_layer_scales(block: "Block") -> tuple[Tensor | float, Tensor | float]:
    """Return the gains of the attention's and the MLP's outputs."""
    if hasattr(block, "ls1"):
        gains = [getattr(layer, "gamma", None) for layer in (block.ls1, block.ls2)]
    else:
        gains = [block.gamma_1, block.gamma_2]
    attention_gain, mlp_gain = (1.0 if gain is None else gain for gain in gains)
    return attention_gain, mlp_gain


def _is_plain_attention(attention: nn.Module) -> bool:
    # Which of these exist depends on the class, and on timm's version.
    extras = [getattr(attention, name, None) for name in ("q_norm", "k_norm", "norm", "gate")]
    return all(map(is_identity, extras))


def _is_supported_block(block: "Block") -> bool:
    from timm.layers import Attention
    from timm.models.eva import EvaAttention, EvaBlock
    from timm.models.vision_transformer import Block

    attention = getattr(block, "attn", None)
    if (type(block), type(attention)) == (EvaBlock, EvaAttention):
        # With a separate bias, timm does not call `qkv`, so its inputs could not be recorded.
        if block.attn.qkv is None or block.attn.q_bias is not None or not block.attn.rotate_half:
            return False
    elif (type(block), type(attention)) != (Block, Attention):
        return False
    return _is_plain_attention(block.attn) and get_activation(block.mlp) is not None


def _is_supported_pooling(model: "VisionTransformer") -> bool:
    from timm.layers import AttentionPoolLatent

    pool = model.attn_pool
    if pool is None:
        return model.global_pool in ("token", "avg")
    return (
        type(pool) is AttentionPoolLatent
        and (model.num_prefix_tokens, pool.latent_len, pool.pool) == (0, 1, "token")
        and pool.pos_embed is None
        and is_identity(pool.q_norm)
        and get_activation(pool.mlp) is not None
    )


def _is_supported_architecture(model: nn.Module) -> bool:
    from timm.layers import RotaryEmbeddingDinoV3
    from timm.models.eva import Eva

    return is_plain_vit(model) or (type(model) is Eva and type(model.rope) is RotaryEmbeddingDinoV3)


def is_supported_vit(encoder: AnyImageEncoder) -> TypeGuard[ImageEncoder]:
    """Return whether `VitGraphBuilder` implements every layer of `encoder`."""
    from timm.layers import PatchEmbed

    if not isinstance(encoder, ImageEncoder) or encoder.spec.parts:
        return False
    model = encoder.model
    if not (
        _is_supported_architecture(model)
        and type(model.patch_embed) is PatchEmbed
        and encoder.spec.image_size % encoder.patch_size == 0
        and _is_supported_pooling(model)
        and (is_identity(model.head) or type(model.head) is nn.Linear)
        and all(map(_is_supported_block, model.blocks))
    ):
        return False
    norms = [model.norm_pre, model.norm, model.fc_norm, model.patch_embed.norm]
    norms += [norm for block in model.blocks for norm in (block.norm1, block.norm2)]
    norms += [model.attn_pool.norm] if model.attn_pool else []
    return all(
        is_identity(norm) or (isinstance(norm, nn.LayerNorm) and norm.bias is not None)
        for norm in norms
    )


def supports_cascade(encoder: AnyImageEncoder) -> TypeGuard[ImageEncoder]:
    """Return whether `encoder` has the class token and absolute positions that a cascade needs."""
    return (
        is_supported_vit(encoder)
        and is_plain_vit(encoder.model)
        and encoder.model.global_pool == "token"
    )


def get_feature_dim(encoder: ImageEncoder) -> int:
    """Return the number of features, without running `encoder`."""
    model = encoder.model
    return model.embed_dim if is_identity(model.head) else model.head.out_features


def compute_rotary_embedding(encoder: ImageEncoder) -> tuple[Tensor, Tensor] | None:
    """Return DINOv3's sines and cosines, each (tokens, head_dim). Prefix tokens do not rotate."""
    if is_plain_vit(encoder.model):
        return None
    grid_size = encoder.spec.image_size // encoder.patch_size
    sines, cosines = encoder.model.rope.get_embed([grid_size, grid_size]).chunk(2, dim=-1)
    padding = (0, 0, encoder.model.num_prefix_tokens, 0)
    return pad(sines, padding), pad(cosines, padding, value=1)


def fold_patch_embedding(encoder: ImageEncoder) -> tuple[Tensor, Tensor]:
    """Return the matrix and the bias that embed a flat (height, width, 3) patch of raw pixels."""
    projection = encoder.model.patch_embed.proj
    weight = (projection.weight / encoder.std).permute(0, 2, 3, 1)
    bias = -(weight * encoder.mean.flatten()).sum((1, 2, 3))
    return weight.flatten(1).T, bias if projection.bias is None else bias + projection.bias


def embed_tokens(model: "VisionTransformer", images: Tensor) -> Tensor:
    """Return the input tokens of normalised `images`, as (images, tokens, feature_dim).

    timm has no public method that ends before the first block, so a hook stops the forward pass.
    """

    def stop_forward(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _StopForward(inputs[0])

    with model.norm_pre.register_forward_pre_hook(stop_forward):
        try:
            model.forward_features(images)
        except _StopForward as stop:
            return stop.args[0]
    raise RuntimeError("timm's forward_features did not call norm_pre.")


def compute_position_embeddings(encoder: ImageEncoder) -> PositionEmbeddings:
    """Return the input tokens of an image whose patch embeddings are all zero."""
    model = encoder.model
    image = encoder.mean.new_zeros(1, 3, encoder.spec.image_size, encoder.spec.image_size)
    with model.patch_embed.register_forward_hook(lambda _, __, output: torch.zeros_like(output)):
        (tokens,) = embed_tokens(model, image)
    return PositionEmbeddings(tokens[: model.num_prefix_tokens], tokens[model.num_prefix_tokens :])
