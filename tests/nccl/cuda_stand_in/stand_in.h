/* A stand-in for the CUDA driver, on which NVIDIA's real libnccl.so.2 runs without a GPU.
 *
 * Device memory is host memory, and the GPUs are those of the fake NVML. NCCL's bootstrap, topology
 * search, split, proxy threads, lazy connections, argument checks, revoke and abort are all real.
 * Kernels do nothing and streams are always idle, so results on two or more ranks are wrong.
 *
 *   driver.c          the driver's devices, contexts, streams and plain memory
 *   virtual_memory.c  the memory that NCCL shares between ranks
 *   runtime.c         replacements for the CUDA runtime, which is linked into libnccl.so.2
 *   redirect.c        points that runtime's functions at the replacements
 *   faults.c          what a test can have go wrong
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <stddef.h>

/* ---- driver.c ---- */

int device_count(void);
int current_device(void);
void set_current_device(int ordinal);
/* As in 0000:10:00.0. */
const char *bus_id(int ordinal);
/* Whether a stream is being captured. NCCL's own streams join the capture, so it holds for all. */
int is_capturing(void);

/* ---- redirect.c ---- */

/* Does nothing until NCCL is loaded, and nothing after the first time. */
void redirect_runtime(void);
/* A function of this library by its name, or NULL. */
void *own_function(const char *name);
/* Stands in for every call that need not do anything. */
int succeed(void);

/* ---- faults.c. Each is called at the point of a rank's life that it names. ---- */

void on_shared_memory_created(void);
void on_first_collective_near(void);
void on_peer_memory_imported(void);
void on_kernel_launched(void);
/* Whether the GPUs claim NVLink across nodes, for which there is no IMEX channel. */
int claims_fabric_handles(void);
