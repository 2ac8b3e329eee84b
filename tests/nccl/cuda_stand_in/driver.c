/* The driver's devices, contexts, streams and plain memory. A context is its ordinal plus one. */
#include "stand_in.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEVICES = 16, MAX_PUSHED_CONTEXTS = 16 };

static int devices;
static char bus_ids[MAX_DEVICES][32];
static _Thread_local intptr_t contexts[MAX_PUSHED_CONTEXTS];
static _Thread_local int top;
static int capturing;

int device_count(void) { return devices; }
int current_device(void) { return contexts[top] ? contexts[top] - 1 : 0; }
void set_current_device(int ordinal) { contexts[top] = ordinal + 1; }
const char *bus_id(int ordinal) { return bus_ids[ordinal]; }
int is_capturing(void) { return capturing; }

/* ---- Devices ---- */

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} NvmlPciInfo;

/* Asks NVML for the address of each GPU in CUDA_VISIBLE_DEVICES, where NCCL will look it up. */
static void find_devices(void) {
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    int (*by_uuid)(const char *, void **) = dlsym(nvml, "nvmlDeviceGetHandleByUUID");
    int (*by_index)(unsigned, void **) = dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2");
    int (*pci_info)(void *, NvmlPciInfo *) = dlsym(nvml, "nvmlDeviceGetPciInfo_v3");

    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    char *rest = strdup(visible ? visible : "0");
    for (char *entry; devices < MAX_DEVICES && (entry = strsep(&rest, ",")) && *entry;) {
        void *gpu;
        int status = entry[0] == 'G' ? by_uuid(entry, &gpu) : by_index(atoi(entry), &gpu);
        NvmlPciInfo pci;
        if (status != 0 || pci_info(gpu, &pci) != 0) return;
        snprintf(bus_ids[devices], sizeof *bus_ids, "%04X:%02X:%02X.0", pci.domain, pci.bus, pci.device);
        devices++;
    }
}

CUresult cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_devices);
    redirect_runtime();
    return devices ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult status, const char **text) {
    *text = "the stand-in says no";
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char **name) { return cuGetErrorString(status, name); }

CUresult cuDeviceGetCount(int *count) {
    *count = devices;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal < devices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    memcpy(uuid, bus_ids[device], sizeof *uuid);
    return CUDA_SUCCESS;
}

/* The values are those of an H100. The runtime's attributes have the same numbers. */
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        *value = 9;
        break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *value = 132;
        break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        *value = 227 << 10;
        break;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
        *value = 1;
        break;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
        *value = claims_fabric_handles();
        break;
    default:
        *value = 0;
    }
    return CUDA_SUCCESS;
}

/* ---- Contexts ---- */

/* NCCL may have been loaded after cuInit, and is not started before a context is retained. */
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    redirect_runtime();
    *context = (CUcontext)(intptr_t)(device + 1);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    if (top + 1 == MAX_PUSHED_CONTEXTS) return CUDA_ERROR_INVALID_CONTEXT;
    contexts[++top] = (intptr_t)context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    if (top == 0) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) *context = (CUcontext)contexts[top];
    top--;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)contexts[top];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    contexts[top] = (intptr_t)context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    *device = current_device();
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) { return CUDA_SUCCESS; }

/* ---- Streams. A graph is never destroyed, so it outlives every communicator. ---- */

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    *stream = malloc(1);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    free(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) { return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) { return CUDA_SUCCESS; }

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    capturing = 1;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    capturing = 0;
    *graph = malloc(1);
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **arguments, void **extra) {
    on_kernel_launched();
    return CUDA_SUCCESS;
}

/* ---- Plain memory ---- */

/* NCCL does not make this call. Tightknit makes it after the join, for its first buffer. */
CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    on_first_collective_near();
    *address = (CUdeviceptr)calloc(1, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    free((void *)address);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream) {
    *address = (CUdeviceptr)calloc(1, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return cuMemFree(address); }

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    memcpy((void *)to, from, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    memcpy(to, (void *)from, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    memcpy((void *)to, (void *)from, bytes);
    return CUDA_SUCCESS;
}
