"""PyTorch's own functions, on pagepool."""

import pytest

import pagepool

pytestmark = pytest.mark.gpu
MIB = 1 << 20


def take(torch, size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def small_net(torch):
    nn = torch.nn
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 30 * 30, 10)]
    return nn.Sequential(*layers).cuda(), torch.randn(64, 3, 32, 32, device="cuda")


def losses(torch, model, images, steps=5):
    optimizer, found = torch.optim.SGD(model.parameters(), 1e-4), []
    for _ in range(steps):
        loss = model(images).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def test_the_figures_follow_the_tensors(torch):
    cuda, base = torch.cuda, torch.cuda.memory_allocated()
    small, large = take(torch, 1000), take(torch, 100 * MIB)
    assert small.data_ptr() % 512 == 0 and take(torch, 0).data_ptr() == 0
    assert cuda.memory_allocated() - base == 100 * MIB + 1024
    assert torch.accelerator.memory_allocated() == cuda.memory_allocated()
    assert cuda.memory_reserved() == pagepool.stats().reserved >= 100 * MIB
    del large
    stats = cuda.memory_stats()
    assert (stats["allocation.all.allocated"], stats["allocation.large_pool.freed"]) == (2, 1)
    assert stats["requested_bytes.small_pool.allocated"] == 1000 and stats["num_device_alloc"] > 0
    assert cuda.max_memory_allocated() - base == 100 * MIB + 1024
    assert "Allocated memory" in cuda.memory_summary()

    before = cuda.memory_reserved()
    cuda.empty_cache()
    assert cuda.memory_reserved() <= before - 64 * MIB and cuda.max_memory_reserved() == before
    cuda.reset_peak_memory_stats()
    assert cuda.max_memory_allocated() == base + 1024
    assert cuda.max_memory_reserved() == cuda.memory_reserved()


def test_running_out_is_caught_and_training_goes_on(torch):
    model, images = small_net(torch)
    fraction = 512 * MIB / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(fraction)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\..*Raise `limit`"):
        losses(torch, model, images.repeat(64, 1, 1, 1))
    assert torch.cuda.memory_stats()["num_ooms"] >= 1
    first, *_, last = losses(torch, model, images)
    assert last < first and torch.cuda.max_memory_reserved() <= 512 * MIB
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(take(torch, 1024 * MIB)) == 1024 * MIB


@pytest.mark.parametrize("recorded", [True, False])
def test_record_stream_keeps_memory_for_a_stalled_stream(torch, stall, recorded):
    side, values = torch.cuda.Stream(), torch.ones(8 * MIB, device="cuda")
    copy = torch.empty_like(values)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        stall()
        copy.copy_(values)
    if recorded:
        values.record_stream(side)
    del values
    torch.empty(8 * MIB, device="cuda").fill_(2)
    side.synchronize()
    assert (copy.max().item() == 1) == recorded


def test_a_side_streams_result_is_safe_without_record_stream(torch, stall):
    side, third = torch.cuda.Stream(), torch.cuda.Stream()
    copy = torch.empty(32 * MIB, device="cuda")
    with torch.cuda.stream(side):
        values = torch.empty(32 * MIB, device="cuda").fill_(1)
    side.synchronize()
    stall()
    copy.copy_(values)
    del values
    with torch.cuda.stream(third):
        torch.empty(32 * MIB, device="cuda").fill_(2)
    torch.cuda.empty_cache()
    assert copy.max().item() == 1


def test_the_stream_of_a_drop_does_not_hold_the_memory(torch, stall):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        values = take(torch, 256 * MIB)
    reserved = torch.cuda.memory_reserved()
    stall()
    del values
    with torch.cuda.stream(side):
        take(torch, 256 * MIB)
    assert torch.cuda.memory_reserved() == reserved and not torch.cuda.current_stream().query()


def test_empty_cache_waits_for_streams_that_it_was_not_told_of(torch, stall):
    values, copy = torch.ones(32 * MIB, device="cuda"), torch.empty(32 * MIB, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        stall()
        copy.copy_(values)
    del values
    torch.cuda.empty_cache()
    assert side.query() and copy.min() == 1


@pytest.mark.parametrize("way", ["benchmark", "compile"])
def test_training_gives_the_same_losses(torch, way):
    expected = losses(torch, *small_net(torch))
    model, images = small_net(torch)
    with torch.backends.cudnn.flags(enabled=True, benchmark=way == "benchmark"):
        if way == "compile":
            found = losses(torch, torch.compile(model), images)
        else:
            # Another shape, or cuDNN would keep the plan that it has.
            found = losses(torch, model, images.repeat(2, 1, 1, 1))
    assert found == pytest.approx(expected, rel=1e-2)


def test_the_profiler_sees_allocations(torch):
    with torch.profiler.profile(profile_memory=True) as profile:
        kept = take(torch, 3 * MIB)
    assert max(event.device_memory_usage for event in profile.key_averages()) == len(kept)


def test_raw_pointers(torch):
    base, address = torch.cuda.memory_allocated(), torch.cuda.caching_allocator_alloc(512)
    assert torch.cuda.memory_allocated() == base + 512
    torch.cuda.caching_allocator_delete(address)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(address)


def test_settings_cannot_change_once_the_pool_is_in_use(torch):
    take(torch, 8)
    with pytest.raises(pagepool.ConfigError, match="in use already"):
        pagepool.torch.install(limit="1%")


def test_pytorchs_own_libraries_register_nothing(torch):
    images = torch.randn(8, 16, 64, 64, device="cuda")
    layers = [torch.nn.Conv2d(16, 32, 3), torch.nn.BatchNorm2d(32), torch.nn.Flatten(2)]
    model = torch.nn.Sequential(*layers, torch.nn.TransformerEncoderLayer(62 * 62, 2, 64)).cuda()
    with torch.autocast("cuda"):
        model(images).sum().backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    torch.fft.fft(images), torch.linalg.inv(images), images.sort(), images.cpu().is_pinned()
    assert pagepool.stats().registered == 0
