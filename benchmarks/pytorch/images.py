"""Twins of the models that read images. The data has its channels last, and stays so in memory."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workloads.convolutional import MOST_TURN, MOST_ZOOM, UNET_WIDTHS
from benchmarks.workloads.generative import LATENT
from benchmarks.workloads.workload import CLASSES
from tfdist.common.extras import require


class ChannelsFirst(nn.Module):
    """Views images in the order of axes that PyTorch expects."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2)


def cnn() -> nn.Module:
    return nn.Sequential(
        ChannelsFirst(),
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        nn.Linear(5 * 5 * 64, CLASSES),
    )


class Augmentation(nn.Module):
    """Flips, turns and zooms each image in its own way, with one resampling for all three."""

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):  # Coordinates need float32.
            turn, zoom, *flips = 2 * torch.rand(4, len(images), device=images.device) - 1
            angle, scale = 2 * math.pi * MOST_TURN * turn, 1 + MOST_ZOOM * zoom
            across, down = (torch.where(flip < 0, -scale, scale) for flip in flips)
            cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
            entries = [across * cos, -across * sin, zero, down * sin, down * cos, zero]
            matrices = torch.stack(entries, 1).view(-1, 2, 3)
            grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
            moved = functional.grid_sample(images, grid, "bilinear", "reflection", False)
        return moved.contiguous(memory_format=torch.channels_last)


def augmented() -> nn.Module:
    models = require("torchvision.models", "pytorch")
    base = models.mobilenet_v2(num_classes=CLASSES, dropout=0.0)
    return nn.Sequential(ChannelsFirst(), Augmentation(), base)


class Unet(nn.Module):
    """A U-Net with two normalised convolutions at each level."""

    def __init__(self) -> None:
        super().__init__()
        self.entry = nn.Sequential(ChannelsFirst(), _level(3, UNET_WIDTHS[0]))
        pairs = list(itertools.pairwise(UNET_WIDTHS))
        self.down = nn.ModuleList(_level(narrow, wide) for narrow, wide in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose2d(w, n, 2, stride=2) for n, w in reversed(pairs))
        self.merge = nn.ModuleList(_level(2 * narrow, narrow) for narrow, _ in reversed(pairs))
        self.head = nn.Conv2d(UNET_WIDTHS[0], CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = self.entry(images), []
        for level in self.down:
            skips.append(x)
            x = level(functional.max_pool2d(x, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def _level(inputs: int, width: int) -> nn.Module:
    layers = []
    for channels in (inputs, width):
        convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class Vae(nn.Module):
    """A convolutional variational autoencoder, which gives its own loss."""

    def __init__(self) -> None:
        super().__init__()
        self.channels_first = ChannelsFirst()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(1, 32, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, stride=2, padding=1), nn.ReLU()),
            nn.Flatten(),
            nn.Linear(7 * 7 * 64, 2 * LATENT),
        )
        self.decoder = nn.Sequential(
            *(nn.Linear(LATENT, 7 * 7 * 64), nn.ReLU()),
            *(nn.Unflatten(1, (7, 7, 64)), ChannelsFirst()),
            *(nn.ConvTranspose2d(64, 64, 3, stride=2, padding=1, output_padding=1), nn.ReLU()),
            *(nn.ConvTranspose2d(64, 32, 3, stride=2, padding=1, output_padding=1), nn.ReLU()),
            nn.Conv2d(32, 1, 3, padding=1),
        )

    def forward(self, x: Tensor, _: None) -> tuple[Tensor]:
        images = self.channels_first(x)
        mean, log_variance = self.encoder(images).chunk(2, 1)
        logits = self.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        errors = functional.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return ((errors + divergence) / len(images),)
