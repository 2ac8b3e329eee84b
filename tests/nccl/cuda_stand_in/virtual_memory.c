/* The driver's virtual memory calls, with which NCCL shares buffers between ranks. An allocation
 * is an anonymous file, and its shareable handle is that file's descriptor. */
#include "stand_in.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GRANULARITY = 2 << 20, RESERVED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };

typedef struct {
    int file;
    /* Its handles and mappings. */
    atomic_int references;
} Allocation;

typedef struct Mapping {
    CUdeviceptr start;
    size_t bytes;
    Allocation *allocation;
    struct Mapping *next;
} Mapping;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Mapping *mappings;

static CUmemGenericAllocationHandle handle_of_file(int file) {
    Allocation *allocation = malloc(sizeof *allocation);
    allocation->file = file;
    allocation->references = 1;
    return (uintptr_t)allocation;
}

static void drop_reference(Allocation *allocation) {
    if (--allocation->references > 0) return;
    close(allocation->file);
    free(allocation);
}

/* The link to the mapping that holds the address; it points to NULL if none does. Needs the lock. */
static Mapping **link_to(CUdeviceptr address) {
    Mapping **link = &mappings;
    while (*link && (address < (*link)->start || address >= (*link)->start + (*link)->bytes)) {
        link = &(*link)->next;
    }
    return link;
}

/* Copies out the mapping that holds the address, and says whether there is one. */
static int find_mapping(CUdeviceptr address, Mapping *found) {
    pthread_mutex_lock(&lock);
    Mapping *mapping = *link_to(address);
    if (mapping) *found = *mapping;
    pthread_mutex_unlock(&lock);
    return mapping != NULL;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    *bytes = GRANULARITY;
    return CUDA_SUCCESS;
}

/* A fabric handle is refused as it is on a machine without an IMEX channel. */
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_PERMITTED;
    on_shared_memory_created();
    int file = memfd_create("cuda-stand-in", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, bytes) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = handle_of_file(file);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    drop_reference((Allocation *)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    void *reserved = mmap(NULL, bytes, PROT_NONE, RESERVED, -1, 0);
    *start = (uintptr_t)reserved;
    return reserved == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
    munmap((void *)start, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    Allocation *allocation = (Allocation *)handle;
    void *mapped = mmap((void *)start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, allocation->file, offset);
    if (mapped == MAP_FAILED) return CUDA_ERROR_INVALID_VALUE;
    allocation->references++;
    Mapping *mapping = malloc(sizeof *mapping);
    pthread_mutex_lock(&lock);
    *mapping = (Mapping){start, bytes, allocation, mappings};
    mappings = mapping;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
    pthread_mutex_lock(&lock);
    Mapping **link = link_to(start);
    Mapping *mapping = *link;
    if (mapping) *link = mapping->next;
    pthread_mutex_unlock(&lock);
    if (!mapping) return CUDA_ERROR_INVALID_VALUE;
    drop_reference(mapping->allocation);
    free(mapping);
    /* The addresses stay reserved. */
    mmap((void *)start, bytes, PROT_NONE, RESERVED | MAP_FIXED, -1, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    Mapping mapping;
    if (!find_mapping((uintptr_t)address, &mapping)) return CUDA_ERROR_INVALID_VALUE;
    mapping.allocation->references++;
    *handle = (uintptr_t)mapping.allocation;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *bytes, CUdeviceptr address) {
    Mapping mapping;
    if (!find_mapping(address, &mapping)) return CUDA_ERROR_INVALID_VALUE;
    if (start) *start = mapping.start;
    if (bytes) *bytes = mapping.bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    *(int *)shareable = dup(((Allocation *)handle)->file);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shareable,
                                        CUmemAllocationHandleType type) {
    on_peer_memory_imported();
    *handle = handle_of_file(dup((int)(intptr_t)shareable));
    return CUDA_SUCCESS;
}
