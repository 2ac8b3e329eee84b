/* A fake NVML, with the calls that Tightknit and the real NCCL make. Built with OLD_DRIVER, it lacks
 * the newer ones. FAKE_MACHINE picks its GPUs:
 *   mesh     8 in an NVLink cube mesh
 *   hgx      8 on NVSwitches
 *   switch   4 on NVSwitches, with one link down
 *   fabric   4 on NVSwitches that span nodes
 *   mig      4 on NVSwitches, the first in MIG mode with the `instances` below
 *   pcie     8 on PCIe, with a narrowed link and a pair without P2P
 *   desktop  2 without P2P, on a board that is built x8/x8
 *   grace    1 whose PCIe link is x1, beside NVLink-C2C
 *   single, none
 *
 * Files in FAKE_DIR stage the state of GPU N while they exist:
 *   lost-N       it has fallen off the bus
 *   busy-N       it has a process; if the file has a process id, only while that process lives
 *   used-N       that process uses so many MiB
 *   processes-N  listing its processes fails with the NVML status in the file
 *   work-N       its utilization is the percentage in the file, and otherwise 0
 *   fabric-N     not-started, in-progress, failed, unhealthy or bad-route
 *   remap-N      a row remap is `pending`, or has `failed`
 *   retire-N     a page retirement is pending
 *   recovery-N   the driver asks for the recovery action in the file; `unknown` if it cannot tell
 *   unnamed-N    asking for its name fails once
 *   asleep-N     its NVLinks sleep to save power
 *   xid-N        the number in the file is raised on it once; `94:9` is Xid 94 of its GPU instance 9
 *   stray-xid-N  likewise, but the event reaches the event set of GPU 0
 *
 * The MIG instance at place P is N = 100 + P. It takes busy-N, processes-N and unnamed-N,
 * and gone-N destroys it. */
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SUCCESS = 0,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    TIMEOUT = 10,
    GPU_IS_LOST = 15,
    VERSION_MISMATCH = 25,
};
enum { SINGLE = 10, MULTIPLE = 20, HOST_BRIDGE = 30, NODE = 40, SYSTEM = 50 };
enum { REMOTE_GPU = 0, REMOTE_SWITCH = 2 };
#define NO_INSTANCE 0xFFFFFFFFu

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} PciInfo;

/* A handle is its GPU's index plus one. */
#define INDEX(handle) ((unsigned)(size_t)(handle) - 1)
#define HANDLE(index) ((void *)(size_t)((index) + 1))
enum { FIRST_BUS = 0x10 };

/* The places for instances of a GPU in MIG mode. One without a profile is empty. */
enum { FIRST_INSTANCE = 100, PLACES = 7 };
static const struct {
    const char *profile;
    unsigned gpu_instance, memory_mib;
} instances[PLACES] = {{"3g.40gb", 2, 40448}, {NULL, 0, 0}, {"1g.10gb", 9, 9984}, {"1g.10gb", 10, 9984}};
#define IS_INSTANCE(handle) (INDEX(handle) >= FIRST_INSTANCE)
#define INSTANCE(handle) instances[INDEX(handle) - FIRST_INSTANCE]

static int machine_is(const char *name) { return strcmp(getenv("FAKE_MACHINE"), name) == 0; }

static int has_switch(void) {
    return machine_is("hgx") || machine_is("switch") || machine_is("fabric") || machine_is("mig");
}

static unsigned gpu_count(void) {
    if (machine_is("none")) return 0;
    if (machine_is("single") || machine_is("grace")) return 1;
    if (machine_is("desktop")) return 2;
    return has_switch() && !machine_is("hgx") ? 4 : 8;
}

static unsigned link_count(void) { return machine_is("mesh") ? 6 : has_switch() ? 18 : 0; }

static const char *fault_file(const char *kind, void *gpu) {
    static _Thread_local char path[4096];
    snprintf(path, sizeof path, "%s/%s-%u", getenv("FAKE_DIR"), kind, INDEX(gpu));
    return path;
}

static int is_staged(const char *kind, void *gpu) { return access(fault_file(kind, gpu), F_OK) == 0; }

/* The first word in a staged file, or "" if there is none. */
static const char *staged_word(const char *kind, void *gpu) {
    static _Thread_local char word[32];
    word[0] = 0;
    FILE *file = fopen(fault_file(kind, gpu), "r");
    if (!file) return word;
    if (fscanf(file, "%31s", word) != 1) word[0] = 0;
    fclose(file);
    return word;
}

static inline int is_staged_as(const char *kind, void *gpu, const char *word) {
    return strcmp(staged_word(kind, gpu), word) == 0;
}

static int status(void *gpu) { return is_staged("lost", gpu) ? GPU_IS_LOST : SUCCESS; }

static void fill_pci(PciInfo *pci, unsigned bus) {
    memset(pci, 0, sizeof *pci);
    pci->bus = bus;
    snprintf(pci->legacy_bus_id, sizeof pci->legacy_bus_id, "0000:%02X:00.0", bus);
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", bus);
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = HANDLE(index);
    return index < gpu_count() ? SUCCESS : INVALID_ARGUMENT;
}

/* `run` locks GPUs by UUID, so tests that run side by side each set FAKE_UUID_SUFFIX. */
int nvmlDeviceGetUUID(void *gpu, char *uuid, unsigned length) {
    const char *suffix = getenv("FAKE_UUID_SUFFIX");
    snprintf(uuid, length, "%s-fake-%u%s", IS_INSTANCE(gpu) ? "MIG" : "GPU", INDEX(gpu), suffix ? suffix : "");
    return status(gpu);
}

int nvmlDeviceGetIndex(void *gpu, unsigned *index) {
    *index = INDEX(gpu);
    return status(gpu);
}

int nvmlDeviceGetComputeRunningProcesses(void *gpu, unsigned *count, void *processes) {
    (void)processes;
    int failure = atoi(staged_word("processes", gpu));
    if (failure) return failure;
    int process = atoi(staged_word("busy", gpu));
    *count = is_staged("busy", gpu) && (process == 0 || kill(process, 0) == 0);
    return *count ? INSUFFICIENT_SIZE : status(gpu);
}

int nvmlDeviceGetRetiredPagesPendingStatus(void *gpu, unsigned *is_pending) {
    *is_pending = is_staged("retire", gpu);
    return status(gpu);
}

int nvmlDeviceGetName(void *gpu, char *name, unsigned length) {
    if (unlink(fault_file("unnamed", gpu)) == 0) return NOT_FOUND;
    snprintf(name, length, "Simulated GPU");
    if (IS_INSTANCE(gpu)) snprintf(name, length, "Simulated GPU MIG %s", INSTANCE(gpu).profile);
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(void *gpu, PciInfo *pci) {
    fill_pci(pci, FIRST_BUS + INDEX(gpu));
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
    *level = by_difference[INDEX(a) ^ INDEX(b)];
    if (machine_is("mesh")) *level = SYSTEM;
    if (machine_is("desktop")) *level = HOST_BRIDGE;
    return SUCCESS;
}

enum { LINK_INACTIVE = 0, LINK_ACTIVE = 1, LINK_ASLEEP = 2 };

static unsigned link_state(void *gpu, unsigned link) {
    if (machine_is("switch") && INDEX(gpu) == 3 && link == 5) return LINK_INACTIVE;
    return is_staged("asleep", gpu) ? LINK_ASLEEP : LINK_ACTIVE;
}

int nvmlDeviceGetNvLinkState(void *gpu, unsigned link, unsigned *active) {
    if (link_count() == 0) return NOT_SUPPORTED;
    if (link >= link_count()) return INVALID_ARGUMENT;
    *active = link_state(gpu, link) == LINK_ACTIVE;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void *gpu, unsigned link, PciInfo *pci) {
    static const unsigned mesh_difference[] = {1, 2, 3, 3, 4, 4};
    fill_pci(pci, machine_is("mesh") ? FIRST_BUS + (INDEX(gpu) ^ mesh_difference[link]) : 0xFF);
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

int nvmlDeviceGetCurrPcieLinkWidth(void *gpu, unsigned *lanes) {
    int is_narrow = machine_is("desktop") || (machine_is("pcie") && INDEX(gpu) == 6);
    *lanes = machine_is("grace") ? 1 : is_narrow ? 8 : 16;
    return status(gpu);
}

#ifndef OLD_DRIVER
int nvmlDeviceGetP2PStatus(void *a, void *b, unsigned capability, unsigned *result) {
    enum { WRITE = 1, OK = 0, CHIPSET_NOT_SUPPORTED = 1 };
    int is_broken_pair = machine_is("pcie") && INDEX(a) + INDEX(b) == 1 && capability == WRITE;
    *result = is_broken_pair || machine_is("desktop") ? CHIPSET_NOT_SUPPORTED : OK;
    return SUCCESS;
}

typedef struct {
    unsigned pid;
    unsigned long long used_bytes;
    unsigned gpu_instance, compute_instance;
} ProcessInfo;

int nvmlDeviceGetComputeRunningProcesses_v3(void *gpu, unsigned *count, ProcessInfo *processes) {
    unsigned room = *count;
    int result = nvmlDeviceGetComputeRunningProcesses(gpu, count, processes);
    if (result != INSUFFICIENT_SIZE || room == 0) return result;
    *processes = (ProcessInfo){.gpu_instance = NO_INSTANCE, .compute_instance = NO_INSTANCE};
    processes->pid = atoi(staged_word("busy", gpu));
    processes->used_bytes = strtoull(staged_word("used", gpu), NULL, 10) << 20;
    return SUCCESS;
}

int nvmlDeviceGetRemappedRows(void *gpu, unsigned *correctable, unsigned *uncorrectable, unsigned *is_pending,
                              unsigned *has_failed) {
    *correctable = 0;
    *uncorrectable = is_staged("remap", gpu);
    *is_pending = is_staged_as("remap", gpu, "pending");
    *has_failed = is_staged_as("remap", gpu, "failed");
    return status(gpu);
}

typedef struct {
    unsigned id, scope;
    long long timestamp, latency;
    unsigned type, status;
    unsigned long long value;
} FieldValue;

int nvmlDeviceGetFieldValues(void *gpu, int count, FieldValue *fields) {
    enum { UNSIGNED_INT = 1, NVLINK_LINK_COUNT = 91, NVLINK_STATE = 165, RECOVERY_ACTION = 230 };
    enum { C2C_LINK_COUNT = 170 };
    for (FieldValue *field = fields; field < fields + count; field++) {
        field->type = UNSIGNED_INT;
        field->status = SUCCESS;
        if (field->id == NVLINK_LINK_COUNT) {
            field->value = link_count();
        } else if (field->id == NVLINK_STATE && field->scope < link_count()) {
            field->value = link_state(gpu, field->scope);
        } else if (field->id == C2C_LINK_COUNT && machine_is("grace")) {
            field->value = 10;
        } else if (field->id == RECOVERY_ACTION && !is_staged_as("recovery", gpu, "unknown")) {
            field->value = atoi(staged_word("recovery", gpu));
        } else {
            field->status = NOT_SUPPORTED;
        }
    }
    return status(gpu);
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void *gpu, unsigned link, unsigned *type) {
    (void)gpu;
    (void)link;
    *type = has_switch() ? REMOTE_SWITCH : REMOTE_GPU;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(void *gpu, unsigned long long memory[5]) {
    memory[1] = 80ull << 30;
    return status(gpu);
}

/* The rates are those of the kernels and of the memory. A GPU in MIG mode has neither. */
int nvmlDeviceGetUtilizationRates(void *gpu, unsigned rates[2]) {
    if (machine_is("mig") && INDEX(gpu) == 0) return NOT_SUPPORTED;
    rates[0] = atoi(staged_word("work", gpu));
    rates[1] = 0;
    return status(gpu);
}

int nvmlDeviceGetMigMode(void *gpu, unsigned *current, unsigned *pending) {
    *current = *pending = machine_is("mig") && INDEX(gpu) == 0;
    return has_switch() ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(void *gpu, unsigned *count) {
    *count = machine_is("mig") && INDEX(gpu) == 0 ? PLACES : 0;
    return status(gpu);
}

int nvmlDeviceGetMigDeviceHandleByIndex(void *gpu, unsigned place, void **instance) {
    if (!machine_is("mig") || INDEX(gpu) != 0 || place >= PLACES) return INVALID_ARGUMENT;
    *instance = HANDLE(FIRST_INSTANCE + place);
    return instances[place].profile && !is_staged("gone", *instance) ? status(gpu) : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(void *instance, unsigned *id) {
    if (!IS_INSTANCE(instance)) return NOT_SUPPORTED;
    *id = INSTANCE(instance).gpu_instance;
    return SUCCESS;
}

int nvmlDeviceGetComputeInstanceId(void *instance, unsigned *id) {
    *id = 0;
    return IS_INSTANCE(instance) ? SUCCESS : NOT_SUPPORTED;
}

typedef struct {
    unsigned engine_and_slice_counts[8];
    unsigned long long memory_mib;
} Attributes;

int nvmlDeviceGetAttributes_v2(void *instance, Attributes *attributes) {
    if (!IS_INSTANCE(instance)) return NOT_SUPPORTED;
    *attributes = (Attributes){.memory_mib = INSTANCE(instance).memory_mib};
    return SUCCESS;
}

typedef struct {
    unsigned version;
    unsigned char cluster_uuid[16];
    unsigned status, clique_id;
    unsigned char state;
    unsigned health_mask;
    /* Only version 3 has this. */
    unsigned char health_summary;
} FabricInfo;

/* A board that is on its own has joined a fabric too, but one whose UUID is all zeros. */
int nvmlDeviceGetGpuFabricInfoV(void *gpu, FabricInfo *info) {
    enum { NOT_STARTED = 1, IN_PROGRESS = 2, COMPLETED = 3 };
    enum { HEALTHY = 1, UNHEALTHY = 2, ROUTE_IS_UNHEALTHY = 1 << 4, ROUTE_IS_HEALTHY = 2 << 4 };
    int is_version_2 = info->version == (offsetof(FabricInfo, health_summary) | 2 << 24);
    int is_version_3 = info->version == (sizeof *info | 3 << 24);
    if (!is_version_2 && !is_version_3) return VERSION_MISMATCH;
    if (!has_switch()) return NOT_SUPPORTED;
    memset(info->cluster_uuid, machine_is("fabric") ? 0xAB : 0, sizeof info->cluster_uuid);
    info->clique_id = 7;
    info->status = is_staged_as("fabric", gpu, "failed") ? TIMEOUT : SUCCESS;
    info->state = COMPLETED;
    if (is_staged_as("fabric", gpu, "not-started")) info->state = NOT_STARTED;
    if (is_staged_as("fabric", gpu, "in-progress")) info->state = IN_PROGRESS;
    info->health_mask = is_staged_as("fabric", gpu, "bad-route") ? ROUTE_IS_UNHEALTHY : ROUTE_IS_HEALTHY;
    if (is_version_3) info->health_summary = is_staged_as("fabric", gpu, "unhealthy") ? UNHEALTHY : HEALTHY;
    return status(gpu);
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

static int take_xid(const char *kind, void *gpu, Event *event) {
    enum { XID_CRITICAL_ERROR = 8 };
    unsigned long long xid;
    unsigned gpu_instance = NO_INSTANCE;
    if (sscanf(staged_word(kind, gpu), "%llu:%u", &xid, &gpu_instance) < 1) return 0;
    unlink(fault_file(kind, gpu));
    *event = (Event){.gpu = gpu, .type = XID_CRITICAL_ERROR, .xid = xid, .gpu_instance = gpu_instance};
    event->compute_instance = gpu_instance == NO_INSTANCE ? NO_INSTANCE : 0;
    return 1;
}

int nvmlEventSetWait_v2(void **set, Event *event, unsigned timeout_ms) {
    (void)timeout_ms;
    if (status(*set) != SUCCESS) return GPU_IS_LOST;
    if (take_xid("xid", *set, event)) return SUCCESS;
    for (unsigned index = 0; INDEX(*set) == 0 && index < gpu_count(); index++) {
        if (take_xid("stray-xid", HANDLE(index), event)) return SUCCESS;
    }
    return TIMEOUT;
}

/* ---- Calls that only NCCL and the stand-in for CUDA make. NCCL looks most up by their first names. ---- */

int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlDeviceGetCount(unsigned *count) { return nvmlDeviceGetCount_v2(count); }
int nvmlDeviceGetHandleByIndex(unsigned index, void **handle) { return nvmlDeviceGetHandleByIndex_v2(index, handle); }

const char *nvmlErrorString(int status) { return status == NOT_SUPPORTED ? "Not Supported" : "the fake says no"; }

int nvmlDeviceGetHandleByUUID(const char *uuid, void **handle) {
    unsigned index;
    if (sscanf(uuid, "GPU-fake-%u", &index) != 1) return NOT_FOUND;
    return nvmlDeviceGetHandleByIndex_v2(index, handle);
}

int nvmlDeviceGetHandleByPciBusId(const char *bus_id, void **handle) {
    unsigned domain, bus;
    if (sscanf(bus_id, "%x:%x:", &domain, &bus) != 2 || bus - FIRST_BUS >= gpu_count()) return NOT_FOUND;
    return nvmlDeviceGetHandleByIndex_v2(bus - FIRST_BUS, handle);
}

int nvmlDeviceGetCudaComputeCapability(void *gpu, int *major, int *minor) {
    *major = 9;
    *minor = 0;
    return status(gpu);
}

int nvmlDeviceGetNvLinkCapability(void *gpu, unsigned link, unsigned capability, unsigned *has_it) {
    (void)capability;
    *has_it = link < link_count();
    return link_count() ? status(gpu) : NOT_SUPPORTED;
}

int nvmlSystemGetDriverVersion(char *version, unsigned length) {
    snprintf(version, length, "580.0");
    return SUCCESS;
}

int nvmlDeviceGetCurrPcieLinkGeneration(void *gpu, unsigned *generation) {
    return nvmlDeviceGetMaxPcieLinkGeneration(gpu, generation);
}

/* NCCL calls some of these without asking whether they exist, and can do without their answers. */
int nvmlDeviceGetPciInfoExt(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetPcieLinkMaxSpeed(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetPlatformInfo(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetMemoryErrorCounter(void) { return NOT_SUPPORTED; }
int nvmlSystemGetConfComputeState(void) { return NOT_SUPPORTED; }

/* The first version of the struct has only the short bus id. */
int nvmlDeviceGetNvLinkRemotePciInfo(void *gpu, unsigned link, PciInfo *pci) {
    PciInfo remote;
    int result = nvmlDeviceGetNvLinkRemotePciInfo_v2(gpu, link, &remote);
    memcpy(pci, &remote, offsetof(PciInfo, bus_id));
    return result;
}
#endif
