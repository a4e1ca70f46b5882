/* The work-stealing thread pool. A parallel region assigns each thread the same partition of its
 * loop every time, so a layer finds the previous layer's output in that core's cache. A partition
 * has a few chunks: its owner claims them from the front, and idle threads from the back. The
 * caller waits for chunks, not threads, so a sleeping or descheduled worker delays only the chunks
 * that it has claimed. */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include "program.h"
#include "stack.h"
#include "system.h"

enum {
    MAX_CHUNKS = 16,
    SPIN_NANOSECONDS = 1000000, /* longer than the interval between consecutive runs */
    SPINS_BETWEEN_CHECKS = 64,
    CALLER_ASLEEP = 1 << 30,
    FALSE_SHARING_BYTES = 128 /* cache lines are fetched in pairs */
};

typedef struct pool pool;

/* A thread and its partition. Dispatching or completing a partition transfers one cache line. */
typedef struct {
    /* The unclaimed chunks [front, back), as front << 16 | back. The caller's release store
     * publishes the non-atomic fields, and only a thread that has claimed chunks reads them. */
    _Alignas(FALSE_SHARING_BYTES) _Atomic uint32_t unclaimed;
    _Atomic uint32_t unfinished; /* chunks, plus CALLER_ASLEEP */
    _Atomic uint32_t asleep;
    _Atomic int32_t status;
    lw_task task;
    void *closure;
    int64_t begin, length;
    uint64_t float_mode;
    uint32_t chunk_count;

    _Alignas(FALSE_SHARING_BYTES) pool *pool;
    char *scratch;
    pthread_t thread;
    int32_t bound_core;       /* -1: any core in the pool's set */
    _Atomic int32_t last_core; /* a hint for threads that wait for this one */
} worker;

struct pool {
    lw_frame frame; /* first, so that `run_parallel` can cast it to the pool */
    worker *workers; /* workers[0] is the calling thread */
    int32_t threads, started;
    uint32_t pid; /* the process that started the threads */
    bool oversubscribed;     /* more threads than cores */
    bool bound;
    _Atomic bool stopping;
    core_set cores;
};

static uint32_t count_chunks(uint32_t range) { return (range & 0xffff) - (range >> 16); }

static int64_t get_chunk_start(const worker *owner, uint32_t chunk) {
    return owner->begin + owner->length * chunk / owner->chunk_count;
}

/* Run the unclaimed chunks of `owner`. Claiming half at a time makes few calls but balances
 * well. */
static void run_partition(worker *self, worker *owner) {
    uint32_t unclaimed = atomic_load_explicit(&owner->unclaimed, memory_order_relaxed);
    while (count_chunks(unclaimed)) {
        uint32_t count = (count_chunks(unclaimed) + 1) / 2;
        uint32_t first = owner == self ? unclaimed >> 16 : (unclaimed & 0xffff) - count;
        uint32_t rest = owner == self ? unclaimed + (count << 16) : unclaimed - count;
        if (!atomic_compare_exchange_weak_explicit(&owner->unclaimed, &unclaimed, rest,
                                                   memory_order_acquire, memory_order_relaxed))
            continue;
        /* A result must not depend on which thread computes it. */
        if (get_float_mode() != owner->float_mode) set_float_mode(owner->float_mode);
        int32_t status = owner->task(owner->closure, get_chunk_start(owner, first),
                                     get_chunk_start(owner, first + count), self->scratch);
        if (status) atomic_store_explicit(&owner->status, status, memory_order_relaxed);
        if (atomic_fetch_sub_explicit(&owner->unfinished, count, memory_order_release) ==
            (CALLER_ASLEEP | count))
            futex_wake(&owner->unfinished);
        unclaimed = atomic_load_explicit(&owner->unclaimed, memory_order_relaxed);
    }
}

static void run_all_partitions(worker *self) {
    worker *first = self->pool->workers, *end = first + self->pool->threads, *owner = self;
    int32_t core = sched_getcpu();
    if (core != atomic_load_explicit(&self->last_core, memory_order_relaxed))
        atomic_store_explicit(&self->last_core, core, memory_order_relaxed);
    do {
        run_partition(self, owner);
        owner = owner + 1 == end ? first : owner + 1;
    } while (owner != self);
}

typedef struct {
    uint32_t spins;
    int64_t deadline;
} spin_state;

/* Spin once while waiting for `other`. Return false once the spin timeout has expired. */
static bool spin_once(spin_state *self, worker *other) {
    pause_cpu();
    if (++self->spins % SPINS_BETWEEN_CHECKS) return true;
    /* Yield only to the pool's threads: another process would keep the core for a time slice. */
    if (other->pool->oversubscribed ||
        sched_getcpu() == atomic_load_explicit(&other->last_core, memory_order_relaxed))
        sched_yield();
    int64_t now = get_time_ns();
    if (!self->deadline) self->deadline = now + SPIN_NANOSECONDS;
    return now < self->deadline;
}

static void bind_thread(const worker *self) {
    core_set one = {0};
    if (self->bound_core >= 0) add_core(&one, self->bound_core);
    set_affinity(self->bound_core >= 0 ? &one : &self->pool->cores);
}

static bool should_wake(worker *self) {
    return count_chunks(atomic_load_explicit(&self->unclaimed, memory_order_relaxed)) ||
           atomic_load_explicit(&self->pool->stopping, memory_order_relaxed);
}

static void *run_worker(void *argument) {
    worker *self = argument;
    if (self->pool->bound) bind_thread(self);
    while (!atomic_load_explicit(&self->pool->stopping, memory_order_relaxed)) {
        spin_state wait = {0};
        while (!should_wake(self) && spin_once(&wait, self->pool->workers)) {}
        if (!should_wake(self)) {
            /* Pairs with the fence in `wake_workers`: either this thread sees the work, or the
             * caller sees `asleep`. */
            atomic_store_explicit(&self->asleep, 1, memory_order_relaxed);
            atomic_thread_fence(memory_order_seq_cst);
            if (!should_wake(self)) futex_wait(&self->asleep, 1);
            atomic_store_explicit(&self->asleep, 0, memory_order_relaxed);
        }
        run_all_partitions(self);
    }
    return NULL;
}

static void wake_workers(pool *self, int32_t threads) {
    atomic_thread_fence(memory_order_seq_cst);
    for (worker *member = self->workers + 1; member < self->workers + threads; member++)
        if (atomic_load_explicit(&member->asleep, memory_order_relaxed)) {
            atomic_store(&member->asleep, 0);
            futex_wake(&member->asleep);
        }
}

static int32_t wait_for_partition(worker *owner) {
    spin_state wait = {0};
    while (atomic_load_explicit(&owner->unfinished, memory_order_acquire) & ~CALLER_ASLEEP)
        if (!spin_once(&wait, owner)) {
            uint32_t remaining =
                atomic_fetch_or(&owner->unfinished, CALLER_ASLEEP) & ~CALLER_ASLEEP;
            if (remaining) futex_wait(&owner->unfinished, remaining | CALLER_ASLEEP);
        }
    return atomic_load_explicit(&owner->status, memory_order_relaxed);
}

static int32_t run_parallel(lw_frame *frame, lw_task task, void *closure, int64_t count) {
    pool *self = (pool *)frame;
    if (count <= 0) return 0;
    int32_t threads = count < self->threads ? (int32_t)count : self->threads;
    if (threads == 1) return task(closure, 0, count, frame->thread_scratch);

    int64_t base_length = count / threads, remainder = count % threads;
    uint64_t mode = get_float_mode();
    for (int32_t index = 0; index < threads; index++) {
        worker *owner = &self->workers[index];
        owner->task = task;
        owner->closure = closure;
        owner->float_mode = mode;
        owner->begin = index * base_length + (index < remainder ? index : remainder);
        owner->length = base_length + (index < remainder);
        owner->chunk_count = owner->length < MAX_CHUNKS ? (uint32_t)owner->length : MAX_CHUNKS;
        atomic_store_explicit(&owner->status, 0, memory_order_relaxed);
        atomic_store_explicit(&owner->unfinished, owner->chunk_count, memory_order_relaxed);
        atomic_store_explicit(&owner->unclaimed, owner->chunk_count, memory_order_release);
    }
    wake_workers(self, threads);
    run_all_partitions(self->workers);
    int32_t status = 0;
    for (int32_t index = 0; index < threads; index++)
        status |= wait_for_partition(&self->workers[index]);
    return status;
}

/* Assign the scratch memory of the next parallel regions. Spinning workers read these cache lines,
 * so they are written only if the memory differs. */
static void set_scratch(pool *self, char *shared, char *first_thread, uint64_t thread_bytes) {
    if (self->frame.shared_scratch == shared && self->frame.thread_scratch == first_thread) return;
    self->frame.shared_scratch = shared;
    self->frame.thread_scratch = first_thread;
    for (int32_t index = 0; index < self->threads; index++)
        self->workers[index].scratch = first_thread + index * thread_bytes;
}

static void stop_workers(pool *self, uint32_t pid) {
    if (self->pid != pid) return; /* after fork, the threads belong to the parent */
    atomic_store(&self->stopping, true);
    wake_workers(self, self->started);
    for (int32_t index = 1; index < self->started; index++)
        pthread_join(self->workers[index].thread, NULL);
    self->pid = 0;
}

/* Start the workers unless they exist in process `pid`: fork does not copy threads, and may occur
 * during a parallel region. Return 0 or an errno. */
static int start_workers(pool *self, uint32_t pid) {
    if (self->pid == pid) return 0;
    self->pid = pid;
    atomic_store(&self->stopping, false);
    for (worker *member = self->workers; member < self->workers + self->threads; member++) {
        atomic_store(&member->unclaimed, 0);
        atomic_store(&member->asleep, 0);
        atomic_store(&member->last_core, -1);
    }
    /* Block signals so that the program's own threads receive them, except for faults. */
    sigset_t blocked, previous_mask;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    sigdelset(&blocked, SIGFPE);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous_mask);
    pthread_attr_t attributes; /* the default stack size follows `ulimit -s` */
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error_number = 0;
    for (self->started = 1; self->started < self->threads; self->started++) {
        worker *next = &self->workers[self->started];
        if ((error_number = pthread_create(&next->thread, &attributes, run_worker, next))) break;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous_mask, NULL);
    if (error_number) stop_workers(self, pid);
    return error_number;
}
