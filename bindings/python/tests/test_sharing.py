"""Buffers as other libraries see them, and as other processes open them by the driver's calls.

The tests with another user need root. On a GPU these tests need the card to themselves, so give
pytest no `-n`.
"""

import contextlib
import os
import random
import signal
import socket
import struct

import pytest
from processes import BUFFER_ID, MIB, RANGE_SIZE, RANGE_START, ask, connect, socket_of

NEW_PID_NAMESPACE = 0x20000000
HELLO, OPEN, FETCH = 1, 2, 3
# The driver takes and gives back a little for its own tables.
SLACK_MIB = 24


def test_a_buffer_looks_like_a_plain_allocation(start):
    process = start()
    process("filled(3, 0)")
    start_of, size = process("filled(300, 1)"), 300 * MIB
    ids = set()
    for at in [start_of, start_of + size // 2, start_of + size - 1]:
        assert process(f"address_range({at})") == (start_of, size)
        asked = f"[attribute({at}, which) for which in [{RANGE_START}, {RANGE_SIZE}, 10, 14, 1]]"
        assert process(asked) == [start_of, size, 1, 0, process("output('cuCtxGetCurrent')")]
        ids.add(process(f"attribute({at}, {BUFFER_ID})"))
    assert len(ids) == 1 and ids != {process(f"attribute(filled(1, 0), {BUFFER_ID})")}
    process(f"call('cuPointerSetAttribute', byref(ctypes.c_uint(1)), 6, c_uint64({start_of}))")
    assert process(f"attribute({start_of}, 6)") == 1
    with pytest.raises(RuntimeError, match="status 1 "):
        process(f"output('cuMemRetainAllocationHandle', c_uint64({start_of}))")


def test_asking_what_kind_of_memory_it_is_registers_nothing(start):
    process = start()
    address = process("filled(8, 1)")
    process(f"[attribute({address}, which) for which in [1, 2, 3, 8, 9]]")
    assert process("pool().stats().registered") == 0
    process(f"address_range({address})")
    assert process("pool().stats().registered") == 8 * MIB


def test_no_address_changes_its_id(start):
    process, chance, live, first = start(), random.Random(1), [], {}
    for _ in range(400):
        if len(live) == 8:
            process(f"pool().free({live.pop(chance.randrange(8))})")
        size = chance.randint(2, 24) * MIB
        live.append(process(f"pool().allocate({size})"))
        places = range(live[-1] + -live[-1] % (2 * MIB), live[-1] + size, 2 * MIB)
        found = process(f"[attribute(at, {BUFFER_ID}) for at in {places}]")
        assert all(first.setdefault(at, id) == id for at, id in zip(places, found, strict=True))
    assert process("pool().stats().chunk_moves, pool().stats().driver_frees") == (0, 0)


def test_writes_cross_over_and_the_receiver_sees_one_allocation(start):
    sender, receiver = start(), start()
    sender("filled(3, 0)")
    address = sender("filled(150, 1)")
    opened = receiver(f"open_handle({sender(f'handle_of({address + 99})')})")
    assert receiver(f"values({opened}, 150), address_range({opened + 149 * MIB})") == (
        [1],
        (opened, 150 * MIB),
    )
    receiver(f"fill({opened}, 150, 2)")
    assert sender(f"values({address}, 150)") == [2]


def limit_files(process, spare):
    most = process("len(os.listdir('/proc/self/fd'))") + spare
    process(f"resource.setrlimit(resource.RLIMIT_NOFILE, ({most}, 1024))")


def test_a_hand_over_takes_few_files_and_a_second_one_none(start):
    sender, receiver = start(PAGEPOOL_CONF="chunk_size=2MiB"), start()
    for process in (sender, receiver):
        process("values(filled(40, 3), 40)"), limit_files(process, 32)
    handle = sender("handle_of(filled(400, 4))")
    first = receiver(f"open_handle({handle})")
    receiver(f"close({first})")
    limit_files(receiver, -1)
    assert receiver(f"open_handle({handle})") == first
    receiver("resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))")
    assert receiver(f"values({first}, 400)") == [4]


@pytest.mark.parametrize("ending", ["the sender trims", "the sender is killed", "both trim"])
def test_what_a_receiver_keeps_mapped_comes_back(start, ending, eventually):
    sender, receiver = start(), start()
    sender("pool()"), receiver("pool()")
    assert receiver(f"opens({sender('handle_of(small := filled(1, 0))')})")
    before = receiver("free_mib()")
    assert receiver(f"opens({sender('handle_of(buffer := filled(200, 1))')})")
    assert receiver("free_mib()") <= before - 200
    if ending == "the sender is killed":
        sender.kill()
        return eventually(lambda: receiver("free_mib()") >= before - SLACK_MIB)
    if ending == "both trim":
        receiver("pool().trim()")
        os.kill(receiver.pid, signal.SIGSTOP)
    assert sender("pool().free(buffer), pool().trim(), free_mib()")[2] >= before - SLACK_MIB


def test_a_stopped_receiver_holds_a_sender_up_once_and_gives_back_later(start, eventually):
    sender, receiver = start(), start()
    assert receiver(f"opens({sender('handle_of(buffer := filled(200, 1))')})")
    os.kill(receiver.pid, signal.SIGSTOP)
    held = sender("pool().free(buffer), pool().trim(), free_mib()")[2]
    os.kill(receiver.pid, signal.SIGCONT)
    eventually(lambda: sender("free_mib()") >= held + 200 - SLACK_MIB)


def test_an_open_buffer_outlasts_its_sender_and_its_address_being_used_again(start):
    sender, receiver = start(), start()
    address = sender("filled(30, 1)")
    old = receiver(f"open_handle({sender(f'handle_of({address})')})")
    assert sender(f"pool().free({address}), pool().trim(), filled(30, 2)")[2] == address
    new = receiver(f"open_handle({sender(f'handle_of({address})')})")
    sender.kill()
    assert receiver(f"values({old}, 30), values({new}, 30), close({old})") == ([1], [2], None)


def test_a_reset_closes_what_the_context_had_opened(start):
    sender, receiver = start(), start()
    opened = receiver(f"open_handle({sender('handle_of(buffer := filled(200, 1))')})")
    receiver("call('cuDevicePrimaryCtxReset_v2', 0), driver.cache_clear(), pool().trim()")
    with pytest.raises(RuntimeError, match="cuMemGetAddressRange"):
        receiver(f"address_range({opened})")


# The real driver does not start in a new namespace that has the old one's /proc.
@pytest.mark.parametrize("start", ["stand-in"], indirect=True)
def test_two_containers_share_a_buffer_without_seeing_each_others_pids(start):
    sender, receiver = start(), start()
    # Each goes on as its own child, in a new namespace.
    for process in (sender, receiver):
        if process(f"ctypes.CDLL(None).unshare({NEW_PID_NAMESPACE})") != 0:
            pytest.skip("this system gives no new namespace")
        process("os.fork() and os._exit(os.wait()[1])")
    assert receiver(f"values(open_handle({sender('handle_of(filled(4, 1))')}), 4)") == [1]


def test_a_forked_child_does_not_hide_that_its_sender_has_ended(start, eventually):
    sender, receiver, late = start(), start(), start()
    handle = sender("handle_of(filled(100, 1))")
    opened = receiver(f"open_handle({handle})")
    receiver(f"close({opened})")
    child = sender("os.fork() or (os.closerange(0, 3), select.select([], [], [], 50), os._exit(0))")
    sender.kill()
    eventually(
        lambda: receiver(
            f"driver().cuMemGetAddressRange_v2(*[byref(c_uint64())] * 2, c_uint64({opened}))"
        )
    )
    assert not late(f"opens({handle})")
    os.kill(child, signal.SIGKILL)


def test_a_forged_or_stale_handle_is_refused(start):
    sender, receiver = start(), start()
    handle = sender("handle_of(buffer := filled(4, 1))")
    assert receiver(f"opens({handle})")
    for index in range(64):
        forged = handle[:index] + bytes([handle[index] ^ 1]) + handle[index + 1 :]
        assert not receiver(f"opens({forged})"), index
    sender("pool().free(buffer), pool().trim(), filled(4, 2)")
    assert not receiver(f"opens({handle})")


def test_a_handle_opens_only_its_own_chunks(start):
    sender = start(PAGEPOOL_CONF="chunk_size=2MiB")
    below, shared, above = sender("filled(8, 1), filled(8, 2), filled(8, 3)")
    handle = sender(f"handle_of({shared})")
    with connect(socket_of(handle)) as connection:
        assert ask(connection, HELLO, handle) == ((), 1)
        (*buffer, _), _ = ask(connection, OPEN, handle)
        assert buffer[:2] == [shared, shared + 8 * MIB]
        own, files = ask(connection, FETCH, handle, shared, 99)
        assert files == 4
        for address in [0, below, above, above + 2 * MIB, 2**64 - 1]:
            assert set(ask(connection, FETCH, handle, address, 99)[0]) <= set(own)
        assert ask(connection, FETCH, bytes(64), shared, 1)[1] == 0


def test_strangers_and_garbage_take_no_thread_and_keep_no_receiver_out(start):
    sender, receiver, chance = start(), start(), random.Random(2)
    handle = sender("handle_of(filled(4, 1))")
    count = "len(os.listdir('/proc/self/task')), len(os.listdir('/proc/self/fd'))"
    threads, files = sender(count)
    silent = [connect(socket_of(handle)) for _ in range(200)]
    assert receiver(f"opens({handle})")
    # The strangers, the receiver's two sockets, and two chunks' files that it may be yet to close.
    threads_now, files_now = sender(count)
    assert threads_now <= threads + 1 and files_now <= files + 32 + 2 + 2
    for round in range(600):
        with connect(socket_of(handle)) as connection, contextlib.suppress(ConnectionError):
            if round % 2:
                ask(connection, HELLO, handle)
            request = bytearray(struct.pack("<Q16s80x", chance.randrange(7), handle[30:46]))
            for _ in range(chance.randrange(4)):
                request[chance.randrange(len(request))] = chance.randrange(256)
            connection.sendall(request[: chance.choice([104, 104, chance.randrange(104)])])
    assert receiver(f"values(open_handle({handle}), 4)") == [1]
    for connection in silent:
        connection.close()


def test_receivers_are_bounded_and_their_seats_come_free(start, eventually):
    sender, receiver = start(), start()
    handle, seated = sender("handle_of(filled(4, 1))"), []
    for _ in range(129):
        seated.append(connect(socket_of(handle)))
        answer, _ = ask(seated[-1], HELLO, handle)
    assert "128 receivers" in answer and not receiver(f"opens({handle})")
    for connection in seated:
        connection.close()
    eventually(lambda: receiver(f"opens({handle})"))


def test_neither_end_deals_with_another_user(start, as_another_user):
    sender, receiver, stranger = start(), start(), start()
    handle = sender("handle_of(filled(4, 1))")
    stranger(as_another_user)
    refusal = stranger(f"connect({socket_of(handle)!r}).recv(99)")
    assert b"another user" in refusal

    # It takes the name of a sender that has ended, and must not be told the token.
    sender.kill()
    stranger(f"(door := socket.socket({socket.AF_UNIX.value})).bind({socket_of(handle)!r})")
    stranger("door.listen()")
    assert not receiver(f"opens({handle})")
    assert stranger("door.accept()[0].recv(99)") == b""


@pytest.mark.parametrize("victim", [0, 1])
def test_either_side_may_be_killed_in_the_middle(start, victim, eventually):
    watcher = start()
    before = watcher("free_mib()")
    for chunks_in in [0, 1, 40]:
        sender, receiver = sides = [start(PAGEPOOL_CONF="chunk_size=2MiB"), start()]
        handle = sender("handle_of(buffer := filled(300, 1))")
        mapped = f"sum(1 for _ in open('/proc/{receiver.pid}/maps'))"
        receiver("pool()")
        receiver.start(f"opens({handle})")
        watcher(f"[{mapped} for _ in range({chunks_in})]")
        sides[victim].kill()
        survivor = sides[1 - victim]
        sender("pool().free(buffer)") if survivor is sender else receiver.finish()
        assert survivor("values(last := filled(4, 5), 4), pool().free(last)")[0] == [5]
        survivor("pool().trim()")
        alone = watcher("free_mib()")
        survivor.kill()
        eventually(lambda: watcher("free_mib()") >= before - SLACK_MIB)
        # All that the survivor still had was its context, which is none on the stand-in.
        assert before - alone < context_mib(start, watcher) + 100


def context_mib(start, watcher):
    before, fresh = watcher("free_mib()"), start()
    fresh("values(filled(1, 1), 1)")
    taken = before - watcher("free_mib()")
    fresh.kill()
    return taken
