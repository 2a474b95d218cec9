"""The launches and bytes of one UNet call on a GPU, counted on meta tensors.

python -m tests.gpu.traffic
"""

from collections import Counter
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastdiff import ops
from fastdiff.nets import SIZES, UNet
from fastdiff.nets.plain import TorchBaseline
from fastdiff.ops.backends import cuda_ops
from fastdiff.ops.dispatch import BackendConfig
from tests.gpu.fake_gpu.state import list_tensors

aten = torch.ops.aten
_NO_TRAFFIC_OPS = aten._unsafe_view, aten.empty, aten.new_empty, aten.new_empty_strided, aten.empty_like


def _count_bytes(x):
    """A broadcast value is read once."""
    return x.itemsize * torch.Size(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride).numel()


def _get_innermost_axis(x):
    return min(((s, i) for i, s in enumerate(x.stride()) if s and x.shape[i] > 1), default=(0, 0))[1]


class Traffic(TorchDispatchMode):
    """Each op reads its arguments and writes its results once, unless it is known to do more."""

    def __init__(self):
        super().__init__()
        self.launches, self.bytes = Counter(), Counter()

    def count_cuda_conv(self, launch):
        self.launches["cuda_conv"] += 1
        self.bytes["cuda_conv"] += sum(map(_count_bytes, list_tensors(launch)))

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result, packet = op(*args, **(kwargs or {})), op.overloadpacket
        if op.is_view or packet in _NO_TRAFFIC_OPS:
            return result
        op_name, launches, extra_bytes = packet.__name__, 1, 0
        if packet is aten.convolution:
            result = result.contiguous(memory_format=torch.channels_last)
            if args[2] is not None:  # cuDNN's bias is a pass of its own
                launches, extra_bytes = 2, 2 * _count_bytes(result)
        elif packet is aten.native_group_norm:  # the moments, their finishing, then the norm
            launches, extra_bytes = 3, _count_bytes(args[0])
        elif op.namespace == "fastdiff":
            launches = len(args[0]) if op_name == "norm" else 1
        elif packet in (aten.clone, aten._to_copy) and _get_innermost_axis(args[0]) != _get_innermost_axis(
            result
        ):
            op_name = "transposition"
        self.launches[op_name] += launches
        self.bytes[op_name] += extra_bytes + sum(map(_count_bytes, list_tensors((args, result))))
        return result


def count_traffic(backend, size="paper"):
    """For a back end or "eager", on 16×256×256 in fp16, after a first call."""
    with torch.device("meta"):
        net, x = UNet(2, 1, SIZES[size]), torch.empty(16, 2, 256, 256)
    plan = ops.Plan(net, BackendConfig("torch" if backend == "eager" else backend, "fp16"))
    net = TorchBaseline(net, torch.float16, training=False) if backend == "eager" else net
    for _ in range(2):
        with (
            torch.no_grad(),
            Traffic() as traffic,
            patch.object(cuda_ops, "_launch_conv", traffic.count_cuda_conv),
        ):
            plan.run(lambda x: ops.call_at_level(net, x, 499), x)
    return traffic


if __name__ == "__main__":
    for backend in ("eager", "torch", "cudnn", "triton", "cuda"):
        traffic = count_traffic(backend)
        top = ", ".join(f"{op_name} {size / 1e9:.1f}" for op_name, size in traffic.bytes.most_common(7))
        print(
            f"{backend:7} {traffic.launches.total():5} launches {traffic.bytes.total() / 1e9:5.1f} GB: {top}"
        )
