/* A fake NCCL that moves data between processes through a file in FAKE_DIR, which the id names.
 * Built with OLD_NCCL, it can neither split nor revoke.
 *
 * It has the real one's bad habits:
 * - It sees no mismatch, and waits for ever unless it is aborted.
 * - It takes a buffer as in place only at the documented offset.
 * - With NCCL_DEBUG set, it logs to C's stdout.
 * - On one rank, an average of floats out of place leaves its last value unwritten.
 * - An abort crashes while a thread is in a call, drops the sends that have not been received, and
 *   does not return while a graph that captured the communicator lives.
 *
 * FAKE_FAULT makes rank 1 misbehave:
 *   wrong-sum  its last value is off by one
 *   error      NCCL's own threads fail
 *   freeze     a call blocks until the communicator is revoked
 *   slow       the first call takes 3 s, revoked or not
 *   stuck      a call never returns
 *   hang       the GPU never finishes
 *   late       the GPU starts each operation 7 s late
 *
 * Rank R leaves files in FAKE_DIR: `running-R` with the stream of its first operation, `aborted-R`
 * if an abort ends an operation, and at its exit `launches-R` with the number of its operations. */
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cuda_queue.h"
#include "nccl_numbers.h"

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, IN_PROGRESS = 7 };
enum { MAX_RANKS = 8, MAILBOX_BYTES = 1 << 18 };
/* In place of a rank, and in place of an operator. */
enum { EVERY = -1, COPY = -1 };

typedef struct {
    char name[128];
} UniqueId;

typedef struct {
    size_t size;
    unsigned magic;
    unsigned version;
    int blocking;
} Config;

/* Holds one piece of a transfer from one rank to another. */
typedef struct {
    atomic_size_t held;
    char bytes[MAILBOX_BYTES];
} Mailbox;

/* The file that all ranks map. */
typedef struct {
    atomic_int arrived;
    /* A bit for each GPU that a rank uses. */
    atomic_int devices;
    /* By sender, then by receiver. */
    Mailbox mailboxes[MAX_RANKS][MAX_RANKS];
} Shared;

typedef struct Comm {
    Shared *shared;
    int rank;
    int size;
    int blocking;
    int has_run;
    atomic_int aborted;
    atomic_int revoked;
    atomic_int is_inside;
    atomic_int error;
    /* The operations that living graphs hold. */
    atomic_int captured;
    /* What a non-blocking call has left for the next look at its state. */
    struct Task *unqueued;
    struct Comm *child;
    struct Comm **child_handle;
} Comm;

typedef struct {
    int is_send;
    int peer;
    char *at;
    size_t left;
} Transfer;

/* One operation: transfers, and then for a reduction the combining of `parts` into `result`. */
typedef struct Task {
    Comm *comm;
    void *stream;
    int is_captured;
    Transfer transfers[4 * MAX_RANKS];
    int transfer_count;
    char *parts;
    char *result;
    size_t count;
    /* How many values of the result get written. */
    size_t written;
    int type;
    int op;
} Task;

static _Thread_local Task *open_group;
static int own_rank = -1;
static size_t launches;

static int fault_is(Comm *comm, const char *name) {
    const char *fault = getenv("FAKE_FAULT");
    return comm->rank == 1 && fault && strcmp(fault, name) == 0;
}

static void leave_note(const char *name, int rank, size_t number) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s-%d", getenv("FAKE_DIR"), name, rank);
    FILE *file = fopen(path, "w");
    if (!file) return;
    fprintf(file, "%zu", number);
    fclose(file);
}

__attribute__((destructor)) static void note_launches(void) {
    if (own_rank >= 0) leave_note("launches", own_rank, launches);
}

/* Logs more than the buffer of a pipe's stream holds, so that a block ends within a line. */
static void log_info(const char *event) {
    if (!getenv("NCCL_DEBUG")) return;
    for (int line = 0; line < 150; line++) printf("fake:0:0 [0] NCCL INFO %s {%d}\n", event, line);
}

/* ---- Starting and ending ---- */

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

static Shared *map_shared(const UniqueId *id) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_DIR"), id->name);
    int file = open(path, O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, sizeof(Shared)) != 0) return NULL;
    Shared *shared = mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return shared;
}

int ncclCommInitRankConfig(Comm **handle, int size, UniqueId id, int rank, Config *config) {
    int device = fake_cuda_current_device();
    int is_config_right = config->magic == 0xcafebeef && config->size >= sizeof *config && !config->blocking;
    if (!is_config_right || id.name[127] != '!' || size > MAX_RANKS || rank >= size || device < 0) {
        return INVALID_ARGUMENT;
    }
    Shared *shared = map_shared(&id);
    if (!shared) return SYSTEM_ERROR;
    /* As in the real one, two ranks may share a GPU only if they seem to be on two hosts. */
    int is_taken = atomic_fetch_or(&shared->devices, 1 << device) & 1 << device;
    if (is_taken && !getenv("NCCL_HOSTID")) return INVALID_USAGE;
    *handle = calloc(1, sizeof(Comm));
    **handle = (Comm){.shared = shared, .rank = rank, .size = size};
    own_rank = rank;
    shared->arrived++;
    log_info("Init START");
    return IN_PROGRESS;
}

#ifndef OLD_NCCL
int ncclCommSplit(Comm *comm, int color, int key, Comm **handle, Config *config) {
    if (comm->shared->arrived != comm->size || color != 0 || key != comm->rank) return INVALID_ARGUMENT;
    comm->child = calloc(1, sizeof(Comm));
    *comm->child = (Comm){.shared = comm->shared, .rank = key, .size = comm->size, .blocking = config->blocking};
    *handle = NULL;
    comm->child_handle = handle;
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
    for (int peer = 0; peer < comm->size; peer++) comm->shared->mailboxes[comm->rank][peer].held = 0;
    while (comm->captured > 0) usleep(1000);
    log_info("Abort COMPLETE");
    return SUCCESS;
}

/* ---- What the GPU does ---- */

/* Moves one piece if the mailbox allows it, and says whether it did. */
static int advance(Comm *comm, Transfer *transfer) {
    int sender = transfer->is_send ? comm->rank : transfer->peer;
    int receiver = transfer->is_send ? transfer->peer : comm->rank;
    Mailbox *box = &comm->shared->mailboxes[sender][receiver];
    size_t held = box->held;
    size_t bytes = transfer->is_send ? MAILBOX_BYTES : held;
    if (bytes > transfer->left) bytes = transfer->left;
    if (bytes == 0 || (transfer->is_send && held)) return 0;
    if (transfer->is_send) {
        memcpy(box->bytes, transfer->at, bytes);
        box->held = bytes;
    } else {
        memcpy(transfer->at, box->bytes, bytes);
        box->held = 0;
    }
    transfer->at += bytes;
    transfer->left -= bytes;
    return 1;
}

/* Returns 0 if an abort came first. */
static int make_transfers(Task *task) {
    Comm *comm = task->comm;
    int is_stuck = comm->error || fault_is(comm, "hang");
    for (int idle_rounds = 0; !comm->aborted; idle_rounds++) {
        int is_unfinished = is_stuck;
        for (int at = 0; at < task->transfer_count && !is_stuck; at++) {
            if (advance(comm, &task->transfers[at])) idle_rounds = 0;
            if (task->transfers[at].left > 0) is_unfinished = 1;
        }
        if (!is_unfinished) return 1;
        if (idle_rounds >= 100) {
            usleep(200);
        } else if (idle_rounds > 0) {
            sched_yield();
        }
    }
    return 0;
}

static void combine_parts(const Task *task) {
    Comm *comm = task->comm;
    for (size_t at = 0; at < task->written; at++) {
        double value = load(task->parts, task->type, at);
        for (int rank = 1; rank < comm->size; rank++) {
            value = combine(task->op, value, load(task->parts, task->type, rank * task->count + at));
        }
        if (task->op == AVERAGE) value /= comm->size;
        if (at + 1 == task->count && fault_is(comm, "wrong-sum")) value += 1;
        store(task->result, task->type, at, value);
    }
}

/* The task is copied, since a graph runs it many times. */
static void run_task(void *argument) {
    Task task = *(Task *)argument;
    if (fault_is(task.comm, "error")) task.comm->error = SYSTEM_ERROR;
    if (fault_is(task.comm, "late")) sleep(7);
    if (!make_transfers(&task)) {
        leave_note("aborted", task.comm->rank, 0);
    } else if (task.parts) {
        combine_parts(&task);
    }
}

static void release_task(void *argument) {
    Task *task = argument;
    if (task->is_captured) task->comm->captured--;
    free(task->parts);
    free(task);
}

/* ---- The calls ---- */

static void enqueue(Task *task) {
    launches++;
    task->is_captured = fake_cuda_is_capturing(task->stream);
    if (task->is_captured) task->comm->captured++;
    fake_cuda_enqueue(task->stream, (FakeWork){run_task, release_task, task});
}

int ncclCommGetAsyncError(Comm *comm, int *status) {
    if (comm->aborted) abort();
    *status = comm->shared->arrived == comm->size ? comm->error : IN_PROGRESS;
    if (comm->child_handle) {
        *comm->child_handle = comm->child;
        comm->child_handle = NULL;
    }
    if (comm->unqueued) {
        enqueue(comm->unqueued);
        comm->unqueued = NULL;
    }
    return SUCCESS;
}

static int launch(Task *task) {
    Comm *comm = task->comm;
    comm->is_inside = 1;
    while ((fault_is(comm, "freeze") && !comm->revoked) || fault_is(comm, "stuck")) usleep(1000);
    if (fault_is(comm, "slow") && launches == 0) sleep(3);
    comm->is_inside = 0;
    if (comm->aborted || comm->revoked || comm->unqueued || comm->shared->arrived != comm->size) {
        return INVALID_USAGE;
    }
    if (!comm->blocking) {
        comm->unqueued = task;
        return IN_PROGRESS;
    }
    enqueue(task);
    return SUCCESS;
}

static void add_transfer(Task *task, Comm *comm, void *stream, Transfer transfer) {
    if (!comm->has_run) leave_note("running", comm->rank, (size_t)stream);
    comm->has_run = 1;
    task->comm = comm;
    task->stream = stream;
    task->transfers[task->transfer_count++] = transfer;
}

/* Who sends what to whom in a collective. */
typedef struct {
    /* The rank that sends, or EVERY. */
    int source;
    /* The rank that receives, or EVERY. */
    int target;
    /* Whether each target gets a block of its own. */
    int scatters;
    /* What combines the blocks that arrive. With COPY they are laid side by side. */
    int op;
} Pattern;

static int collective(const char *from, char *to, size_t count, int type, Pattern pattern, Comm *comm, void *stream) {
    size_t bytes = count * type_bytes(type);
    int gathers = pattern.op == COPY && pattern.source == EVERY;
    size_t input_bytes = pattern.scatters ? bytes * comm->size : bytes;
    size_t output_bytes = gathers ? bytes * comm->size : bytes;
    const char *own_input = pattern.scatters ? from + comm->rank * bytes : from;
    const char *own_output = gathers ? to + comm->rank * bytes : to;
    int overlaps = from < to + output_bytes && to < from + input_bytes;
    if (bytes == 0 || pattern.op > AVERAGE || fake_cuda_current_device() < 0) return INVALID_ARGUMENT;
    if (overlaps && own_input != own_output) return INVALID_ARGUMENT;

    int sends = pattern.source == EVERY || pattern.source == comm->rank;
    int receives = pattern.target == EVERY || pattern.target == comm->rank;
    Task *task = calloc(1, sizeof *task);
    if (receives && pattern.op != COPY) {
        *task = (Task){.type = type, .op = pattern.op, .result = to, .count = count, .written = count};
        task->parts = malloc(comm->size * bytes);
        if (comm->size == 1 && pattern.op == AVERAGE && type >= FLOAT16 && !overlaps) task->written--;
    }
    for (int peer = 0; peer < comm->size; peer++) {
        if (sends && (pattern.target == EVERY || pattern.target == peer)) {
            const char *block = pattern.scatters ? from + peer * bytes : from;
            add_transfer(task, comm, stream, (Transfer){1, peer, (char *)block, bytes});
        }
        if (receives && (pattern.source == EVERY || pattern.source == peer)) {
            char *block = gathers ? to + peer * bytes : to;
            if (task->parts) block = task->parts + peer * bytes;
            add_transfer(task, comm, stream, (Transfer){0, peer, block, bytes});
        }
    }
    return launch(task);
}

int ncclAllReduce(const char *from, char *to, size_t count, int type, int op, Comm *comm, void *stream) {
    return collective(from, to, count, type, (Pattern){EVERY, EVERY, 0, op}, comm, stream);
}

int ncclReduce(const char *from, char *to, size_t count, int type, int op, int root, Comm *comm, void *stream) {
    return collective(from, to, count, type, (Pattern){EVERY, root, 0, op}, comm, stream);
}

int ncclBroadcast(const char *from, char *to, size_t count, int type, int root, Comm *comm, void *stream) {
    return collective(from, to, count, type, (Pattern){root, EVERY, 0, COPY}, comm, stream);
}

int ncclAllGather(const char *from, char *to, size_t count, int type, Comm *comm, void *stream) {
    return collective(from, to, count, type, (Pattern){EVERY, EVERY, 0, COPY}, comm, stream);
}

int ncclReduceScatter(const char *from, char *to, size_t count, int type, int op, Comm *comm, void *stream) {
    return collective(from, to, count, type, (Pattern){EVERY, EVERY, 1, op}, comm, stream);
}

int ncclGroupStart(void) {
    open_group = calloc(1, sizeof *open_group);
    return SUCCESS;
}

int ncclGroupEnd(void) {
    Task *task = open_group;
    open_group = NULL;
    if (!task) return INVALID_USAGE;
    if (task->comm) return launch(task);
    free(task);
    return SUCCESS;
}

static int add_to_group(int is_send, const char *at, size_t count, int type, int peer, Comm *comm, void *stream) {
    if (!open_group || peer >= comm->size || type_bytes(type) == 0) return INVALID_ARGUMENT;
    add_transfer(open_group, comm, stream, (Transfer){is_send, peer, (char *)at, count * type_bytes(type)});
    return SUCCESS;
}

int ncclSend(const char *from, size_t count, int type, int peer, Comm *comm, void *stream) {
    return add_to_group(1, from, count, type, peer, comm, stream);
}

int ncclRecv(char *to, size_t count, int type, int peer, Comm *comm, void *stream) {
    return add_to_group(0, to, count, type, peer, comm, stream);
}
