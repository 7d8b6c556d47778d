"""The Vision Transformer."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .settings import Settings


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, flash: bool) -> None:
        super().__init__()
        self.heads, self.flash = heads, flash
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.flash:
            # On a GPU, FlashAttention takes half precision only.
            qkv_half = qkv.bfloat16() if qkv.is_cuda and qkv.dtype == torch.float32 else qkv
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                attended = scaled_dot_product_attention(*qkv_half.unbind()).to(qkv.dtype)
        else:
            q, k, v = qkv.contiguous().unbind()
            attended = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v
        return self.out(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, attention: nn.Module, feed_forward: nn.Module) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), attention)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), feed_forward)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.feed_forward(x)


class ViT(nn.Module):
    """(batch, channels, image_size, image_size) -> (batch, classes)."""

    def __init__(
        self,
        settings: Settings,
        channels: int,
        class_count: int,
        feed_forward: Callable[[], nn.Module],
        flash: bool,
    ) -> None:
        super().__init__()
        image_size, width, self.head_type = settings.image_size, settings.width, settings.head
        self.patch_size = settings.patch_size or max(image_size // 4, 1)
        if image_size % self.patch_size:
            raise ValueError(
                f"expected patch_size to divide image_size={image_size}, got {self.patch_size}"
            )
        token_count = (image_size // self.patch_size) ** 2 + (self.head_type == "cls")
        self.embed = nn.Linear(channels * self.patch_size**2, width)
        self.position = nn.Parameter(0.02 * torch.randn(token_count, width))
        self.blocks = nn.Sequential(
            *(
                Block(width, Attention(width, settings.heads, flash), feed_forward())
                for _ in range(settings.depth)
            )
        )
        # At the paper's width, a final LayerNorm would remove 2 of a token's 8 degrees of freedom.
        self.norm = nn.Identity() if self.head_type == "flatten" else nn.LayerNorm(width)
        self.head = nn.Linear(
            token_count * width if "flatten" in self.head_type else width, class_count
        )

    def forward(self, images: Tensor) -> Tensor:
        patches = images.unfold(2, self.patch_size, self.patch_size).unfold(
            3, self.patch_size, self.patch_size
        )
        x = self.embed(patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2))
        if self.head_type == "cls":  # its position embedding is the class token
            x = nn.functional.pad(x, (0, 0, 1, 0))
        x = self.norm(self.blocks(x + self.position))
        if "flatten" in self.head_type:
            return self.head(x.flatten(1))
        return self.head(x[:, 0] if self.head_type == "cls" else x.mean(1))
