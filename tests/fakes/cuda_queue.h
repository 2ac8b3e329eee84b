/* What the fake CUDA driver offers to the fake NCCL, in place of kernels. */

/* One piece of work on the GPU. */
typedef struct {
    /* Does it. In a graph it is called at every replay. */
    void (*run)(void *argument);
    /* Frees the argument, once the work is done or its graph is destroyed. */
    void (*release)(void *argument);
    void *argument;
} FakeWork;

/* The ordinal of the thread's current device, or -1. */
int fake_cuda_current_device(void);
int fake_cuda_is_capturing(void *stream);
/* Queues the work, or adds it to the graph that the stream is being captured into. */
void fake_cuda_enqueue(void *stream, FakeWork work);
