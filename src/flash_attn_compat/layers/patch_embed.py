"""The first layer of a vision transformer."""

from collections.abc import Callable, Sequence

from einops import rearrange
from torch import Tensor, nn

from .._core.checks import check_shape, check_tensor
from ..ops.fused_dense import FusedDense
from ._fp32_sums import call

__all__ = ["PatchEmbed"]


class PatchEmbed(nn.Module):
    """Images (batch, in_chans, height, width) to tokens (batch, patches, embed_dim), by a linear map of each patch.

    Without `flatten`, the patches keep their rows and columns as two axes.
    """

    def __init__(
        self,
        img_size: int | Sequence[int] = 224,
        patch_size: int | Sequence[int] = 16,
        in_chans: int = 3,
        embed_dim: int = 768,
        norm_layer: Callable[[int], nn.Module] | None = None,
        flatten: bool = True,
        bias: bool = True,
        fused_bias_fc: bool = False,
    ) -> None:
        super().__init__()
        self.img_size, self.patch_size = (
            tuple(size) if isinstance(size, Sequence) else (size, size) for size in (img_size, patch_size)
        )
        self.grid_size = tuple(image // patch for image, patch in zip(self.img_size, self.patch_size, strict=True))
        self.num_patches = self.grid_size[0] * self.grid_size[1]
        self.flatten = flatten
        linear = FusedDense if fused_bias_fc and bias else nn.Linear
        self.proj = linear(in_chans * self.patch_size[0] * self.patch_size[1], embed_dim, bias)
        self.norm = norm_layer(embed_dim) if norm_layer else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x)
        check_shape("x", x, batch=None, in_chans=None, height=self.img_size[0], width=self.img_size[1])
        height, width = self.patch_size
        tokens = self.proj(rearrange(x, "b c (row h) (column w) -> b row column (c h w)", h=height, w=width))
        return call(self.norm, tokens.flatten(1, 2) if self.flatten else tokens)
