"""Fakes of torch's CUDA graphs, streams, events and generators."""

import time
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.gpu.fake_gpu.arithmetic import compute_op
from tests.gpu.fake_gpu.state import disable_modes, get_device_index, gpu, list_tensors, parse_device_index


class FakeGenerator(torch.Generator):
    """A CPU generator that reports the device it was created for."""

    device = None
    is_capturing = False  # stays set after an aborted capture, as in torch

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        index = parse_device_index(device)
        self.device = torch.device("cpu") if index is None else torch.device("cuda", index)

    def clone_state(self):
        return self.get_state()

    def graphsafe_set_state(self, state):
        self.is_capturing = False
        self.set_state(state)


class FakeEvent:
    def __init__(self, *_, **__):
        self._copies, self._time = [], None

    def record(self, _stream=None):
        self._copies, self._time = list(gpu.pending_copies), time.process_time()

    def synchronize(self):
        gpu.wait(self._copies)

    def query(self):
        gpu.finish_copies(self._copies)
        return True

    def wait(self, _stream=None):
        pass

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class FakeStream:
    """All streams are one: work runs in the order in which the host issues it."""

    cuda_stream = 0

    def __init__(self, *_, **__):
        pass

    def wait_stream(self, _stream):
        pass

    def wait_event(self, _event):
        pass

    def record_event(self, event=None):
        event = event or FakeEvent()
        event.record()
        return event

    def synchronize(self):
        gpu.wait()

    def is_capturing(self):
        return gpu.graph is not None


class FakeGraph:
    """Replays the recorded ops on the same memory, so values that Python computed stay constant."""

    def __init__(self, *_, **__):
        self.generators = [gpu.default_generator]
        self.calls, self.overwritten_storages, self.new_storages = [], {}, set()

    def register_generator_state(self, generator):
        self.generators.append(generator)

    def record(self, op, args, kwargs):
        arguments = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        for argument in op._schema.arguments:
            is_written = (argument.alias_info and argument.alias_info.is_write) or "running_" in argument.name
            for x in list_tensors(arguments.get(argument.name)) if is_written else ():
                storage = x.untyped_storage()
                if storage not in self.overwritten_storages and storage not in self.new_storages:
                    self.overwritten_storages[storage] = storage.clone()
        result = compute_op(op, args, kwargs)
        input_storages = {x.untyped_storage() for x in list_tensors((args, kwargs))}
        self.new_storages |= {x.untyped_storage() for x in list_tensors(result)} - input_storages
        frozen_arguments = tree_map_only(
            Tensor, lambda x: x.clone() if get_device_index(x) is None else x.data, (args, kwargs)
        )
        self.calls.append((op, *frozen_arguments, [x.data for x in list_tensors(result)]))
        return result

    def replay(self):
        gpu.counts["replays"] += 1
        with disable_modes(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, outputs in self.calls:
                for output, value in zip(outputs, list_tensors(compute_op(op, args, kwargs)), strict=True):
                    output.copy_(value)

    def __del__(self):
        if gpu.graph or gpu.is_collecting_garbage:  # destroying a graph invalidates a capture in progress
            gpu.counts["graphs freed in a capture or by the cycle collector"] += 1


@contextmanager
def capture_graph(graph, pool=None, **_):
    """A capture executes nothing, so its writes and random draws are undone at its end."""
    gpu.finish_copies(gpu.pending_copies)  # torch synchronises here; `counts` has it under "captures"
    with disable_modes():
        generator_states = [generator.get_state() for generator in graph.generators]
    gpu.graph = graph
    gpu.pools.add(pool or object())
    try:
        yield
    except RuntimeError:
        for generator in graph.generators:
            generator.is_capturing = True
        raise
    finally:
        gpu.graph = None
        gpu.counts["captures"] += 1
        with disable_modes():
            for generator, state in zip(graph.generators, generator_states, strict=True):
                generator.set_state(state)
            for storage, values in graph.overwritten_storages.items():
                storage.copy_(values)
            for storage in graph.new_storages:
                storage.fill_(255)  # NaN
        graph.overwritten_storages = graph.new_storages = None
