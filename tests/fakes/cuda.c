/* A fake CUDA driver whose device memory is host memory. It sees CUDA_VISIBLE_DEVICES. One thread
 * does the queued work of all streams, so a result is there only after a wait, as on a GPU. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_READY = 600 };

typedef struct Work {
    void (*run)(void *);
    void *argument;
    struct Work *next;
} Work;

static _Thread_local void *current_context, *pushed[4];
static _Thread_local int depth;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static Work *first, **last = &first;
static atomic_int unfinished;

int fake_cuda_current_device(void) { return (int)(size_t)current_context - 1; }

void fake_cuda_enqueue(void (*run)(void *), void *argument) {
    Work *work = malloc(sizeof *work);
    *work = (Work){run, argument, NULL};
    pthread_mutex_lock(&lock);
    unfinished++;
    *last = work, last = &work->next;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

static void *do_work(void *unused) {
    for (pthread_mutex_lock(&lock);; pthread_cond_broadcast(&changed)) {
        while (!first) pthread_cond_wait(&changed, &lock);
        Work *work = first;
        if (!(first = work->next)) last = &first;
        pthread_mutex_unlock(&lock);
        work->run(work->argument);
        free(work);
        pthread_mutex_lock(&lock);
        unfinished--;
    }
    return unused;
}

static int in_context(void) { return current_context ? SUCCESS : INVALID_CONTEXT; }

static int visible_devices(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    int count = list && *list;
    for (; list && *list; list++) count += *list == ',';
    return count;
}

int cuInit(unsigned flags) {
    pthread_t worker;
    if (flags != 0 || visible_devices() == 0) return NO_DEVICE;
    return pthread_create(&worker, NULL, do_work, NULL);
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
    if (depth == 4) return INVALID_CONTEXT;
    pushed[depth++] = current_context;
    current_context = context;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(void **context) {
    *context = current_context;
    current_context = pushed[--depth];
    return SUCCESS;
}

/* A context left current would change the device of the program that called us. */
__attribute__((destructor)) static void check_contexts_were_popped(void) {
    if (depth != 0) abort();
}

int cuCtxSynchronize(void) {
    pthread_mutex_lock(&lock);
    while (unfinished) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
    return in_context();
}

int cuStreamCreate(void **stream, unsigned flags) {
    *stream = &first;
    return flags == 1 ? in_context() : INVALID_VALUE;
}

int cuStreamQuery(void *stream) { return (void)stream, unfinished ? NOT_READY : in_context(); }
int cuStreamSynchronize(void *stream) { return (void)stream, cuCtxSynchronize(); }
int cuStreamDestroy_v2(void *stream) { return stream ? in_context() : INVALID_VALUE; }

int cuMemAlloc_v2(void **pointer, size_t bytes) {
    *pointer = malloc(bytes);
    return bytes ? in_context() : INVALID_VALUE;
}

int cuMemFree_v2(void *pointer) {
    free(pointer);
    return in_context();
}

int cuMemAllocAsync(void **pointer, size_t bytes, void *stream) { return (void)stream, cuMemAlloc_v2(pointer, bytes); }

int cuMemFreeAsync(void *pointer, void *stream) {
    fake_cuda_enqueue(free, pointer);
    return (void)stream, in_context();
}

typedef struct {
    void *to;
    const void *from;
    size_t bytes;
} Copy;

static void do_copy(void *argument) {
    Copy *copy = argument;
    memcpy(copy->to, copy->from, copy->bytes);
    free(copy);
}

int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
    Copy *copy = malloc(sizeof *copy);
    *copy = (Copy){to, from, bytes};
    fake_cuda_enqueue(do_copy, copy);
    return (void)stream, in_context();
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
    return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
    return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
}
