"""Processes on one device that give each other their idle memory, and what running out says.

On a GPU each takes the whole card, so give pytest no `-n`.
"""

import os
import re
import signal

import pytest
from processes import MIB

BURST_MIB = 640


@pytest.fixture
def crowd(start):
    """Processes that have room for one burst between them, and not for two."""

    def run(*each):
        processes = [start(**variables) for variables in each]
        for process in processes:
            process("pool().free(filled(1, 0)), pool().trim()")
        processes[0](f"leave_free({BURST_MIB * 3 // 2})")
        return processes

    return run


def reserved_mib(process):
    return process("pool().stats().reserved") // MIB


def test_two_processes_take_turns(crowd):
    for process in crowd({}, {}) * 10:
        process(f"burst({BURST_MIB})")
        assert process("pool().stats().peak_live") == BURST_MIB * MIB


@pytest.mark.parametrize("which", [0, 1])
def test_the_control_with_either_switched_off_they_run_out(crowd, which):
    first, second = crowd(*({"PAGEPOOL_NEIGHBOURS": str(side != which)} for side in (0, 1)))
    first(f"burst({BURST_MIB})")
    with pytest.raises(RuntimeError, match="out of memory"):
        second(f"burst({BURST_MIB})")


def test_another_librarys_call_asks_too_even_before_there_is_a_pool(crowd, start):
    second = start()
    second("pagepool.configure(), driver()")
    [first] = crowd({})
    first(f"burst({BURST_MIB})")
    second(f"output('cuMemAlloc_v2', c_size_t({BURST_MIB} * MIB))")
    assert reserved_mib(first) == 0


def test_live_and_registered_memory_stays(crowd):
    first, second = crowd({}, {})
    live = first("filled(64, 7)")
    first(f"address_range(known := filled(64, 8)), pool().free(known), burst({BURST_MIB})")
    second(f"burst({BURST_MIB})")
    assert first(f"values({live}, 64), values(known, 64)") == ([7], [8])


def test_a_stopped_or_dead_neighbour_harms_nobody(crowd, start):
    dead = start()
    dead("burst(64)"), dead.kill()
    asker, stopped, giver = crowd({}, {}, {})
    os.kill(stopped.pid, signal.SIGSTOP)
    for process in [giver, asker] * 3:
        process(f"burst({BURST_MIB})")
    for _ in range(30):
        with pytest.raises(RuntimeError, match="out of memory"):
            asker(f"burst({BURST_MIB * 3 // 2 + 16})")
    # It was waited for once. Thirty waits would have left as many asks on its socket.
    assert len(asks_on_sockets_of(stopped)) < 15
    os.kill(stopped.pid, signal.SIGCONT)
    stopped(f"burst({BURST_MIB})"), asker(f"burst({BURST_MIB})")


def test_a_capture_goes_on_through_an_ask(crowd):
    asker, capturing = crowd({}, {})
    capturing(f"burst({BURST_MIB}), (memory := filled(1, 0)), (stream := new_stream())")
    capturing("call('cuStreamBeginCapture_v2', stream, 0)")
    capturing("call('cuMemsetD8Async', c_uint64(memory), 1, c_size_t(1), stream)")
    # No fence can show meanwhile that the memory is idle, but the one from the capture's start.
    asker(f"burst({BURST_MIB})")
    capturing("call('cuStreamEndCapture', stream, byref(c_void_p()))")


def sockets_of(process):
    links = {os.readlink(entry) for entry in os.scandir(f"/proc/{process.pid}/fd")}
    with open("/proc/net/unix") as table:
        rows = [line.split() for line in table]
    return [row[7] for row in rows if len(row) > 7 and f"socket:[{row[6]}]" in links]


def asks_on_sockets_of(process):
    names = sockets_of(process)
    with open("/proc/net/unix") as table:
        return [line for line in table if line.split()[-1] in names][1:]


def test_another_user_can_ask_nothing(start, as_another_user):
    giver, stranger = start(), start()
    giver("burst(64)")
    [name] = [name.replace("@", "\0") for name in sockets_of(giver) if "pagepool" in name]
    stranger(as_another_user)
    assert stranger(f"connect({name!r}).recv(1)") == b""
    assert reserved_mib(giver) == 64
    assert start()(f"connect({name!r}).recv(1)") == b"\0"
    assert reserved_mib(giver) == 0


def test_an_idle_process_gives_its_memory_back_unasked(start, eventually):
    settings = {"PAGEPOOL_CONF": "sweep_interval=20ms"}
    idle, control = start(**settings), start(**settings, PAGEPOOL_NEIGHBOURS="0")
    control("burst(64), burst(64)"), idle("burst(64), burst(64)")
    eventually(lambda: reserved_mib(idle) == 0)
    assert reserved_mib(control) == 64


def test_running_out_says_who_has_the_memory(crowd):
    other, process = crowd({}, {"PAGEPOOL_CONF": "track_buffers=true"})
    other(f"filled({BURST_MIB}, 1)")
    process("[pool().allocate(32 * MIB) for _ in range(3)]")
    with pytest.raises(RuntimeError) as failure:
        process(f"pool().allocate({BURST_MIB} * MIB)")
    assert re.search(rf"Process {other.pid} has [\d.]+ [MG]iB in use\.", str(failure.value))
    assert f"Process {process.pid} " not in str(failure.value)
    assert str(failure.value).endswith('"<string>:1" holds 96.00 MiB in 3 buffers.')
    assert process("[(it.pid, it.bytes > 600 * MIB) for it in pool().other_processes()]") == [
        (other.pid, True)
    ]
    assert process("[(it.bytes, it.buffers) for it in pool().holders()]") == [(96 * MIB, 3)]
    assert process("[it.bytes for it in pool().live_buffers()]") == [32 * MIB] * 3
