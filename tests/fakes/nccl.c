/* A fake NCCL that moves data between processes through a file in FAKE_DIR, which the id names.
 * Like the real one it sees no mismatch, waits for ever unless aborted, and takes a buffer as in
 * place only at the documented offset. Built with OLD_NCCL, it can neither split nor revoke.
 *
 * FAKE_FAULT makes rank 1 misbehave: wrong-sum, error (in NCCL's own threads), freeze (inside a
 * call) or hang (on the GPU). Rank R makes the file `running-R` at its first operation, which holds
 * the stream, and `aborted-R` if an abort ends one. */
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "nccl_numbers.h"

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, IN_PROGRESS = 7 };
enum { MAX_RANKS = 8, MAILBOX_BYTES = 1 << 18, EVERY = -1, COPY = -1 };

typedef struct { char name[128]; } UniqueId;
typedef struct { size_t size; unsigned magic, version; int blocking; } Config;
typedef struct { atomic_size_t held; char bytes[MAILBOX_BYTES]; } Mailbox;
typedef struct { atomic_int arrived, devices; Mailbox mailboxes[MAX_RANKS][MAX_RANKS]; } Shared;
typedef struct { int is_send, peer; char *at; size_t left; } Leg;

typedef struct Comm {
    Shared *shared;
    int rank, size, blocking, has_run;
    atomic_int aborted, revoked, is_inside, error;
    /* What a non-blocking call has left for the next look at its state. */
    struct Task *unqueued;
    struct Comm **child_handle, *child;
} Comm;

/* Legs, and then for a reduction the combining of `parts` into `result`. */
typedef struct Task {
    Comm *comm;
    Leg legs[4 * MAX_RANKS];
    int leg_count, type, op;
    char *parts, *result;
    size_t count;
} Task;

static _Thread_local Task *group;

int fake_cuda_current_device(void);
void fake_cuda_enqueue(void (*run)(void *), void *argument);

static int fault_is(Comm *comm, const char *name) {
    const char *fault = getenv("FAKE_FAULT");
    return comm->rank == 1 && fault && strcmp(fault, name) == 0;
}

static void leave_note(Comm *comm, const char *name, void *stream) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s-%d", getenv("FAKE_DIR"), name, comm->rank);
    FILE *file = fopen(path, "w");
    if (file) fprintf(file, "%zu", (size_t)stream), fclose(file);
}

int ncclGetVersion(int *version) {
    *version = 29901;
    return SUCCESS;
}

const char *ncclGetErrorString(int status) { return status == SYSTEM_ERROR ? "system error" : "misuse"; }
const char *ncclGetLastError(void *comm) { return comm ? "" : "the fake says no"; }

/* The last byte is marked, so that an id cut short on its way is caught. */
int ncclGetUniqueId(UniqueId *id) {
    static int made;
    memset(id, 0, sizeof *id);
    snprintf(id->name, sizeof id->name, "nccl-%d-%d", getpid(), made++);
    id->name[127] = '!';
    return SUCCESS;
}

int ncclCommInitRankConfig(Comm **handle, int size, UniqueId id, int rank, Config *config) {
    int device = fake_cuda_current_device();
    if (config->magic != 0xcafebeef || config->size < sizeof *config || config->blocking != 0 ||
        id.name[127] != '!' || size > MAX_RANKS || rank >= size || device < 0)
        return INVALID_ARGUMENT;
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_DIR"), id.name);
    int file = open(path, O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, sizeof(Shared)) != 0) return SYSTEM_ERROR;
    Shared *shared = mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    /* As in the real one, two ranks may share a GPU only if they seem to be on two hosts. */
    if (atomic_fetch_or(&shared->devices, 1 << device) & 1 << device && !getenv("NCCL_HOSTID")) return INVALID_USAGE;
    *handle = calloc(1, sizeof(Comm));
    **handle = (Comm){.shared = shared, .rank = rank, .size = size};
    shared->arrived++;
    return IN_PROGRESS;
}

#ifndef OLD_NCCL
int ncclCommSplit(Comm *comm, int color, int key, Comm **handle, Config *config) {
    if (comm->shared->arrived != comm->size || color != 0 || key != comm->rank) return INVALID_ARGUMENT;
    comm->child = calloc(1, sizeof(Comm));
    *comm->child = (Comm){.shared = comm->shared, .rank = key, .size = comm->size, .blocking = config->blocking};
    *handle = NULL, comm->child_handle = handle;
    return IN_PROGRESS;
}

int ncclCommRevoke(Comm *comm, int flags) {
    comm->revoked = 1;
    return flags ? INVALID_ARGUMENT : SUCCESS;
}
#endif

/* The communicator is not freed, so that a use during or after this is an error and not chance. */
int ncclCommAbort(Comm *comm) {
    if (atomic_exchange(&comm->aborted, 1) || comm->is_inside) abort();
    return SUCCESS;
}

static int advance(Comm *comm, Leg *leg) {
    Mailbox *box = leg->is_send ? &comm->shared->mailboxes[comm->rank][leg->peer] : &comm->shared->mailboxes[leg->peer][comm->rank];
    size_t held = box->held, bytes = leg->is_send ? MAILBOX_BYTES : held;
    if (bytes > leg->left) bytes = leg->left;
    if (bytes == 0 || (leg->is_send && held)) return 0;
    if (leg->is_send) memcpy(box->bytes, leg->at, bytes);
    else memcpy(leg->at, box->bytes, bytes);
    box->held = leg->is_send ? bytes : 0;
    leg->at += bytes, leg->left -= bytes;
    return 1;
}

static void run(void *argument) {
    Task *task = argument;
    Comm *comm = task->comm;
    if (fault_is(comm, "error")) comm->error = SYSTEM_ERROR;
    int is_stuck = comm->error || fault_is(comm, "hang");
    for (int idle = 0, left = 1; left; idle++) {
        if (comm->aborted) return leave_note(comm, "aborted", NULL);
        left = is_stuck;
        for (int at = 0; at < task->leg_count && !is_stuck; at++) {
            if (advance(comm, &task->legs[at])) idle = 0;
            left |= task->legs[at].left > 0;
        }
        if (idle > 0) idle < 100 ? sched_yield() : usleep(200);
    }
    for (size_t at = 0; task->parts && at < task->count; at++) {
        double value = load(task->parts, task->type, at);
        for (int rank = 1; rank < comm->size; rank++) value = combine(task->op, value, load(task->parts, task->type, rank * task->count + at));
        value = task->op == AVERAGE ? value / comm->size : value;
        store(task->result, task->type, at, value + (fault_is(comm, "wrong-sum") && at + 1 == task->count));
    }
    free(task->parts), free(task);
}

int ncclCommGetAsyncError(Comm *comm, int *status) {
    if (comm->aborted) abort();
    *status = comm->shared->arrived == comm->size ? comm->error : IN_PROGRESS;
    if (comm->child_handle) *comm->child_handle = comm->child, comm->child_handle = NULL;
    if (comm->unqueued) fake_cuda_enqueue(run, comm->unqueued), comm->unqueued = NULL;
    return SUCCESS;
}

static int launch(Task *task) {
    Comm *comm = task->comm;
    for (comm->is_inside = 1; fault_is(comm, "freeze") && !comm->revoked;) usleep(1000);
    comm->is_inside = 0;
    if (comm->aborted || comm->revoked || comm->unqueued || comm->shared->arrived != comm->size) return INVALID_USAGE;
    if (!comm->blocking) return comm->unqueued = task, IN_PROGRESS;
    return fake_cuda_enqueue(run, task), SUCCESS;
}

static void add_leg(Task *task, Comm *comm, int is_send, int peer, const char *at, size_t bytes, void *stream) {
    if (!comm->has_run) leave_note(comm, "running", stream);
    task->comm = comm, comm->has_run = 1;
    task->legs[task->leg_count++] = (Leg){is_send, peer, (char *)at, bytes};
}

/* Rank `source` sends to rank `target`; either can be EVERY. With `parted`, each target gets its own
 * block. With an `op` what arrives is combined, and else laid side by side. */
static int collective(const char *from, char *to, size_t count, int type, int op, int source, int target, int parted, Comm *comm, void *stream) {
    size_t bytes = count * type_bytes(type), own = comm->rank * bytes;
    int gathers = op == COPY && source == EVERY;
    int overlaps = from < to + bytes * (gathers ? comm->size : 1) && to < from + bytes * (parted ? comm->size : 1);
    if (bytes == 0 || op > AVERAGE || fake_cuda_current_device() < 0 || (overlaps && from + parted * own != to + gathers * own))
        return INVALID_ARGUMENT;
    Task *task = calloc(1, sizeof *task);
    int sends = source == EVERY || source == comm->rank, receives = target == EVERY || target == comm->rank;
    if (receives && op != COPY) *task = (Task){.type = type, .op = op, .parts = malloc(comm->size * bytes), .result = to, .count = count};
    for (int peer = 0; peer < comm->size; peer++) {
        if (sends && (target == EVERY || target == peer)) add_leg(task, comm, 1, peer, from + parted * peer * bytes, bytes, stream);
        char *place = task->parts ? task->parts + peer * bytes : to + gathers * peer * bytes;
        if (receives && (source == EVERY || source == peer)) add_leg(task, comm, 0, peer, place, bytes, stream);
    }
    return launch(task);
}

int ncclAllReduce(const char *from, char *to, size_t count, int type, int op, Comm *comm, void *stream) {
    return collective(from, to, count, type, op, EVERY, EVERY, 0, comm, stream);
}

int ncclReduce(const char *from, char *to, size_t count, int type, int op, int root, Comm *comm, void *stream) {
    return collective(from, to, count, type, op, EVERY, root, 0, comm, stream);
}

int ncclBroadcast(const char *from, char *to, size_t count, int type, int root, Comm *comm, void *stream) {
    return collective(from, to, count, type, COPY, root, EVERY, 0, comm, stream);
}

int ncclAllGather(const char *from, char *to, size_t count, int type, Comm *comm, void *stream) {
    return collective(from, to, count, type, COPY, EVERY, EVERY, 0, comm, stream);
}

int ncclReduceScatter(const char *from, char *to, size_t count, int type, int op, Comm *comm, void *stream) {
    return collective(from, to, count, type, op, EVERY, EVERY, 1, comm, stream);
}

int ncclGroupStart(void) {
    group = calloc(1, sizeof *group);
    return SUCCESS;
}

int ncclGroupEnd(void) {
    Task *task = group;
    group = NULL;
    return !task ? INVALID_USAGE : task->comm ? launch(task) : (free(task), SUCCESS);
}

static int transfer(int is_send, const char *at, size_t count, int type, int peer, Comm *comm, void *stream) {
    if (!group || peer >= comm->size || type_bytes(type) == 0) return INVALID_ARGUMENT;
    return add_leg(group, comm, is_send, peer, at, count * type_bytes(type), stream), SUCCESS;
}

int ncclSend(const char *from, size_t count, int type, int peer, Comm *comm, void *stream) {
    return transfer(1, from, count, type, peer, comm, stream);
}

int ncclRecv(char *to, size_t count, int type, int peer, Comm *comm, void *stream) {
    return transfer(0, to, count, type, peer, comm, stream);
}
