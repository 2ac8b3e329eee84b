/* NCCL links the CUDA runtime statically, and that runtime would talk to a driver through calls
 * that are not documented. So in this process's memory, each of its functions is overwritten with a
 * jump to a replacement. The file on disk is not touched.
 *
 * STAND_IN_SYMBOLS names a file of lines `ADDRESS NAME`: the runtime's functions as `nm` lists them. */
#include "stand_in.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int succeed(void) { return 0; }

void *own_function(const char *name) {
    static void *library;
    if (!library) library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return dlsym(library, name);
}

static void give_up(const char *what) {
    perror(what);
    abort();
}

static void write_jump(unsigned char *from, void *to) {
#if defined(__x86_64__)
    /* movabs rax, to; jmp rax */
    unsigned char jump[12] = {0x48, 0xB8, [10] = 0xFF, 0xE0};
    memcpy(jump + 2, &to, sizeof to);
#else
#error "the stand-in for CUDA needs x86-64"
#endif
    uintptr_t page = (uintptr_t)from & -(uintptr_t)getpagesize();
    size_t bytes = (uintptr_t)from + sizeof jump - page;
    if (mprotect((void *)page, bytes, PROT_READ | PROT_WRITE | PROT_EXEC) != 0) give_up("mprotect");
    memcpy(from, jump, sizeof jump);
}

static int note_nccl_base(struct dl_phdr_info *library, size_t size, void *base) {
    if (strstr(library->dlpi_name, "libnccl.so")) *(uintptr_t *)base = library->dlpi_addr;
    return 0;
}

void redirect_runtime(void) {
    static int is_done;
    uintptr_t base = 0;
    dl_iterate_phdr(note_nccl_base, &base);
    if (is_done || !base) return;
    is_done = 1;

    FILE *symbols = fopen(getenv("STAND_IN_SYMBOLS"), "r");
    if (!symbols) give_up("STAND_IN_SYMBOLS");
    uintptr_t offset;
    char name[200];
    while (fscanf(symbols, "%" SCNxPTR " %199s", &offset, name) == 2) {
        char replacement_name[sizeof name + 8];
        snprintf(replacement_name, sizeof replacement_name, "replace_%s", name);
        void *replacement = own_function(replacement_name);
        write_jump((unsigned char *)(base + offset), replacement ? replacement : (void *)succeed);
    }
    fclose(symbols);
}
