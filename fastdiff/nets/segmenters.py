"""UNet++ and DeepLabv3+ on a ResNet-50, from segmentation-models-pytorch."""

import torch
from torch import Tensor, nn

from fastdiff.errors import InputError, import_extra
from fastdiff.nets.unet import pad_to_multiple

ARCHITECTURES = {"unet++": "unetplusplus", "deeplabv3+": "deeplabv3plus"}
_ENCODER = "tu-resnet50.a1_in1k"
_STRIDE = 32


class Segmenter(nn.Module):
    """These networks have no level embedding, so the level, over `top_level`, is one more input channel."""

    def __init__(self, name: str, inputs: int, outputs: int, top_level: int, pretrained: bool) -> None:
        super().__init__()
        library = import_extra("segmentation_models_pytorch", "segment", f"The network {name}")
        try:
            self.net = library.create_model(
                ARCHITECTURES[name],
                encoder_name=_ENCODER,
                encoder_weights=pretrained or None,
                in_channels=inputs + 1,
                classes=outputs,
            )
        except OSError as error:
            raise InputError(f"{name}: cannot fetch the pretrained ResNet-50: {error}") from error
        self.top_level = max(top_level, 1)

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        plane = (level / self.top_level)[:, None, None, None].expand_as(x[:, :1])
        return self.net(pad_to_multiple(torch.cat([x, plane], 1), _STRIDE))[:, :, : x.shape[2], : x.shape[3]]
