"""A process that a test drives by lines of Python, with a shared pool and the driver's own calls.

It needs neither PyTorch nor CuPy, so it starts at once.
"""

import ast
import ctypes
import functools
import os
import resource  # noqa: F401
import select
import socket
import struct
import subprocess
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p

import pagepool

MIB = 1 << 20
BUFFER_ID, RANGE_START, RANGE_SIZE = 7, 11, 12


class Process:
    def __init__(self, variables):
        others = {key: value for key, value in os.environ.items() if "_CONF" not in key}
        self.child = subprocess.Popen(
            [sys.executable, __file__],
            env=others | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self.child.pid

    def start(self, code):
        print(repr(code), file=self.child.stdin, flush=True)

    def finish(self):
        assert select.select([self.child.stdout], [], [], 60)[0], "it hangs"
        is_fine, value = ast.literal_eval(self.child.stdout.readline() or "False, 'it has died'")
        if not is_fine:
            raise RuntimeError(value)
        return value

    def __call__(self, code):
        """The value of an expression, which is `None` unless it is a literal."""
        self.start(code)
        return self.finish()

    def kill(self):
        self.child.kill()
        self.child.communicate()


class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


@functools.cache
def driver():
    library, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert library.cuInit(0) == library.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert library.cuCtxSetCurrent(context) == 0
    return library


def call(name, *arguments):
    if status := getattr(driver(), name)(*arguments):
        raise RuntimeError(f"status {status} from {name}")


def output(name, *arguments):
    value = c_uint64()
    call(name, byref(value), *arguments)
    return value.value


@functools.cache
def pool():
    driver()
    return pagepool.shared_pool()


def fill(address, mib, value):
    call("cuMemsetD8Async", c_uint64(address), value, c_size_t(int(mib * MIB)), None)
    call("cuCtxSynchronize")
    return address


def filled(mib, value):
    return fill(pool().allocate(int(mib * MIB)), mib, value)


def values(address, mib):
    host = ctypes.create_string_buffer(int(mib * MIB))
    call("cuMemcpyDtoHAsync_v2", host, c_uint64(address), c_size_t(len(host)), None)
    call("cuCtxSynchronize")
    return [host.raw[0]] if host.raw.count(host.raw[0]) == len(host) else sorted(set(host.raw))


def attribute(address, which):
    return output("cuPointerGetAttribute", which, c_uint64(address))


def address_range(address):
    size = c_size_t()
    return output("cuMemGetAddressRange_v2", byref(size), c_uint64(address)), size.value


def handle_of(address):
    handle = Handle()
    call("cuIpcGetMemHandle", byref(handle), c_uint64(address))
    return bytes(handle)


def open_handle(handle):
    return output("cuIpcOpenMemHandle_v2", Handle.from_buffer_copy(handle), 1)


def close(address):
    call("cuIpcCloseMemHandle", c_uint64(address))


def opens(handle):
    try:
        close(open_handle(handle))
    except RuntimeError:
        return False
    return True


def free_mib():
    return output("cuMemGetInfo_v2", byref(c_size_t())) // MIB


def leave_free(mib):
    output("cuMemAlloc_v2", c_size_t((free_mib() // 2 * 2 - mib) * MIB))


def burst(mib):
    """Takes that much in 16 buffers, and leaves it idle."""
    taken = []
    try:
        taken.extend(pool().allocate(mib * MIB // 16) for _ in range(16))
    finally:
        for address in taken:
            pool().free(address)


def new_stream():
    return c_void_p(output("cuStreamCreate", 1))


def socket_of(handle):
    user, name = struct.unpack_from("<I16s", handle, 10)
    return f"\0pagepool-{user}-{name[::-1].hex()}"


def connect(name):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(20)
    connection.connect(name)
    return connection


def ask(connection, kind, handle, address=0, count=0):
    """The numbers or the refusal that a sender answers with, and how many files came along."""
    connection.sendall(struct.pack("<Q16sQQ64x", kind, handle[30:46], address, count))
    head, files, _, _ = socket.recv_fds(connection, 8, 64)
    for file in files:
        os.close(file)
    is_refusal, size = struct.unpack("<II", head)
    body = connection.recv(size, socket.MSG_WAITALL) if size else b""
    return body.decode() if is_refusal else struct.unpack(f"<{size // 8}Q", body), len(files)


def obey():
    for line in sys.stdin:
        try:
            answer = repr((True, eval(ast.literal_eval(line), globals())))
        except (RuntimeError, OSError) as error:
            answer = repr((False, str(error)))
        try:
            ast.literal_eval(answer)
        except (SyntaxError, ValueError):
            answer = "True, None"
        print(answer, flush=True)


if __name__ == "__main__":
    obey()
