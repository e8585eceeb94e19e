// Shares a buffer of many chunks by the driver's handles, and checks every byte on both sides. It
// knows nothing of pagepool. With an argument the buffer is one of cuMemAlloc's, as the control.

#define _POSIX_C_SOURCE 200809L

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

// No chunk is as large, and the buffer neither starts nor ends with one.
#define BYTES (((size_t)150 << 20) + 12345)

enum { LAZY_PEER_ACCESS = 1 };

static int peer;
static unsigned char *host;

static void tell(IpcHandle handle) { EQUAL(write(peer, &handle, sizeof handle), sizeof handle); }

static IpcHandle hear(void) {
  IpcHandle handle;
  EQUAL(read(peer, &handle, sizeof handle), sizeof handle);
  return handle;
}

// It differs between any two chunks, so that one in the wrong place shows.
static unsigned char pattern(size_t index, unsigned seed) {
  return (unsigned char)((index + seed) * 0x9E3779B97F4A7C15 >> 56);
}

static void fill(Address buffer, unsigned seed) {
  for (size_t index = 0; index < BYTES; index++) host[index] = pattern(index, seed);
  OK(cuMemcpyHtoDAsync_v2(buffer, host, BYTES, NULL));
  OK(cuCtxSynchronize());
}

static void check(Address buffer, unsigned seed) {
  Address start;
  size_t bytes, wrong = 0;
  OK(cuMemGetAddressRange_v2(&start, &bytes, buffer + BYTES - 1));
  EQUAL(start == buffer && bytes >= BYTES, 1);
  memset(host, 0, BYTES);
  OK(cuMemcpyDtoHAsync_v2(host, buffer, BYTES, NULL));
  OK(cuCtxSynchronize());
  for (size_t index = 0; index < BYTES; index++) wrong += host[index] != pattern(index, seed);
  EQUAL(wrong, 0);
}

static void send_buffer(int is_plain) {
  Address before, buffer;
  IpcHandle handle;
  OK(cuMemAllocAsync(&before, (size_t)3 << 20, NULL));
  OK(is_plain ? cuMemAlloc_v2(&buffer, BYTES) : cuMemAllocAsync(&buffer, BYTES, NULL));
  fill(buffer, 1);
  OK(cuIpcGetMemHandle(&handle, buffer));
  tell(handle), hear();
  check(buffer, 2);
  OK(cuMemFree_v2(buffer));
  tell(handle), hear();
}

static void receive_buffer(void) {
  Address buffer, again;
  IpcHandle handle = hear();
  OK(cuIpcOpenMemHandle_v2(&buffer, handle, LAZY_PEER_ACCESS));
  OK(cuIpcOpenMemHandle_v2(&again, handle, LAZY_PEER_ACCESS));
  EQUAL(again, buffer);
  OK(cuIpcCloseMemHandle(again));
  check(buffer, 1);
  fill(buffer, 2);
  OK(cuIpcCloseMemHandle(buffer));
  EQUAL(cuIpcCloseMemHandle(buffer), INVALID_VALUE);
  tell(handle), hear();
  // The sender has freed it.
  EQUAL(cuIpcOpenMemHandle_v2(&buffer, handle, LAZY_PEER_ACCESS) != SUCCESS, 1);
  tell(handle);
}

int main(int count, char **arguments) {
  int ends[2], status = 0;
  Handle context;
  (void)arguments;
  OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
  const int is_sender = fork() != 0;
  peer = ends[is_sender];
  close(ends[!is_sender]);
  host = malloc(BYTES);
  find_calls();
  OK(cuInit(0));
  OK(cuDevicePrimaryCtxRetain(&context, 0));
  OK(cuCtxSetCurrent(context));
  if (is_sender) {
    send_buffer(count > 1);
    wait(&status);
  } else {
    receive_buffer();
  }
  return status != 0;
}
