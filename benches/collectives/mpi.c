/* Open MPI's allreduce, timed as `tightknit bench` times ours.
 * Arguments are triples of bytes, iterations and warm-up; rank 0 prints a median for each. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    double difference = *(const double *)a - *(const double *)b;
    return (difference > 0) - (difference < 0);
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int at = 1; at + 2 < argc; at += 3) {
        int count = atoi(argv[at]) / sizeof(float), iterations = atoi(argv[at + 1]), warm_up = atoi(argv[at + 2]);
        float *input = malloc(count * sizeof *input), *output = malloc(count * sizeof *output);
        double *times = malloc(iterations * sizeof *times);
        if (!input || !output || !times) MPI_Abort(MPI_COMM_WORLD, 1);
        for (int place = 0; place < count; place++) input[place] = (rank + 1) * (place % 251), output[place] = -1;
        for (int call = -warm_up; call < iterations; call++) {
            double since = now_us();
            MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
            if (call >= 0) times[call] = now_us() - since;
        }
        for (int place = 0; place < count; place++)
            if (output[place] != size * (size + 1) / 2 * (place % 251)) MPI_Abort(MPI_COMM_WORLD, 1);
        qsort(times, iterations, sizeof *times, ascending);
        if (rank == 0) printf("%f\n", times[iterations / 2]);
        free(input), free(output), free(times);
    }
    return MPI_Finalize();
}
