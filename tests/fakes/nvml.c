/* A fake NVML. FAKE_MACHINE picks its GPUs: mesh, switch, fabric, mig, pcie, single or none. Built with
 * OLD_DRIVER, it lacks the newer calls. Files in FAKE_DIR stage faults: while `lost-N` exists GPU N
 * has fallen off the bus, while `busy-N` exists it has a process, and the number in `xid-N` is raised
 * on it once. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, GPU_IS_LOST = 15 };
enum { SINGLE = 10, MULTIPLE = 20, HOST_BRIDGE = 30, NODE = 40, SYSTEM = 50 };
enum { REMOTE_GPU = 0, REMOTE_SWITCH = 2 };

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} PciInfo;

/* A handle is its GPU's index plus one. */
#define INDEX(handle) ((unsigned)(size_t)(handle) - 1)

static int machine_is(const char *name) { return strcmp(getenv("FAKE_MACHINE"), name) == 0; }
static int has_switch(void) { return machine_is("switch") || machine_is("fabric") || machine_is("mig"); }
static unsigned gpu_count(void) { return machine_is("none") ? 0 : machine_is("single") ? 1 : has_switch() ? 4 : 8; }
static unsigned link_count(void) { return machine_is("mesh") ? 6 : has_switch() ? 18 : 0; }

static const char *fault_file(const char *kind, void *gpu) {
    static _Thread_local char path[4096];
    snprintf(path, sizeof path, "%s/%s-%u", getenv("FAKE_DIR"), kind, INDEX(gpu));
    return path;
}

static int status(void *gpu) { return access(fault_file("lost", gpu), F_OK) == 0 ? GPU_IS_LOST : SUCCESS; }

static void fill_pci(PciInfo *pci, unsigned bus) {
    memset(pci, 0, sizeof *pci);
    pci->bus = bus;
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", bus);
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = (void *)(size_t)(index + 1);
    return index < gpu_count() ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(void *gpu, char *uuid, unsigned length) {
    snprintf(uuid, length, "GPU-fake-%u", INDEX(gpu));
    return status(gpu);
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *gpu, unsigned *count, void *processes) {
    (void)processes;
    *count = access(fault_file("busy", gpu), F_OK) == 0;
    return *count ? INSUFFICIENT_SIZE : status(gpu);
}

int nvmlDeviceGetName(void *gpu, char *name, unsigned length) {
    (void)gpu;
    snprintf(name, length, "Simulated GPU");
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(void *gpu, PciInfo *pci) {
    fill_pci(pci, 0x10 + INDEX(gpu));
    return SUCCESS;
}

/* Each socket has four GPUs and CPUs in two ranges. */
int nvmlDeviceGetCpuAffinity(void *gpu, unsigned words, unsigned long *mask) {
    memset(mask, 0, words * sizeof *mask);
    mask[0] = mask[1] = 0xFFFFul << 16 * (INDEX(gpu) / 4);
    return SUCCESS;
}

int nvmlDeviceGetMemoryAffinity(void *gpu, unsigned words, unsigned long *mask, unsigned scope) {
    memset(mask, 0, words * sizeof *mask);
    mask[0] = 1ul << INDEX(gpu) / 4;
    return scope == 0 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetTopologyCommonAncestor(void *a, void *b, unsigned *level) {
    static const unsigned by_difference[] = {0, SINGLE, MULTIPLE, HOST_BRIDGE, NODE, SYSTEM, SYSTEM, SYSTEM};
    *level = machine_is("mesh") ? SYSTEM : by_difference[INDEX(a) ^ INDEX(b)];
    return SUCCESS;
}

/* On the switch machine one link of GPU 3 is down. */
int nvmlDeviceGetNvLinkState(void *gpu, unsigned link, unsigned *active) {
    if (link_count() == 0) return NOT_SUPPORTED;
    if (link >= link_count()) return INVALID_ARGUMENT;
    *active = !(machine_is("switch") && INDEX(gpu) == 3 && link == 5);
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void *gpu, unsigned link, PciInfo *pci) {
    static const unsigned mesh_difference[] = {1, 2, 3, 3, 4, 4};
    fill_pci(pci, machine_is("mesh") ? 0x10 + (INDEX(gpu) ^ mesh_difference[link]) : 0xFF);
#ifdef OLD_DRIVER
    if (has_switch()) pci->device_id = 0x1AC210DE;
#endif
    return SUCCESS;
}

/* Minor numbers run against the indices. */
int nvmlDeviceGetMinorNumber(void *gpu, unsigned *minor) {
    *minor = gpu_count() - 1 - INDEX(gpu);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(void *gpu, unsigned long long memory[3]) {
    memory[0] = 16ull << 30;
    return status(gpu);
}

int nvmlDeviceGetMaxPcieLinkGeneration(void *gpu, unsigned *generation) {
    *generation = 4;
    return status(gpu);
}

int nvmlDeviceGetMaxPcieLinkWidth(void *gpu, unsigned *lanes) {
    *lanes = 16;
    return status(gpu);
}

/* On the PCIe machine GPU 6 has lost half its lanes, and GPUs 0 and 1 cannot write to each other. */
int nvmlDeviceGetCurrPcieLinkWidth(void *gpu, unsigned *lanes) {
    *lanes = machine_is("pcie") && INDEX(gpu) == 6 ? 8 : 16;
    return status(gpu);
}

#ifndef OLD_DRIVER
int nvmlDeviceGetP2PStatus(void *a, void *b, unsigned capability, unsigned *result) {
    enum { WRITE = 1, OK = 0, CHIPSET_NOT_SUPPORTED = 1 };
    *result = machine_is("pcie") && INDEX(a) + INDEX(b) == 1 && capability == WRITE ? CHIPSET_NOT_SUPPORTED : OK;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void *gpu, unsigned link, unsigned *type) {
    (void)gpu, (void)link;
    *type = has_switch() ? REMOTE_SWITCH : REMOTE_GPU;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(void *gpu, unsigned long long memory[5]) {
    memory[1] = 80ull << 30;
    return status(gpu);
}

int nvmlDeviceGetMigMode(void *gpu, unsigned *current, unsigned *pending) {
    *current = *pending = machine_is("mig") && INDEX(gpu) == 0;
    return has_switch() ? SUCCESS : NOT_SUPPORTED;
}

typedef struct {
    unsigned version;
    unsigned char cluster_uuid[16];
    unsigned status, clique_id;
    unsigned char state;
    unsigned health_mask;
} FabricInfo;

/* A board that is on its own has joined a fabric too, but one whose UUID is all zeros. */
int nvmlDeviceGetGpuFabricInfoV(void *gpu, FabricInfo *info) {
    enum { COMPLETED = 3 };
    if (info->version != (sizeof *info | 2 << 24)) return INVALID_ARGUMENT;
    memset(info->cluster_uuid, machine_is("fabric") ? 0xAB : 0, sizeof info->cluster_uuid);
    info->status = SUCCESS, info->clique_id = 7, info->state = COMPLETED;
    return has_switch() ? status(gpu) : NOT_SUPPORTED;
}

/* An event set holds the handle of the one GPU that was registered with it. */
int nvmlEventSetCreate(void ***set) {
    *set = calloc(1, sizeof **set);
    return SUCCESS;
}

int nvmlEventSetFree(void **set) {
    free(set);
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(void *gpu, unsigned long long types, void **set) {
    *set = gpu;
    return types == 8 ? status(gpu) : INVALID_ARGUMENT;
}

typedef struct {
    void *gpu;
    unsigned long long type, xid;
    unsigned gpu_instance, compute_instance;
} Event;

int nvmlEventSetWait_v2(void **set, Event *event, unsigned timeout_ms) {
    (void)timeout_ms;
    if (status(*set) != SUCCESS) return GPU_IS_LOST;
    FILE *file = fopen(fault_file("xid", *set), "r");
    if (!file) return TIMEOUT;
    int has_xid = fscanf(file, "%llu", &event->xid) == 1;
    fclose(file);
    if (!has_xid) return TIMEOUT;
    unlink(fault_file("xid", *set));
    event->gpu = *set, event->type = 8;
    return SUCCESS;
}
#endif
