"""What training and serving code calls, with real kernels."""

import os

import torch
import torch.distributed as dist
from support import IS_POOLED, MIB, churn, clean, figure, main, pool_stats


def graph_trees_train():
    torch.manual_seed(0)
    nn = torch.nn
    first, second = (nn.Sequential(nn.Linear(256, 256), nn.GELU()).cuda() for _ in range(2))

    @torch.compile(mode="reduce-overhead")
    def loss_of(inputs, is_deep):
        hidden = first(inputs)
        # Two graphs with a choice between them make a tree, whose branches need checkpoints.
        torch._dynamo.graph_break()
        return (second(hidden) if is_deep else hidden * 2).square().mean()

    optimizer, losses = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1), []
    for step in range(12):
        torch.compiler.cudagraph_mark_step_begin()
        loss = loss_of(torch.randn(64, 256, device="cuda"), step % 3 == 0)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        del loss
        churn()
    trees = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert trees.debug_checkpointing_counter > 0 and trees.roots
    return [losses, trees.debug_checkpointing_counter]


def a_static_cache_generates():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1000, num_hidden_layers=2, **sizes)).cuda()
    prompt, found = torch.randint(3, 1000, (2, 16), device="cuda"), []
    for _ in range(3):
        tokens = model.generate(
            prompt, min_new_tokens=24, max_new_tokens=24, cache_implementation="static"
        )
        found.append(tokens.tolist())
        churn()
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots
    return found


def join_alone():
    store = dist.FileStore(f"store-{os.getpid()}", 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=torch.device(0))


def symmetric_memory_is_made():
    import torch.distributed._symmetric_memory as symmetric

    join_alone()
    tensor = symmetric.empty(MIB, device="cuda").fill_(3)
    buffer = symmetric.rendezvous(tensor, dist.group.WORLD).get_buffer(0, (MIB,), torch.float32)
    churn()
    found = buffer.sum().item()
    dist.destroy_process_group()
    return found


def nccl_registers_a_pool_and_is_captured():
    join_alone()
    backend = dist.group.WORLD._get_backend(torch.device(0))
    # PyTorch offers NCCL's allocator only on devices that can multicast.
    has_own = backend.supports_tensor_alloc(torch.device(0))
    pool = torch.cuda.MemPool(backend.mem_allocator if has_own else None)
    with torch.cuda.use_mem_pool(pool):
        inside = torch.ones(MIB, device="cuda")
    backend.register_mem_pool(pool)
    ordinary, gathered = torch.ones(8 * MIB, device="cuda"), torch.zeros(8 * MIB, device="cuda")
    dist.all_reduce(inside)
    dist.all_gather_into_tensor(gathered, ordinary)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_gather_into_tensor(gathered, ordinary)
    churn()
    ordinary.fill_(2)
    graph.replay()
    found = [inside.sum().item(), gathered.sum().item()]
    del graph
    backend.deregister_mem_pool(pool)
    dist.destroy_process_group()
    return found


def a_graph_outlasts_the_workspaces_of_cublas():
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    # So long and thin that cuBLAS splits the sum, and keeps the parts in its workspace.
    left = torch.ones(64, 1 << 18, device="cuda", dtype=torch.bfloat16) / 512
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        left @ left.T
    with torch.cuda.graph(graph, stream=stream):
        product = left @ left.T
    before = figure("allocated_bytes.all.current")
    torch._C._cuda_clearCublasWorkspaces()
    freed = before - figure("allocated_bytes.all.current")
    assert IS_POOLED and 0 < pool_stats().kept_for_graphs <= freed * MIB
    junk = churn()
    graph.replay()
    assert (product == 1).all() and all((each == 99).all() for each in junk)
    del graph, product
    clean()
    assert pool_stats().kept_for_graphs == 0


if __name__ == "__main__":
    main(globals())
