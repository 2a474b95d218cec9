"""The fake GPU's rules and counters. Tests with `device` also hold its rules against a real GPU."""

import pytest
import torch

from fastdiff import ops


def test_mixed_devices_and_generators_are_rejected(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device) + torch.ones(2)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(2, device=device, generator=torch.Generator())
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(2, generator=torch.Generator(device))


def test_a_graph_keeps_the_python_values_of_its_capture(device):
    x, graphs, gain = torch.ones(2, device=device), ops.GraphCache(), [1.0]
    for gain[0] in (1.0, 1.0, 2.0):
        assert graphs.run(lambda x: x * gain[0], x, watch=None).tolist() == [1, 1]


def test_draws_on_the_gpu_leave_the_cpu_generator_unchanged(device):
    state = torch.get_rng_state()
    assert not torch.equal(torch.randn(9, device=device), torch.randn(9, device=device))
    assert torch.equal(torch.get_rng_state(), state)


def test_blocking_copies_count_their_bytes_and_one_wait_each(fake_gpu):
    x = torch.ones(5).to("cuda", non_blocking=True)  # pageable memory, so it blocks
    x.copy_(torch.zeros(5))
    x[:2].cpu()
    x.sum().item()
    counts = [fake_gpu.counts[name] for name in ("host_to_device_bytes", "device_to_host_bytes", "waits")]
    assert counts == [40, 8, 4]


def test_a_non_blocking_download_is_readable_only_after_its_event(fake_gpu):
    x = torch.ones(3).pin_memory().to("cuda", non_blocking=True)
    first = torch.empty(3, pin_memory=True).copy_(x, non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    second = (2 * x).to("cpu", non_blocking=True)
    assert fake_gpu.counts["waits"] == 0 and first.isnan().all()
    event.synchronize()
    assert first.tolist() == [1, 1, 1] and second.isnan().all()
    torch.cuda.synchronize()
    assert second.tolist() == [2, 2, 2]
    assert (fake_gpu.counts["waits"], fake_gpu.counts["device_to_host_bytes"]) == (2, 24)


def test_overwriting_the_source_of_an_unfinished_upload_is_detected(fake_gpu):
    source = torch.zeros(3, pin_memory=True)
    source.cuda(non_blocking=True)
    source += 1
    with pytest.raises(RuntimeError, match="overwritten"):
        torch.cuda.synchronize()
