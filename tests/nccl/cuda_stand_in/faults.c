/* What a test can have go wrong. STAND_IN_FAULT names it, and the victim is LOCAL_RANK 1.
 *
 *   dies-starting    the victim dies during NCCL's start
 *   dies-joined      the victim dies after the join, before the first collective
 *   stalls-joined    the victim stops at that point, for 20 s
 *   dies-connecting  the victim dies while the first collective connects, and each other rank then
 *                    spends 3 s in one CUDA call
 *   no-imex          the GPUs claim NVLink across nodes, and there is no IMEX channel
 *
 * With STAND_IN_LAUNCHES, each rank writes its number of kernel launches to that path plus its
 * LOCAL_RANK. */
#include "stand_in.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static atomic_int has_joined;
static atomic_int launches;

static int is_set_to(const char *variable, const char *value) {
    const char *found = getenv(variable);
    return found && strcmp(found, value) == 0;
}

static int fault_is(const char *name) { return is_set_to("STAND_IN_FAULT", name); }
static int is_victim(void) { return is_set_to("LOCAL_RANK", "1"); }

int claims_fabric_handles(void) { return fault_is("no-imex"); }

/* The first allocations only try out what the driver can do. The third belongs to the start. */
void on_shared_memory_created(void) {
    static atomic_int created;
    if (fault_is("dies-starting") && is_victim() && ++created == 3) raise(SIGKILL);
}

void on_first_collective_near(void) {
    if (atomic_exchange(&has_joined, 1) || !is_victim()) return;
    if (fault_is("stalls-joined")) sleep(20);
    if (fault_is("dies-joined")) {
        /* Meanwhile the others enter NCCL, and wait there. */
        usleep(500000);
        raise(SIGKILL);
    }
}

void on_peer_memory_imported(void) {
    static atomic_int has_struck;
    if (!has_joined || !fault_is("dies-connecting") || atomic_exchange(&has_struck, 1)) return;
    if (is_victim()) {
        usleep(200000);
        raise(SIGKILL);
    }
    sleep(3);
}

void on_kernel_launched(void) { launches++; }

__attribute__((destructor)) static void write_launches(void) {
    const char *start = getenv("STAND_IN_LAUNCHES");
    if (!start) return;
    char path[4096];
    snprintf(path, sizeof path, "%s%s", start, getenv("LOCAL_RANK"));
    FILE *file = fopen(path, "w");
    if (!file) return;
    fprintf(file, "%d", launches);
    fclose(file);
}
