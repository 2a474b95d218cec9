"""What the methods with one network call and no noise share."""

from torch import Tensor, nn

from fastdiff.config.methods import SingleCallConfig
from fastdiff.diffusion.base import BaseSampler
from fastdiff.methods.base import Method


class _SingleCallSampler(BaseSampler):
    def forward(self, condition: Tensor, *_: object) -> Tensor:
        return self.run(lambda x: self.call_net(x, x[:, :0], 0), condition, key=None)


class SingleCallMethod(Method[SingleCallConfig]):
    max_level_count = 1

    @classmethod
    def create_levels(cls, steps: int, schedule: str | None) -> tuple[int, ...]:
        return tuple(level - 1 for level in super().create_levels(steps, schedule))

    def count_noise_channels(self, call_count: int) -> int:
        return 0

    def create_sampler(self, net: nn.Module, steps: int, strength: float) -> tuple[BaseSampler, int]:
        return _SingleCallSampler(net), len(self.create_levels(steps, None))
