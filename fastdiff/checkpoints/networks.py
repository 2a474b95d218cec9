"""Building the network that a model's specification describes."""

from collections.abc import Callable

from torch import nn

from fastdiff.config.spec import CUSTOM_NETWORK, ModelSpec
from fastdiff.errors import InputError
from fastdiff.methods import create_method
from fastdiff.nets import Segmenter, UNet
from fastdiff.nets.custom import LEVEL_CHANNEL_COUNT, CustomNetwork

NetworkFactory = Callable[[int, int], nn.Module]  # (in_channels, out_channels) to net(x, t) or net(x)


def check_factory(network: object, factory: object) -> None:
    """Raise an InputError unless `factory` is a function for a custom `network`, and None for any other."""
    if factory is None:
        if network == CUSTOM_NETWORK:
            raise InputError(
                "network: a custom network needs the function that builds it. In Python, pass "
                "network=make_network to fastdiff.load or fastdiff.train"
            )
    elif isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(
            "network: expected a function make_network(in_channels, out_channels) that returns a module, "
            f"got a {type(factory).__name__}"
        )
    elif network != CUSTOM_NETWORK:
        raise InputError("network: expected none, as this model has a built-in network")


def _build_custom_network(
    factory: NetworkFactory, input_count: int, output_count: int, top_level: int
) -> nn.Module:
    module = factory(input_count, output_count)
    if not isinstance(module, nn.Module) or not any(weight.requires_grad for weight in module.parameters()):
        raise InputError(
            f"network: expected a torch.nn.Module with trainable parameters, got a {type(module).__name__}"
        )
    return CustomNetwork(module, input_count, output_count, top_level)


def build_network(
    spec: ModelSpec, factory: NetworkFactory | None = None, pretrained: bool = False
) -> nn.Module:
    check_factory(spec.network, factory)
    input_count, output_count = create_method(spec.method, spec.layout).channel_counts
    if factory:
        return _build_custom_network(
            factory, input_count + LEVEL_CHANNEL_COUNT, output_count, spec.levels[-1]
        )
    if isinstance(spec.network, str):
        return Segmenter(spec.network, input_count, output_count, spec.levels[-1], pretrained)
    return UNet(input_count, output_count, spec.network)
