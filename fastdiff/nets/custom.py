"""An adapter that gives any torch module the interface of the built-in networks."""

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdiff.errors import InputError, get_first_line, is_out_of_memory
from fastdiff.nets.unet import pad_to_multiple

LEVEL_CHANNEL_COUNT = 1
_LEVEL_PARAMETER_NAMES = "t", "time", "timestep", "timesteps", "level"
_STRIDES = 1, 2, 4, 8, 16, 32, 64, 128
_MIN_PROBE_SIDE = 16


def _has_level_parameter(module: nn.Module) -> bool:
    """Whether `forward` has a second parameter that is required, or that is named as a time step."""
    return any(
        parameter.kind is not parameter.VAR_KEYWORD
        and (parameter.default is parameter.empty or parameter.name in _LEVEL_PARAMETER_NAMES)
        for parameter in list(inspect.signature(module.forward).parameters.values())[1:2]
    )


class CustomNetwork(nn.Module):
    """net(x, level) at any height and width, from `module(x, t)` or `module(x)`.

    The module may ignore `t`, so the level, divided by `top_level`, is also its last input channel.
    `input_count` includes that channel.
    """

    def __init__(self, module: nn.Module, input_count: int, output_count: int, top_level: int) -> None:
        super().__init__()
        self.module, self.output_count, self.top_level = module, output_count, max(top_level, 1)
        self.accepts_level = _has_level_parameter(module)
        self.stride = self._find_stride(input_count)

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        height, width = x.shape[2:]
        plane = (level / self.top_level)[:, None, None, None].expand_as(x[:, :1])
        padded = pad_to_multiple(torch.cat([x, plane], 1), self.stride)
        if not torch.compiler.is_compiling() and max(height, width) <= self.stride:
            padded = F.pad(padded, (0, self.stride, 0, 0), mode="replicate")  # norms need two or more pixels
        return self._call_module(padded, level)[:, :, :height, :width]

    def _call_module(self, x: Tensor, level: Tensor) -> Tensor:
        output = self.module(x, level) if self.accepts_level else self.module(x)
        return output if isinstance(output, Tensor) else getattr(output, "sample", output)  # as in diffusers

    @torch.no_grad()
    def _find_stride(self, input_count: int) -> int:
        """The smallest power of two at whose multiples the module's output has the size of its input."""
        weight = next(self.module.eval().parameters())
        for stride in _STRIDES:
            cell_count = max(_MIN_PROBE_SIDE // stride, 2)
            x = weight.new_zeros(1, input_count, stride * cell_count, stride * (cell_count + 1))
            try:
                output = self._call_module(x, weight.new_ones(1))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                outcome = f"it raised {type(error).__name__}: {get_first_line(error)}"
                continue
            if not isinstance(output, Tensor):
                raise InputError(f"network: expected it to return one tensor, got a {type(output).__name__}")
            if output.shape == (1, self.output_count, *x.shape[2:]):
                return stride
            outcome = f"got {tuple(output.shape)}"
        raise InputError(
            f"network: for an input of shape {tuple(x.shape)}, expected an output of shape "
            f"{(1, self.output_count, *x.shape[2:])}; {outcome}"
        )
