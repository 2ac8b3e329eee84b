/* The fake NCCL as it was before 2.18. */
#define OLD_NCCL
#include "nccl.c"
