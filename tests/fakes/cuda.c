/* A fake CUDA driver whose device memory is host memory. It sees CUDA_VISIBLE_DEVICES. One thread
 * does the queued work of all streams, so a result is there only after a wait, as on a GPU. One
 * stream at a time can be captured into a graph, which is launched without being instantiated. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cuda_queue.h"

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NOT_READY = 600,
    CAPTURE_UNSUPPORTED = 900,
};
enum { MAX_PUSHED_CONTEXTS = 4, STREAM_NON_BLOCKING = 1 };

typedef struct Node {
    FakeWork work;
    struct Node *next;
} Node;

typedef struct {
    Node *first;
    Node *last;
} List;

static void append(List *list, FakeWork work) {
    Node *node = malloc(sizeof *node);
    *node = (Node){work, NULL};
    if (list->first) {
        list->last->next = node;
    } else {
        list->first = node;
    }
    list->last = node;
}

static FakeWork take_first(List *list) {
    Node *node = list->first;
    FakeWork work = node->work;
    list->first = node->next;
    free(node);
    return work;
}

static void do_nothing(void *argument) { (void)argument; }

/* ---- Devices and contexts. A context is its device's ordinal plus one. ---- */

static _Thread_local void *current_context;
static _Thread_local void *pushed_contexts[MAX_PUSHED_CONTEXTS];
static _Thread_local int pushed_count;

int fake_cuda_current_device(void) { return (int)(size_t)current_context - 1; }

static int need_context(void) { return current_context ? SUCCESS : INVALID_CONTEXT; }

static int visible_devices(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list || !*list) return 0;
    int count = 1;
    for (; *list; list++) {
        if (*list == ',') count++;
    }
    return count;
}

int cuGetErrorString(int status, const char **text) {
    *text = status == INVALID_CONTEXT ? "invalid device context" : "no such device or value";
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    *count = visible_devices();
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal < visible_devices() ? SUCCESS : INVALID_DEVICE;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = (void *)(size_t)(device + 1);
    return SUCCESS;
}

int cuCtxPushCurrent_v2(void *context) {
    if (pushed_count == MAX_PUSHED_CONTEXTS) return INVALID_CONTEXT;
    pushed_contexts[pushed_count++] = current_context;
    current_context = context;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(void **context) {
    *context = current_context;
    current_context = pushed_contexts[--pushed_count];
    return SUCCESS;
}

/* A context left current would change the device of the program that called us. */
__attribute__((destructor)) static void check_contexts_were_popped(void) {
    if (pushed_count != 0) abort();
}

/* ---- The queue, streams and graphs ---- */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static List queue;
static atomic_int unfinished;
static void *capturing_stream;
static List *capturing_graph;

static void *do_queued_work(void *unused) {
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!queue.first) pthread_cond_wait(&changed, &lock);
        FakeWork work = take_first(&queue);
        pthread_mutex_unlock(&lock);
        work.run(work.argument);
        work.release(work.argument);
        pthread_mutex_lock(&lock);
        unfinished--;
        pthread_cond_broadcast(&changed);
    }
    return unused;
}

static void start_worker(void) {
    pthread_t worker;
    pthread_create(&worker, NULL, do_queued_work, NULL);
}

int cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (flags != 0 || visible_devices() == 0) return NO_DEVICE;
    return pthread_once(&once, start_worker);
}

int fake_cuda_is_capturing(void *stream) { return capturing_graph && stream == capturing_stream; }

void fake_cuda_enqueue(void *stream, FakeWork work) {
    if (fake_cuda_is_capturing(stream)) {
        append(capturing_graph, work);
        return;
    }
    pthread_mutex_lock(&lock);
    unfinished++;
    append(&queue, work);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

int cuCtxSynchronize(void) {
    if (capturing_graph) return CAPTURE_UNSUPPORTED;
    pthread_mutex_lock(&lock);
    while (unfinished) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
    return need_context();
}

int cuStreamCreate(void **stream, unsigned flags) {
    *stream = malloc(1);
    return flags == STREAM_NON_BLOCKING ? need_context() : INVALID_VALUE;
}

int cuStreamDestroy_v2(void *stream) {
    if (!stream) return INVALID_VALUE;
    free(stream);
    return need_context();
}

int cuStreamQuery(void *stream) {
    if (fake_cuda_is_capturing(stream)) return CAPTURE_UNSUPPORTED;
    return unfinished ? NOT_READY : need_context();
}

int cuStreamSynchronize(void *stream) {
    (void)stream;
    return cuCtxSynchronize();
}

int cuStreamIsCapturing(void *stream, int *status) {
    *status = fake_cuda_is_capturing(stream);
    return need_context();
}

int cuStreamBeginCapture_v2(void *stream, int mode) {
    (void)mode;
    if (!stream || capturing_graph) return CAPTURE_UNSUPPORTED;
    capturing_stream = stream;
    capturing_graph = calloc(1, sizeof *capturing_graph);
    return SUCCESS;
}

int cuStreamEndCapture(void *stream, List **graph) {
    if (!fake_cuda_is_capturing(stream)) return INVALID_VALUE;
    *graph = capturing_graph;
    capturing_graph = NULL;
    return SUCCESS;
}

int cuGraphLaunch(List *graph, void *stream) {
    for (Node *node = graph->first; node; node = node->next) {
        fake_cuda_enqueue(stream, (FakeWork){node->work.run, do_nothing, node->work.argument});
    }
    return SUCCESS;
}

/* The graph's work is released on the queue, after any replay that is still to come. */
int cuGraphDestroy(List *graph) {
    while (graph->first) {
        FakeWork work = take_first(graph);
        fake_cuda_enqueue(NULL, (FakeWork){do_nothing, work.release, work.argument});
    }
    free(graph);
    return SUCCESS;
}

/* ---- Memory ---- */

int cuMemAlloc_v2(void **pointer, size_t bytes) {
    *pointer = malloc(bytes);
    return bytes ? need_context() : INVALID_VALUE;
}

int cuMemFree_v2(void *pointer) {
    free(pointer);
    return need_context();
}

int cuMemAllocAsync(void **pointer, size_t bytes, void *stream) {
    (void)stream;
    return cuMemAlloc_v2(pointer, bytes);
}

int cuMemFreeAsync(void *pointer, void *stream) {
    fake_cuda_enqueue(stream, (FakeWork){do_nothing, free, pointer});
    return need_context();
}

typedef struct {
    void *to;
    const void *from;
    size_t bytes;
} Copy;

static void do_copy(void *argument) {
    Copy *copy = argument;
    memcpy(copy->to, copy->from, copy->bytes);
}

int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
    Copy *copy = malloc(sizeof *copy);
    *copy = (Copy){to, from, bytes};
    fake_cuda_enqueue(stream, (FakeWork){do_copy, free, copy});
    return need_context();
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
    return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
    return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
}
