"""Regions and `memory_saver`. PyTorch has no such thing, so these run under pagepool alone."""

import os
import threading
import warnings

import torch
import torch.multiprocessing as mp
from support import IS_REAL, MIB, churn, clean, failure, figure, filled, main, take, values

import pagepool

STATE = "pagepool: optimizer state"


def live(name):
    return pagepool.stats().regions[name].live / MIB


def capture(graph, source, **options):
    """A graph that copies through scratch memory of its own. It gives the output."""
    with torch.cuda.graph(graph, **options):
        return take(30).copy_(take(30).copy_(source))


def replay(graph):
    if IS_REAL:
        graph.replay()


def a_region_is_paused_and_resumed():
    outside = filled(10, 1)
    with pagepool.region("model"):
        inside = [filled(mib, 2) for mib in (0.01, 0.5, 50)]
        with pagepool.region("cache", discard=True):
            cache = filled(40, 3)
        thread = threading.Thread(target=lambda: inside.append(filled(1, 2)))
        thread.start(), thread.join()
    assert (round(live("model"), 2), live("cache")) == (50.51, 40)
    clean()
    before = figure("reserved_bytes.all.current")
    pagepool.pause("model", "cache", "model")
    assert before - figure("reserved_bytes.all.current") >= 90
    assert 50 < pagepool.stats().backups / MIB <= 52 and values(outside) == [1]
    with pagepool.region("model"):
        assert 'region "model" is paused' in failure(lambda: take(1))
    assert "no region 'modle'" in failure(lambda: pagepool.resume("modle"), ValueError)
    torch.cuda.memory_snapshot()
    del inside[1]
    junk = churn()
    pagepool.resume()
    assert [values(each) for each in [*inside, cache.copy_(filled(40, 4))]] == [[2]] * 3 + [[4]]
    assert pagepool.stats().backups == 0 and all(values(each) == [99] for each in junk)


def a_pause_covers_the_private_pools_that_were_begun_in_its_region():
    graph = torch.cuda.CUDAGraph()
    with pagepool.region("model"):
        source, pool = filled(30, 1), torch.cuda.MemPool()
        output = capture(graph, source)
        with torch.cuda.use_mem_pool(pool):
            kept = filled(20, 5)
            take(0.1)
    reserved = figure("reserved_bytes.all.current")
    assert live("model") == 112 and reserved * MIB == pagepool.stats().reserved
    segments = sorted((it["address"], it["total_size"]) for it in torch.cuda.memory_snapshot())
    assert sum(size for _, size in segments) == reserved * MIB

    pagepool.pause("model")
    assert figure("reserved_bytes.all.current") <= 4
    assert min(figure(f"reserved_bytes.{kind}_pool.current") for kind in ("small", "large")) >= 0
    with torch.cuda.use_mem_pool(pool):
        assert "is paused" in failure(lambda: take(1))
    pagepool.resume("model")
    source.copy_(filled(30, 7))
    replay(graph)
    assert values(kept) == [5] and (values(output) == [7] or not IS_REAL)
    del graph, output, kept, pool, source
    clean()
    assert figure("reserved_bytes.all.current") == pagepool.stats().reserved / MIB <= 2


def memory_that_a_pause_cannot_cover_is_warned_of():
    graph, source = torch.cuda.CUDAGraph(), filled(30, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch.cuda.graph(graph), pagepool.region("late"):
            output = take(30).copy_(source)
            assert "graph capture" in failure(pagepool.pause, pagepool.Error)
        pagepool.pause()
    assert pagepool.stats().reserved <= 2 * MIB
    pagepool.resume()
    messages = " ".join(str(each.message) for each in caught)
    assert "not in the current pagepool region" in messages and "30 MiB stay on" in messages
    assert values(source) == [1] and output.numel() == 30 * MIB


def memory_saver_has_the_calls_of_the_original():
    from pagepool.torch import memory_saver

    graph = torch.cuda.CUDAGraph()
    with memory_saver.region(tag="weights", enable_cpu_backup=True):
        weights = filled(30, 1)
        with memory_saver.disable():
            exempt = filled(4, 2)
    with memory_saver.region(tag="weights"), memory_saver.region():
        cache, pool = take(40), torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool), memory_saver.region("more", enable_cpu_backup=True):
            assert "which discards them" in failure(lambda: take(1))
    with memory_saver.cuda_graph(graph, tag="graphs"):
        output = take(30).copy_(weights)
    memory_saver.pause("no such tag")
    memory_saver.pause("graphs")
    assert pagepool.stats().paused == 30 * MIB
    memory_saver.retain_cpu_backup = True
    memory_saver.pause()
    assert pagepool.stats().paused >= 100 * MIB and values(exempt) == values(filled(1, 2))
    memory_saver.resume("weights")
    assert values(weights) == [1] and pagepool.stats().backups == 30 * MIB
    memory_saver.resume()
    replay(graph)
    assert values(cache.copy_(filled(40, 3))) == [3] and (values(output) == [1] or not IS_REAL)


def memory_saver_can_cover_the_whole_process():
    from pagepool.torch import memory_saver

    graph, weights = torch.cuda.CUDAGraph(), filled(30, 1)
    output = capture(graph, weights)
    memory_saver.pause()
    assert figure("reserved_bytes.all.current") <= 2
    with memory_saver.disable():
        assert values(filled(10, 2)) == [2]
    with memory_saver.cuda_graph(torch.cuda.CUDAGraph(), tag="late"):
        take(1)
    memory_saver.resume()
    replay(graph)
    assert values(weights) == [1] and (values(output) == [1] or not IS_REAL)


def borrow(inbox, outbox):
    while inbox.get() == "take":
        tensor = inbox.get()
        outbox.put(values(tensor))
        inbox.get()
        del tensor
        outbox.put("dropped")


def a_tensor_that_another_process_has_open_is_not_paused():
    spawn = mp.get_context("spawn")
    inbox, outbox = spawn.Queue(), spawn.Queue()
    spawn.Process(target=borrow, args=(inbox, outbox), daemon=True).start()
    with pagepool.region("model"):
        weights = take(40)
    for value in (1, 2):
        weights.copy_(filled(40, value))
        inbox.put("take"), inbox.put(weights)
        assert outbox.get(timeout=300) == [value]
        refusal = failure(lambda: pagepool.pause("model"), pagepool.Error)
        assert "another process has it open" in refusal
        inbox.put("drop"), outbox.get(timeout=60)
        pagepool.pause("model")
        pagepool.resume("model")
    inbox.put("end")


class Copying(torch.optim.Optimizer):
    """It has state, and needs no kernel."""

    def step(self, closure=None):
        if closure:
            closure()
        for parameter in self.param_groups[0]["params"]:
            if not self.state[parameter]:
                self.state[parameter]["sum"] = filled(20, 6)
        take(2)


def an_optimisers_state_goes_to_the_host_in_place_of_activations():
    parameters = [torch.empty(100, device="cuda", requires_grad=True) for _ in range(5)]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    optimizer, made = Copying(parameters, {}), []
    optimizer.step(lambda: made.append(take(2)))
    assert live(STATE) == 100

    def spills_of_a_step():
        before = pagepool.stats().spills
        take(140)
        optimizer.step()
        return pagepool.stats().spills - before

    assert [spills_of_a_step() > 0 for _ in range(4)] == [True, False, False, False]
    assert pagepool.stats().regions[STATE].spilled > 40 * MIB
    assert all(values(state["sum"]) == [6] for state in optimizer.state.values())
    pagepool.pause("")
    assert pagepool.stats().regions[STATE].is_paused
    pagepool.resume("")

    # Of a checkpoint on the device, what nothing else refers to is cold from the next step on.
    saved = optimizer.state_dict()
    saved["state"] = {key: {"sum": torch.empty(MIB, device="cuda")} for key in saved["state"]}
    kept, view = saved["state"][0]["sum"], saved["state"][1]["sum"][:]
    optimizer.load_state_dict(saved)
    del saved
    optimizer.step()
    assert live(STATE) == 12 and optimizer.state[parameters[0]]["sum"] is kept
    assert optimizer.state[parameters[1]]["sum"].data_ptr() == view.data_ptr()


def unusual_optimisers_work_under_spill():
    class Unusual(torch.optim.Optimizer):
        __hash__ = None

        def step(self, model):
            model.zero_grad()
            for parameter in model.parameters():
                self.state[parameter] = torch.zeros_like(parameter)

    take(1)
    model = torch.nn.Linear(2, 2)
    optimizer = Unusual(model.parameters(), {})

    def train():
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step(model)
        return model.weight.grad is None

    assert train()
    if (child := os.fork()) == 0:
        [optimizer.step(model) for _ in range(3)]
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def models_that_take_turns_share_no_workspace_or_seed():
    def make(name):
        graph = torch.cuda.CUDAGraph()
        with pagepool.region(name):
            layer, rows = torch.nn.Linear(4096, 64, device="cuda"), torch.ones(8, 4096).cuda()
            expected = layer(rows).detach().cpu()
            with torch.cuda.graph(graph), torch.no_grad():
                output = layer(rows) + 0 * torch.rand(8, 64, device="cuda")
        pagepool.pause(name)
        return name, graph, layer, rows, output, expected

    for name, graph, layer, rows, output, expected in [make("a"), make("b")] * 2:
        pagepool.resume(name)
        graph.replay()
        torch.testing.assert_close([output.cpu(), layer(rows).cpu()], [expected] * 2)
        pagepool.pause(name)


def graph_trees_are_paused_with_their_region():
    with pagepool.region("model"), torch.no_grad():
        layer, rows = torch.nn.Linear(2048, 2048, device="cuda"), torch.ones(512, 2048).cuda()
        compiled = torch.compile(lambda x: layer(layer(x).relu()), mode="reduce-overhead")
        expected = [compiled(rows).cpu() for _ in range(3)][-1]
        pagepool.pause("model")
        assert figure("reserved_bytes.all.current") <= 4
        pagepool.resume("model")
        assert torch.equal(compiled(rows).cpu(), expected)


if __name__ == "__main__":
    main(globals())
