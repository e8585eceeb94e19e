"""`torch.cuda.graph`."""

import pytest

import pagepool

pytestmark = pytest.mark.gpu
MIB = 1 << 20


def churn(torch):
    """Would overwrite or unmap any memory that a graph had let go of."""
    for size in (1, 5, 40, 90):
        junk = [torch.full((size * MIB // 4,), -1.0, device="cuda") for _ in range(4)]
    torch.cuda.empty_cache()
    return junk


def test_a_replay_survives_churn_and_the_memory_comes_back(torch):
    values, graph = torch.ones(4 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    side, before = torch.cuda.Stream(), torch.cuda.memory_reserved()
    with torch.cuda.graph(graph):
        result = values + 1
        for _ in range(20):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                doubled = values * 2
            result = result + 1
            torch.cuda.current_stream().wait_stream(side)
            result = result + doubled
            del doubled
    junk = churn(torch)
    values.fill_(3)
    graph.replay()
    assert (result == 4 + 20 * 7).all() and all((each == -1).all() for each in junk)
    del graph, result, junk
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == pagepool.stats().reserved <= before + 2 * MIB


def test_an_older_tensor_that_a_capture_drops_stays_with_the_graph(torch):
    older, graph = torch.ones(10 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = older + 1
        del older
    assert pagepool.stats().kept_for_graphs >= 40 * MIB
    junk = churn(torch)
    graph.replay()
    assert (result == 2).all() and all((each == -1).all() for each in junk)


def test_graphs_of_one_pool_share_memory_only_if_they_share_a_stream(torch):
    pool, streams = torch.cuda.graph_pool_handle(), [torch.cuda.Stream(), torch.cuda.Stream()]
    graphs, addresses = [torch.cuda.CUDAGraph() for _ in range(3)], []
    for graph, stream in zip(graphs, [streams[0], *streams], strict=True):
        with torch.cuda.graph(graph, pool, stream):
            addresses.append(torch.ones(4 * MIB, device="cuda").data_ptr())
    assert addresses[0] == addresses[1] != addresses[2]


def test_a_launch_on_an_unknown_stream_outlasts_its_graph(torch, stall):
    values, graph = torch.ones(16 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values.copy_(values.clone() + 1)
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        stall()
        graph.replay()
    del graph
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    assert (values == 2).all() and pagepool.stats().kept_for_graphs == 0


def test_a_captured_training_step_equals_the_plain_one(torch):
    def train(graphed):
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 8)).cuda()
        inputs = torch.randn(128, 256, device="cuda")
        if graphed:
            # The forward and the backward graph share a pool, and autograd's thread takes part.
            model = torch.cuda.make_graphed_callables(model, (inputs.clone(),))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            loss = model(inputs).square().mean()
            loss.backward()
            optimizer.step()
            churn(torch)
            yield loss.item()

    assert list(train(True)) == pytest.approx(list(train(False)), rel=1e-5)


def test_running_out_takes_the_memory_of_graphs_that_are_gone(torch):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.zeros(100 * MIB, device="cuda")
    del graph
    room = torch.cuda.memory_reserved() + 64 * MIB
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    assert torch.zeros(100 * MIB, device="cuda").sum() == 0
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 1


@pytest.mark.parametrize("other_thread", ["", "fails", "allocates"])
def test_a_failed_capture_leaves_no_scope_open(pagepool_run, other_thread):
    code = f"""
        import threading, pagepool, torch
        values = torch.ones(1 << 22, device="cuda")

        def fail():
            try:
                with torch.cuda.graph(torch.cuda.CUDAGraph()):
                    (values + 1).sum().item()
            except RuntimeError:
                print("failed")

        def on_a_thread(target):
            thread = threading.Thread(target=target)
            thread.start(), thread.join()

        on_a_thread(fail) if "{other_thread}" == "fails" else fail()
        if "{other_thread}" == "allocates":
            on_a_thread(values.clone)
        torch.cuda.empty_cache()
        print(pagepool.stats().open_captures, (values + 1).max().item())
    """
    assert pagepool_run(code).stdout == "failed\n0 2.0\n"
