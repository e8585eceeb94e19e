"""Tensors that go to another process."""

import ctypes
import os
import platform
import struct
from multiprocessing.reduction import ForkingPickler

import torch
import torch.multiprocessing
from support import IS_REAL, churn, clean, failure, figure, filled, main, take, values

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


def a_receiver_without_pagepool_is_told():
    os.environ["PYTHONPATH"] = os.path.dirname(__import__("pagepool").__path__[0])
    with Other() as other:
        assert "pagepool.torch.install() here too" in refusal(other)


def a_receiver_that_may_not_connect_is_told():
    with Other() as other:
        other(forbid_connecting)
        assert "cannot hand the memory over: Operation not permitted" in refusal(other)


def a_sender_that_may_not_listen_tells_the_receiver():
    with Other() as other:
        torch.cuda.init()
        forbid("bind")
        assert "could not share its CUDA tensor: the sender cannot open a socket" in refusal(other)


def chunks_that_cannot_be_exported_still_serve():
    assert not IS_REAL
    with Other() as other:
        assert "cuMemExportToShareableHandle failed" in refusal(other)
        assert values(filled(10, 1)) == [1]


def make_handle(_):
    return filled(4, 1).untyped_storage()._share_cuda_()


def a_handle_that_is_of_no_use_says_why():
    def open_with(handle):
        return failure(lambda: torch.UntypedStorage._new_shared_cuda(0, handle, *rest, False))

    torch.cuda.init()
    with Other() as other:
        _, handle, *rest, _ = other(make_handle)
        mark, version, name, secret, *place = handle.split()
        assert "not one of its own" in open_with(b" ".join([mark, version, name, b"0", *place]))
        assert "damaged" in open_with(handle[:30])
        earlier = [mark, version, name, secret, *place[:-1], b"0"]
        assert "given back" in open_with(b" ".join(earlier))
    assert "the sender has ended" in open_with(handle)


if __name__ == "__main__":
    main(globals())
