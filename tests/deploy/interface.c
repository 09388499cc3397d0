/* Uses two exports as an application would, and misuses them as one might by mistake.
 *
 * `counter` adds its input to a running total, and gives the total. `lookup` gathers from a table.
 */
#define _POSIX_C_SOURCE 200809L

#include <assert.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "counter.h"
#include "lookup.h"

enum { FENCE = 4096, LITTER = 0xA5, THREADS = COUNTER_THREADS };

static unsigned char *arena;
static int total, waits;

static void *read_all(const char *path, size_t size) {
    FILE *file = fopen(path, "rb");
    void *contents = malloc(size);
    assert(file && fread(contents, 1, size, file) == size && fgetc(file) == EOF);
    fclose(file);
    return contents;
}

static unsigned char *littered(size_t size) {
    void *block;
    assert(!posix_memalign(&block, COUNTER_ALIGNMENT, size + 2 * FENCE));
    return (unsigned char *)memset(block, LITTER, size + 2 * FENCE) + FENCE;
}

static void add(int amount) {
    int32_t *input = counter_data(arena, &counter_inputs[0]);
    int32_t *output = counter_data(arena, &counter_outputs[0]);
    int count = counter_inputs[0].shape[0];
    for (int index = 0; index < count; index++) input[index] = amount * index;
    assert(counter_run(arena) == 0);
    total += amount;
    for (int index = 0; index < count; index++) assert(output[index] == total * index + 1);
}

static void wait_for_work(void *semaphore) {
    __atomic_fetch_add(&waits, 1, __ATOMIC_RELAXED);
    sem_wait(semaphore);
}
static void post_work(void *semaphore) { sem_post(semaphore); }
static void yield_core(void) { sched_yield(); }
static void *worker(void *number) { return (void *)(intptr_t)counter_work(arena, (size_t)number); }

static void add_on_threads(size_t shared, size_t started) {
    sem_t semaphore;
    pthread_t workers[THREADS];
    counter_waiting waiting = {&semaphore, wait_for_work, post_work, yield_core};
    sem_init(&semaphore, 0, 0);
    assert(counter_share(arena, THREADS + 1, &waiting) == COUNTER_BAD_THREADS);
    assert(counter_share(arena, 0, &waiting) == COUNTER_BAD_THREADS);
    assert(counter_share(arena, shared, &waiting) == 0);
    assert(counter_share(arena, shared, &waiting) == COUNTER_BAD_THREADS);
    assert(counter_work(arena, 0) == COUNTER_BAD_THREADS);
    assert(counter_work(arena, shared) == COUNTER_BAD_THREADS);
    waits = 0;
    for (size_t n = 1; n < started; n++) assert(!pthread_create(&workers[n], 0, worker, (void *)n));
    /* Begin with the workers asleep. */
    struct timespec moment = {0, 1000000};
    while (__atomic_load_n(&waits, __ATOMIC_RELAXED) < (int)started - 1) nanosleep(&moment, NULL);
    for (int turn = 0; turn < 100; turn++) add(turn % 3);
    counter_stop(arena);
    for (size_t n = 1; n < started; n++) {
        void *status;
        assert(!pthread_join(workers[n], &status) && !status);
    }
    sem_destroy(&semaphore);
}

int main(void) {
    char *weights = read_all("counter.weights", COUNTER_WEIGHTS_BYTES);
    char *table = read_all("lookup.weights", LOOKUP_WEIGHTS_BYTES);
    arena = littered(COUNTER_ARENA_BYTES);
    assert(counter_supported());
    assert(counter_run(arena) == COUNTER_BAD_STATE);
    assert(counter_init(NULL, weights, COUNTER_WEIGHTS_BYTES) == COUNTER_BAD_ARENA);
    assert(counter_init(arena + 8, weights, COUNTER_WEIGHTS_BYTES) == COUNTER_BAD_ARENA);
    assert(counter_init(arena, weights, COUNTER_WEIGHTS_BYTES - 1) == COUNTER_BAD_WEIGHTS);
    assert(counter_init(arena, table, COUNTER_WEIGHTS_BYTES) == COUNTER_BAD_WEIGHTS);
    assert(counter_init(arena, weights, COUNTER_WEIGHTS_BYTES) == 0);

    add(2);
    void *saved = memcpy(malloc(COUNTER_STATE_BYTES), counter_state(arena), COUNTER_STATE_BYTES);
    add_on_threads(THREADS, THREADS);
    add(1);
    add_on_threads(THREADS, 2);
    add_on_threads(2, 2);
    assert(counter_init(arena, weights, COUNTER_WEIGHTS_BYTES) == 0);
    total = 0;
    add(5);
    memcpy(counter_state(arena), saved, COUNTER_STATE_BYTES);
    total = 2;
    add(5);
    for (int index = 0; index < FENCE; index++) {
        assert(arena[-1 - index] == LITTER && arena[COUNTER_ARENA_BYTES + index] == LITTER);
    }

    void *other = littered(LOOKUP_ARENA_BYTES);
    assert(lookup_init(other, table, LOOKUP_WEIGHTS_BYTES) == 0);
    int64_t *index = lookup_data(other, &lookup_inputs[0]);
    *index = 10000;
    int status = lookup_run(other);
    assert(status > 0);
    *index = -2;
    assert(lookup_run(other) == 0 && *(float *)lookup_data(other, &lookup_outputs[0]) == 9998);
    printf("%s\n%s\n", lookup_inputs[0].name, lookup_error(status));
    return 0;
}
