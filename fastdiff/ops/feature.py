"""The values that the network's ops exchange. Images are channels last: (N, H, W, C)."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

NORM_EPS = 1e-6

# "down": stride 2 after padding right and bottom. "up": nearest-neighbour doubling first.
Resample = Literal["none", "down", "up"]


class Feature(NamedTuple):
    """An activation, with the sums that a later group norm needs if its producer computed them.

    The sums are kept for each channel, not each group: groups straddle a concatenation, and a skip
    connection feeds two different groupings.
    """

    data: Tensor  # (N, H, W, C)
    # Σx and Σx² over the pixels, in float64 and with no gradient: (N, C, 2), or on a GPU (N, tiles, C, 2).
    sums: Tensor | None = None
    # Its layer's inputs again. That layer's backward pass adds the gradient of a residual taken from these.
    inputs: Sequence["Feature"] = ()


class Pending(NamedTuple):
    """Within `ops.run_chain`, a placeholder for a bias or a feature's data, bound when the chain runs."""

    chain: Any
    node_index: int


class Norm(NamedTuple):
    """A group norm. With no groups, it is the scale and shift alone."""

    weight: Tensor  # (C,)
    bias: Tensor  # (C,)
    groups: int


class Shortcut(NamedTuple):
    """A residual that is a 1×1 convolution, left unevaluated so that a back end may fold it in."""

    inputs: Sequence[Feature]
    weight: Tensor  # (C_in, C_out)


Biases = Sequence[tuple[Tensor, Tensor]]  # of each block's two convolutions
Layers = Callable[[Feature, Biases], Feature]


class Layer(NamedTuple):
    """The arguments of `norm_conv`."""

    inputs: Sequence[Feature]
    norm: Norm | None
    weight: Tensor
    bias: Tensor
    residual: Tensor | Shortcut | None
    resample: Resample

    @property
    def shortcut(self) -> Shortcut | None:
        return self.residual if isinstance(self.residual, Shortcut) else None

    @property
    def identity_residual(self) -> Tensor | None:
        return None if isinstance(self.residual, Shortcut) else self.residual

    @property
    def needs_sums(self) -> bool:
        """A network has groups in all of its norms or in none, and then nothing would read the sums."""
        return self.norm is None or self.norm.groups > 0
