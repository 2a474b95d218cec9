"""Networks. Each is called as net(x, level)."""

from fastdiff.nets.diffusers import from_diffusers
from fastdiff.nets.segmenters import ARCHITECTURES, Segmenter
from fastdiff.nets.unet import SIZES, UNet, UNetShape

__all__ = ["ARCHITECTURES", "SIZES", "Segmenter", "UNet", "UNetShape", "from_diffusers"]
