"""Tensors that go to another process."""

import ctypes
import mmap
import os
import pickle
import platform
import random
import signal
import struct
import subprocess
import sys
import time
from multiprocessing.reduction import ForkingPickler

import torch
import torch.multiprocessing
from support import IS_REAL, churn, clean, driver, failure, figure, filled, main, take, values
from torch.multiprocessing import reductions

SPAWN = torch.multiprocessing.get_context("spawn")


def obey(connection):
    """Calls each function that it is sent with the tensors that it has been sent."""
    held = []
    while (message := receive(connection)) is not None:
        if callable(message):
            connection.send(message(held))
        else:
            held += message
            connection.send(len(held))
        del message


def receive(connection):
    while True:
        try:
            return connection.recv()
        except RuntimeError as error:
            connection.send(str(error))


class Other:
    def __init__(self):
        self.connection, theirs = SPAWN.Pipe()
        self.process = SPAWN.Process(target=obey, args=[theirs], daemon=True)
        self.process.start()

    def __call__(self, message):
        self.connection.send(message)
        assert self.connection.poll(120), "it hangs"
        return self.connection.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.send(None)
        self.process.join()


def read(held):
    return [values(tensor) for tensor in held]


def overwrite(held):
    for tensor in held:
        tensor.copy_(torch.full(tensor.shape, 8, dtype=torch.uint8))
    torch.cuda.synchronize()


def open_files(_=None):
    return len(os.listdir("/proc/self/fd"))


def forbid(call):
    """Has the kernel refuse a call on sockets from now on, as a sandbox would."""
    number = {"x86_64": {"connect": 42, "bind": 49}, "aarch64": {"connect": 203, "bind": 200}}
    number = number[platform.machine()][call]
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program, libc = struct.pack("HP", len(rules), ctypes.addressof(code)), ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == 0 and libc.prctl(22, 2, program, 0, 0) == 0


def forbid_connecting(_):
    torch.cuda.init()
    forbid("connect")


def a_tensor_is_valid_while_either_side_has_it():
    with Other() as other:
        tensors = [filled(0.25, 1), filled(3, 2), filled(150, 3), filled(0.25, 4)[100:]]
        found = [other(tensors)]
        del tensors
        junk = churn()
        found += [other(read), figure("allocated_bytes.all.current") > 150 + 40]
        del junk
        other(list.clear)
        torch.cuda.ipc_collect()
        clean()
        return [*found, figure("allocated_bytes.all.current"), figure("reserved_bytes.all.current")]


def writes_cross_over():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        inside = filled(3, 1)
    tensors = [filled(0.25, 1), filled(150, 1), inside, torch.nn.Parameter(filled(1, 1), False)]
    with Other() as other:
        other(tensors), other(overwrite)
        found, junk = read(tensors), churn()
        for tensor in tensors:
            tensor.fill_(9)
        torch.cuda.synchronize()
        found += [other(read), read(junk)]
        other(list.clear)
    return found


def read_queue(queue, answers):
    answers.put(values(queue.get()))


def a_queue_carries_a_tensor():
    queue, answers = SPAWN.Queue(), SPAWN.Queue()
    process = SPAWN.Process(target=read_queue, args=[queue, answers])
    process.start()
    queue.put(filled(10, 6))
    found = answers.get(timeout=120)
    process.join()
    queue.close(), queue.join_thread()
    # PyTorch would otherwise do this after the driver has shut down, which the stand-in forbids.
    torch.cuda.ipc_collect()
    return found


def sent_tensors_come_back_unasked():
    with Other() as other:
        kept = filled(40, 1)
        other([filled(100, 1)]), other(list.clear)
        more = [take(30), take(30)]
        return [figure("allocated_bytes.all.current"), len(more), len(kept)]


def a_new_tensor_at_an_old_address_is_not_the_old_one():
    with Other() as first, Other() as second:
        tensor = filled(30, 1)
        # PyTorch counts one receiver for each pickle, so the first to drop it frees the memory.
        message, address = ForkingPickler.dumps([tensor]), tensor.data_ptr()
        for other in (first, second):
            other.connection.send_bytes(message), other.connection.recv()
        first(list.clear)
        del tensor
        clean()
        tensor = filled(30, 2)
        assert tensor.data_ptr() == address
        second([tensor])
        assert second(read)[1] == [2]
        second(list.clear)


def many_tensors_need_few_files():
    with Other() as other:
        other([filled(1, 0)]), other(list.clear)
        before = open_files(), other(open_files)
        tensors = [filled(0.01 if number % 4 else 2, number % 200) for number in range(400)]
        other(tensors)
        assert other(read) == read(tensors)
        assert open_files() <= before[0] + 8 and other(open_files) <= before[1] + 8
        other(list.clear)


def refusal(other):
    """Why it could not receive a tensor, whose memory has to come back all the same."""
    message = other([filled(10, 1)])
    torch.cuda.ipc_collect()
    assert figure("allocated_bytes.all.current") == 0
    return message


RECEIVER = """
import pickle, sys
routes = []
for route in pickle.load(sys.stdin.buffer):
    try:
        routes.append(pickle.loads(route))
    except LookupError as error:
        print(error)
import torch
if routes:
    whole, (rebuild, arguments), shared = routes
    storage = torch.UntypedStorage._new_shared_cuda(*shared)
    tensors = [whole, rebuild(*arguments), torch.empty(0, dtype=torch.uint8, device="cuda")]
    print([int(tensor.cpu()[-1]) for tensor in [*tensors[:2], tensors[2].set_(storage)]])
    del whole, storage, tensors, routes
print(torch.cuda.get_allocator_backend())
"""


def send_by_every_route():
    return [
        bytes(ForkingPickler.dumps(filled(40, 1))),
        pickle.dumps(reductions.reduce_tensor(filled(40, 2))),
        pickle.dumps(filled(40, 3).untyped_storage()._share_cuda_()),
    ]


def received(routes, **variables):
    """What a process prints that first imports PyTorch as it unpickles a tensor."""
    result = subprocess.run(
        [sys.executable, "-c", RECEIVER],
        input=pickle.dumps(routes),
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        check=True,
    )
    return result.stdout.decode().splitlines()


def a_receiver_may_first_import_torch_as_it_unpickles():
    assert received(send_by_every_route()) == ["[1, 2, 3]", "pagepool"]
    torch.cuda.ipc_collect()


def a_receiver_is_told_to_install_the_package_and_may_keep_its_allocator():
    routes = send_by_every_route()
    *errors, _ = received(routes, PYTHONPATH="", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert len(errors) == 3 and all("pip install pagepool" in error for error in errors)
    home = os.path.dirname(sys.modules["pagepool"].__path__[0])
    assert received(routes, PYTHONPATH=home) == ["[1, 2, 3]", "native"]
    torch.cuda.ipc_collect()
    assert figure("allocated_bytes.all.current") == 0


def a_handle_passes_a_restricted_unpickler():
    class Restricted(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.startswith("torch") or (module, name) == ("builtins", "bytes"), name
            return super().find_class(module, name)

    with open("handle", "w+b") as file:
        pickle.dump(sent := reductions.reduce_tensor(filled(1, 1)), file), file.seek(0)
        assert Restricted(file).load() == sent
    torch.save(sent[1][6:10], "handle")
    assert torch.load("handle", weights_only=True) == sent[1][6:10]
    torch.UntypedStorage._release_ipc_counter_cuda(*sent[1][11:13])
    del sent
    torch.cuda.ipc_collect()


def transport_libraries_see_plain_allocations_that_last():
    """Gives how many addresses have changed their ids, with no `empty_cache`."""
    chance, live, first, changed = random.Random(1), [filled(512, 0)], {}, set()
    at, start, size = ctypes.c_uint64(live[0].data_ptr()), ctypes.c_uint64(), ctypes.c_uint64()
    driver("cuMemGetAddressRange_v2", ctypes.byref(start), ctypes.byref(size), at)
    assert start.value + size.value >= at.value + live[0].nbytes
    driver("cuIpcGetMemHandle", ctypes.create_string_buffer(64), start)
    driver("cuPointerSetAttribute", ctypes.byref(ctypes.c_uint(1)), 6, at)
    for _ in range(400):
        if len(live) == 8:
            del live[chance.randrange(8)]
        live.append(take(chance.randint(4, 96)))
        address, step = live[-1].data_ptr(), 2 << 20
        for place in range(address + -address % step, address + live[-1].nbytes, step):
            driver("cuPointerGetAttribute", ctypes.byref(size), 7, ctypes.c_uint64(place))
            if first.setdefault(place, size.value) != size.value:
                changed.add(place)
    return len(changed)


def free_mib(_=None):
    return torch.cuda.mem_get_info()[0] >> 20


def wait_until_given_back(leaving=0):
    end = time.monotonic() + 30
    while torch.cuda.ipc_collect() or figure("allocated_bytes.all.current") > leaving:
        assert time.monotonic() < end, "the sender still has it"
        time.sleep(0.01)


def a_killed_receivers_tensors_come_back():
    other = Other()
    other([filled(100, 1), filled(0.25, 2)])
    torch.cuda.ipc_collect()
    assert figure("allocated_bytes.all.current") > 100
    other.process.kill()
    wait_until_given_back()
    clean()
    assert figure("reserved_bytes.all.current") == 0


def giving_back_removes_no_file_that_pytorch_is_removing():
    other, shared = Other(), filled(1, 1).untyped_storage()._share_cuda_()
    other([filled(1, 2)])
    with open(f"/dev/shm{shared[4].decode()}", "r+b") as file, mmap.mmap(file.fileno(), 0) as head:
        # The file's count of its users, as it is just before the last of them removes it.
        users, head[0] = head[0], 0
        other.process.kill()
        wait_until_given_back(leaving=1)
        assert os.path.exists(file.name) and head[0] == 0
        head[0] = users
    torch.UntypedStorage._release_ipc_counter_cuda(*shared[4:6])
    wait_until_given_back()


def imported_chunks(_):
    return ctypes.CDLL("libcuda.so.1").stand_in_count(b"import")


def chunks_are_imported_once_and_go_with_the_senders_cache():
    assert not IS_REAL
    with Other() as other:
        before, counts = other(free_mib), []
        for value, mib in enumerate([120, 120, 50, 119]):
            other([filled(mib, value)])
            assert other(read) == [[value]]
            counts.append(other(imported_chunks)), other(list.clear)
            torch.cuda.ipc_collect()
        assert len(set(counts)) == 1 and other(free_mib) <= before - 120
        clean()
        assert other(free_mib) == before
        assert sys.modules["pagepool"].stats().registered == 0


def drop_while_a_side_stream_reads(held):
    """Gives whether the drop has come back before the stream's work was done."""
    tensor, side = held.pop(), torch.cuda.Stream()
    held.append(torch.zeros_like(tensor))
    held[0].copy_(tensor), torch.cuda._sleep(1), torch.cuda.synchronize()
    with torch.cuda.stream(side):
        driver("cuLaunchHostFunc", ctypes.c_void_p(side.cuda_stream), SLEEP, ctypes.c_void_p(3))
        held[0].copy_(tensor)
    del tensor
    return not side.query()


SLEEP = ctypes.cast(ctypes.CDLL(None).sleep, ctypes.c_void_p)


def a_drop_waits_for_no_other_stream_but_the_sender_does():
    assert IS_REAL
    with Other() as other:
        other([filled(100, 1)])
        assert other(drop_while_a_side_stream_reads)
        torch.cuda.ipc_collect()
        assert figure("allocated_bytes.all.current") == 100
        wait_until_given_back()
        filled(100, 2)
        assert other(read) == [[1]]


def send_unfinished(connection, seconds):
    tensor = filled(8, 1)
    driver("cuLaunchHostFunc", None, SLEEP, ctypes.c_void_p(100))
    connection.send_bytes(ForkingPickler.dumps(tensor))
    time.sleep(seconds)
    os.kill(os.getpid(), signal.SIGKILL)


def a_sender_that_is_killed_before_its_work_is_done_hangs_no_stream():
    assert IS_REAL
    (ours, theirs), _ = SPAWN.Pipe(), filled(1, 1)
    for is_during_the_wait in [True, False]:
        sender = SPAWN.Process(target=send_unfinished, args=[theirs, 0.5 * is_during_the_wait])
        sender.start()
        sender.join(0 if is_during_the_wait else None)
        assert "the sender has ended" in failure(ours.recv)
        assert values(filled(1, 2)) == [2]


def keep_writing(held):
    for _ in range(500):
        torch.cuda._sleep(10_000_000), held[0].fill_(8)


def a_killed_receiver_writes_into_no_later_tensor():
    assert IS_REAL
    other, first = Other(), filled(100, 1)
    address = first.data_ptr()
    other([first]), other(keep_writing)
    del first
    other.process.kill()
    wait_until_given_back()
    later = filled(100, 2)
    other.process.join()
    assert (later.data_ptr(), values(later)) == (address, [2])


def over_the_fabric_a_receiver_needs_no_socket():
    assert not IS_REAL
    tensor = filled(3, 1), filled(70, 2)
    _, handle, *rest, _ = tensor[1].untyped_storage()._share_cuda_()
    elsewhere = handle[:14] + bytes(16) + handle[30:]
    storage = torch.UntypedStorage._new_shared_cuda(0, elsewhere, *rest, False)
    assert values(take(0).set_(storage)) == [2]
    del storage, tensor
    torch.cuda.ipc_collect()


def a_receiver_that_may_not_connect_is_told():
    with Other() as other:
        other(forbid_connecting)
        assert "cannot hand the memory over: Operation not permitted" in refusal(other)


def a_sender_that_may_not_listen_tells_the_receiver():
    with Other() as other:
        torch.cuda.init()
        forbid("bind")
        assert "cannot receive a CUDA tensor: the sender cannot open a socket" in refusal(other)


def chunks_that_cannot_be_exported_still_serve():
    assert not IS_REAL
    with Other() as other:
        assert "cuMemExportToShareableHandle failed" in refusal(other)
        assert values(filled(10, 1)) == [1]


def make_handle(held):
    held.append(filled(4, 1))
    return held[-1].untyped_storage()._share_cuda_()


def collect(held):
    held.clear()
    torch.cuda.ipc_collect()


def a_handle_that_is_of_no_use_says_why():
    def open_with(handle):
        return failure(lambda: torch.UntypedStorage._new_shared_cuda(0, handle, *rest, False))

    torch.cuda.init()
    with Other() as other:
        _, handle, *rest, _ = other(make_handle)
        assert "not its own" in open_with(handle[:30] + bytes(16) + handle[46:])
        # That failure has counted as the receiver's drop, and PyTorch counts only one.
        rest[2] = b""
        assert "damaged" in open_with(handle[:30])
        other(collect)
        assert "has been freed" in open_with(handle)
    assert "the sender has ended" in open_with(handle)


if __name__ == "__main__":
    main(globals())
