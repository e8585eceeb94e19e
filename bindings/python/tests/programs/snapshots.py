"""`_record_memory_history` and `_snapshot`."""

import os
import pickle
import sys

import torch
from support import IS_POOLED, MIB, churn, clean, failure, figure, filled, limit_to, main, take
from torch.cuda import _memory_viz, memory

TENSORS = ("alloc", "free_requested", "free_completed", "oom")


def story(snapshot):
    entries = snapshot["device_traces"][0]
    return [(each["action"], each["size"] / MIB) for each in entries if each["action"] in TENSORS]


def makers(thing):
    return [frame["name"] for frame in thing["frames"] if frame["filename"] == __file__][:1]


def active_blocks(snapshot):
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    return [block for block in blocks if block["state"] != "inactive"]


def check_whole(snapshot):
    """Blocks tile their segments, and the entries lead from nothing to what the snapshot shows."""
    granules = set()
    for segment in snapshot["segments"]:
        address = segment["address"]
        for block in segment["blocks"]:
            assert block["address"] == address and block["size"] > 0
            address += block["size"]
        assert address == segment["address"] + segment["total_size"]
        granules.update(range(segment["address"], address, 2 * MIB))
    mapped, live, time = set(), set(), 0
    for entry in snapshot["device_traces"][0]:
        assert entry["time_us"] >= time
        action, address, time = entry["action"], entry.get("addr"), entry["time_us"]
        if action.startswith("segment"):
            part = set(range(address, address + entry["size"], 2 * MIB))
            assert part <= mapped if action.endswith(("unmap", "free")) else not part & mapped
            mapped ^= part
        elif action in ("alloc", "free_completed"):
            assert (address in live) == (action != "alloc")
            assert address - address % (2 * MIB) in mapped
            live ^= {address}
    assert mapped == granules and live == {block["address"] for block in active_blocks(snapshot)}


def make_weights():
    return take(30)


def make_private(pool):
    with torch.cuda.use_mem_pool(pool):
        return take(12)


def history_has_every_tensor_with_its_frames():
    memory._record_memory_history(stacks="python")
    pool = torch.cuda.MemPool()
    kept = [make_weights(), make_private(pool), take(0.001)]
    take(50)
    snapshot = memory._snapshot()
    found = sorted((block["requested_size"], makers(block)) for block in active_blocks(snapshot))
    entries = [each for each in snapshot["device_traces"][0] if each["action"] in TENSORS]
    # A direct pool's segments lack the driver's rounding.
    lacking = torch.cuda.memory_reserved() - sum(
        each["total_size"] for each in snapshot["segments"]
    )
    assert lacking == 0 or ("PAGEPOOL_CONF" in os.environ and 0 < lacking < 2 * MIB)
    return [found, story(snapshot), list(map(makers, entries)), len(kept)]


def a_snapshot_is_whole_and_opens_in_the_viewer():
    memory._record_memory_history()
    pool, side, kept = torch.cuda.MemPool(), torch.cuda.Stream(), []
    for step in range(4):
        with torch.profiler.record_function("Optimizer.step#SGD.step"):
            kept += [churn()[0], make_private(pool)]
        with torch.cuda.stream(side):
            batch = filled(10 + step, 1)
        batch.record_stream(torch.cuda.current_stream())
        del batch
        torch.cuda.synchronize()
    snapshot = memory._snapshot()
    check_whole(snapshot)
    assert all("empty" in str(block["frames"]) for block in active_blocks(snapshot))
    with open("snapshot.pickle", "wb") as file:
        pickle.dump(snapshot, file)
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "MemoryViz" in _memory_viz.trace_plot(snapshot)
    assert "del " in _memory_viz.trace(snapshot)
    allocations = [size for action, size in story(snapshot) if action == "alloc"]
    live = [block for block in active_blocks(snapshot) if block["state"] == "active_allocated"]
    return [allocations, len(snapshot["external_annotations"]), len(live)]


def segments_have_the_frames_of_their_cause():
    memory._record_memory_history(stacks="python")
    make_weights()
    torch.cuda.empty_cache()
    entries = [e for e in memory._snapshot()["device_traces"][0] if "segment" in e["action"]]
    return sorted({(e["action"].endswith(("unmap", "free")), *makers(e)) for e in entries})


def history_follows_its_arguments():
    take(1)
    found = [torch._C._cuda_isHistoryEnabled()]
    found += [story(memory._snapshot())]
    memory._record_memory_history(max_entries=4, stacks="python")
    for mib in range(20, 30):
        take(mib / 64)
    found += [torch._C._cuda_isHistoryEnabled(), story(memory._snapshot())]
    memory._record_memory_history(None)
    found += [story(memory._snapshot())]

    memory._record_memory_history(context="state", stacks="python")
    weights = make_weights()
    snapshot = memory._snapshot()
    found += [list(map(makers, active_blocks(snapshot))), len(weights)]
    found += [any(entry.get("frames") for entry in snapshot["device_traces"][0])]
    if torch.__version__ >= "2.11":
        memory._record_memory_history(skip_actions=["free_requested"], clear_history=True)
        memory._set_memory_metadata("warm-up")
        take(3)
        entries = memory._snapshot()["device_traces"][0]
        found += [[(e["action"], e["user_metadata"]) for e in entries if e["action"] in TENSORS]]
    return found


def an_observer_can_take_a_snapshot_of_running_out():
    memory._record_memory_history(stacks="python")
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: seen.append(memory._snapshot()))
    limit_to(100)
    kept = take(60)
    failure(lambda: take(60), torch.OutOfMemoryError)
    return [list(map(story, seen)), len(kept)]


def active_bytes_count_what_record_stream_holds():
    side, tensor = torch.cuda.Stream(), take(20)
    with torch.cuda.stream(side):
        copy = take(20)
        # The stand-in's work stays queued until something waits for it.
        torch.cuda._sleep(2_000_000_000)
        copy.copy_(tensor)
    tensor.record_stream(side)
    del tensor
    found = [figure("allocated_bytes.all.current"), figure("active_bytes.all.current")]
    found += [sorted(block["state"] for block in active_blocks(memory._snapshot()))]
    take(12)
    torch.cuda.synchronize()
    take(30)
    found += [figure("active_bytes.all.current"), figure("active_bytes.all.peak")]
    del copy
    clean()
    return [*found, figure("active_bytes.all.current"), figure("requested_bytes.all.current")]


def nccl_is_not_shown_memory_that_moves():
    pool = torch.cuda.MemPool()
    kept = [make_weights(), make_private(pool)]
    [segment] = torch.cuda.memory_snapshot()
    assert IS_POOLED and segment["address"] == kept[1].data_ptr()


def running_out_names_the_lines_that_hold_the_memory():
    limit_to(200)
    few, line = [torch.empty(40 << 20, device="cuda", dtype=torch.uint8) for _ in "ab"], here()
    layer = torch.nn.Embedding(1024, 1024, device="cuda", _weight=torch.empty(1024, 1024)).cuda()
    text = failure(lambda: take(150), torch.OutOfMemoryError)
    assert f'"{__file__}:{line}" holds 80.00 MiB in {len(few)} buffers.' in text, text
    holders = sys.modules["pagepool"].shared_pool().holders()
    assert (holders[1].label, holders[1].bytes) == (f"{__file__}:{line + 1}", layer.weight.nbytes)


def here():
    return sys._getframe(1).f_lineno


if __name__ == "__main__":
    main(globals())
