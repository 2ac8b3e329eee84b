/* Replacements for the CUDA runtime inside libnccl.so.2. `replace_NAME` takes the place of NAME,
 * and may leave out the last arguments. A function without a replacement just succeeds. */
#include "stand_in.h"

#include <driver_types.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CUDA_13 = 13000, PAGE_BYTES = 4096, MAX_CLEARED_BYTES = 1 << 20 };

/* ---- How NCCL finds the driver's functions ---- */

int replace_cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags, int *found) {
    char second_version[128];
    snprintf(second_version, sizeof second_version, "%s_v2", name);
    *function = own_function(second_version);
    if (!*function) *function = own_function(name);
    if (!*function) *function = succeed;
    if (found) *found = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

int replace_cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, int *found) {
    return replace_cudaGetDriverEntryPoint(name, function, flags, found);
}

int replace_cudaDriverGetVersion(int *version) {
    *version = CUDA_13;
    return cudaSuccess;
}

int replace_cudaRuntimeGetVersion(int *version) { return replace_cudaDriverGetVersion(version); }

const char *replace_cudaGetErrorString(void) { return "the stand-in says no"; }

/* ---- Devices ---- */

int replace_cudaGetDevice(int *ordinal) { return cuCtxGetDevice(ordinal); }
int replace_cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }

int replace_cudaSetDevice(int ordinal) {
    set_current_device(ordinal);
    return cudaSuccess;
}

int replace_cudaDeviceGetAttribute(int *value, int attribute, int ordinal) {
    return cuDeviceGetAttribute(value, attribute, ordinal);
}

int replace_cudaDeviceGetPCIBusId(char *text, int length, int ordinal) {
    snprintf(text, length, "%s", bus_id(ordinal));
    return cudaSuccess;
}

int replace_cudaDeviceCanAccessPeer(int *can_access, int ordinal, int peer) {
    *can_access = ordinal != peer;
    return cudaSuccess;
}

/* The struct grows with each release of CUDA, so only fields near its start are written. */
int replace_cudaGetDeviceProperties(struct cudaDeviceProp *properties, int ordinal) {
    strcpy(properties->name, "Simulated GPU");
    properties->totalGlobalMem = 80ull << 30;
    properties->major = 9;
    properties->minor = 0;
    return cuDeviceGetUuid(&properties->uuid, ordinal);
}

/* ---- Memory ---- */

static int allocate_pages(void **address, size_t bytes) {
    size_t whole_pages = (bytes / PAGE_BYTES + 1) * PAGE_BYTES;
    *address = aligned_alloc(PAGE_BYTES, whole_pages);
    memset(*address, 0, whole_pages);
    return cudaSuccess;
}

int replace_cudaMalloc(void **address, size_t bytes) { return allocate_pages(address, bytes); }
int replace_cudaHostAlloc(void **address, size_t bytes) { return allocate_pages(address, bytes); }
int replace_cudaMallocAsync(void **address, size_t bytes) { return allocate_pages(address, bytes); }
int replace_cudaMallocFromPoolAsync(void **address, size_t bytes) { return allocate_pages(address, bytes); }

int replace_cudaFree(void *address) {
    free(address);
    return cudaSuccess;
}

int replace_cudaFreeHost(void *address) { return replace_cudaFree(address); }

int replace_cudaHostGetDevicePointer(void **on_device, void *on_host) {
    *on_device = on_host;
    return cudaSuccess;
}

int replace_cudaMemcpy(void *to, const void *from, size_t bytes) {
    memmove(to, from, bytes);
    return cudaSuccess;
}

int replace_cudaMemcpyAsync(void *to, const void *from, size_t bytes) { return replace_cudaMemcpy(to, from, bytes); }

/* NCCL clears its large buffers right after making them. They are zero already, and writing to
 * them would take real memory. */
int replace_cudaMemset(void *to, int value, size_t bytes) {
    if (bytes <= MAX_CLEARED_BYTES) memset(to, value, bytes);
    return cudaSuccess;
}

int replace_cudaMemsetAsync(void *to, int value, size_t bytes) { return replace_cudaMemset(to, value, bytes); }

/* With NCCL_CHECK_POINTERS, this is how NCCL finds a null or dangling buffer. */
int replace_cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = current_device();
    attributes->devicePointer = address;
    attributes->hostPointer = NULL;
    return (uintptr_t)address < PAGE_BYTES ? cudaErrorInvalidValue : cudaSuccess;
}

/* ---- Streams, events and kernels ---- */

/* NCCL only compares these handles and passes them back. */
static int make_handle(void **handle) {
    *handle = malloc(1);
    return cudaSuccess;
}

int replace_cudaStreamCreateWithFlags(void **stream) { return make_handle(stream); }
int replace_cudaEventCreate(void **event) { return make_handle(event); }
int replace_cudaEventCreateWithFlags(void **event) { return make_handle(event); }
int replace_cudaMemPoolCreate(void **pool) { return make_handle(pool); }

int replace_cudaStreamGetId(void *stream, unsigned long long *id) {
    *id = (uintptr_t)stream;
    return cudaSuccess;
}

int replace_cudaGetFuncBySymbol(void **function, void *symbol) {
    *function = symbol;
    return cudaSuccess;
}

int replace_cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    attributes->sharedSizeBytes = 0;
    attributes->localSizeBytes = 0;
    return cudaSuccess;
}

/* A function that is captured runs only when its graph does, which is never. */
int replace_cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    if (!is_capturing()) function(argument);
    return cudaSuccess;
}

int replace_cudaStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return cuStreamIsCapturing(stream, status);
}

int replace_cudaStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, unsigned long long *id,
                                     void **graph, void **dependencies, void **edges, size_t *count) {
    static char only_graph;
    if (id) *id = 1;
    if (graph) *graph = is_capturing() ? &only_graph : NULL;
    if (dependencies) *dependencies = NULL;
    if (edges) *edges = NULL;
    if (count) *count = 0;
    return cuStreamIsCapturing(stream, status);
}
