/* Linux and CPU primitives for the runtime. System calls are made directly where glibc has several
 * versions of a wrapper, because a library binds to the oldest. */
#pragma once

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* ---- CPU features. Register indices match loopwright_runtime/cpu.py. ---- */

enum { CPU_WORDS = 6 };

#if defined(__x86_64__)
#include <cpuid.h>

static void lw_cpu_words(uint32_t words[CPU_WORDS]) {
    uint32_t subleaves = 0, state = 0, unused;
    __get_cpuid(1, &unused, &unused, &words[0], &words[1]);
    __get_cpuid_count(7, 0, &subleaves, &words[2], &words[3], &unused);
    if (subleaves >= 1) __get_cpuid_count(7, 1, &words[4], &unused, &unused, &unused);
    __get_cpuid(0x80000001, &unused, &unused, &words[5], &unused);
    /* Wide registers are usable only if the operating system saves them. */
    if (words[0] & bit_OSXSAVE) __asm__("xgetbv" : "=a"(state), "=d"(unused) : "c"(0));
    if ((state & 0x06) != 0x06) words[0] &= ~bit_AVX;
    if ((state & 0xe6) != 0xe6) words[2] &= ~bit_AVX512F;
}
static void pause_cpu(void) { __builtin_ia32_pause(); }
static uint64_t get_float_mode(void) { return __builtin_ia32_stmxcsr() & ~0x3fu; /* no flags */ }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((uint32_t)mode); }

#else

static void lw_cpu_words(uint32_t words[CPU_WORDS]) {
    words[0] = (uint32_t)getauxval(AT_HWCAP);
    words[1] = (uint32_t)getauxval(AT_HWCAP2);
}
static void pause_cpu(void) { __asm__ volatile("isb"); /* `yield` does not pause most cores */ }
static uint64_t get_float_mode(void) { return __builtin_arm_rsr64("fpcr"); }
static void set_float_mode(uint64_t mode) { __builtin_arm_wsr64("fpcr", mode); }

#endif

static int64_t read_clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static int64_t get_time_ns(void) { return read_clock_ns(CLOCK_MONOTONIC); }

/* ---- Futexes and locks ---- */

static void futex_wait(_Atomic uint32_t *word, uint32_t value) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

static void futex_wake(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

/* A fork-safe mutex: it stores its owner's process id, so a child process sees it as unlocked. */
typedef struct {
    _Atomic uint32_t owner, waiters;
} lock;

static bool try_acquire_lock(lock *self, uint32_t pid) {
    return atomic_exchange(&self->owner, pid) != pid;
}

static void acquire_lock(lock *self, uint32_t pid) {
    while (!try_acquire_lock(self, pid)) {
        atomic_fetch_add(&self->waiters, 1);
        futex_wait(&self->owner, pid);
        atomic_fetch_sub(&self->waiters, 1);
    }
}

static void release_lock(lock *self) {
    atomic_store(&self->owner, 0);
    if (atomic_load(&self->waiters)) futex_wake(&self->owner);
}

/* ---- CPU affinity and quotas ---- */

enum { MAX_CORES = 4096 };

typedef struct {
    uint64_t words[MAX_CORES / 64];
} core_set;

static bool has_core(const core_set *set, int32_t core) {
    return core >= 0 && core < MAX_CORES && set->words[core / 64] >> core % 64 & 1;
}

static void add_core(core_set *set, int32_t core) { set->words[core / 64] |= 1ull << core % 64; }

static int32_t count_cores(const core_set *set) {
    int32_t count = 0;
    for (int word = 0; word < MAX_CORES / 64; word++)
        count += __builtin_popcountll(set->words[word]);
    return count;
}

static core_set get_affinity(void) {
    core_set set = {0};
    syscall(SYS_sched_getaffinity, 0, sizeof set, &set);
    return set;
}

static void set_affinity(const core_set *set) {
    syscall(SYS_sched_setaffinity, 0, sizeof *set, set);
}

/* Read the file `directory`/`name` into `text` and return it, or "" if it cannot be read. */
static char *read_text(const char *directory, const char *name, char *text, size_t size) {
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = file < 0 ? 0 : read(file, text, size - 1);
    if (file >= 0) close(file);
    text[length > 0 ? length : 0] = 0;
    return text;
}

/* Limit `cores` to the integer CPU quota of the cgroup `group` and its ancestors. A container may
 * see its own group at `mount` instead of at its path; visiting the ancestors covers that case. */
static int64_t apply_cgroup_quota(const char *mount, const char *group, int64_t cores) {
    char directory[PATH_MAX], text[64], *rest;
    snprintf(directory, sizeof directory, "%s%s", mount, group);
    for (;;) {
        int64_t quota = strtoll(read_text(directory, "cpu.max", text, sizeof text), &rest, 10);
        int64_t period = strtoll(rest, NULL, 10);
        if (!*text) { /* cgroup v1 */
            quota = strtoll(read_text(directory, "cpu.cfs_quota_us", text, sizeof text), NULL, 10);
            period = strtoll(read_text(directory, "cpu.cfs_period_us", text, sizeof text), NULL, 10);
        }
        if (quota > 0 && period > 0 && quota / period < cores) cores = quota / period;
        char *parent = strrchr(directory + strlen(mount), '/');
        if (!parent) return cores;
        *parent = 0;
    }
}

/* Limit `cores` to the CPU quota, rounded down because one throttled thread stalls all the others.
 * `proc` is /proc/self and `mount` is /sys/fs/cgroup. */
static int32_t limit_to_cpu_quota(int64_t cores, const char *proc, const char *mount) {
    char text[8192], cpu_mount[PATH_MAX], *lines = read_text(proc, "cgroup", text, sizeof text);
    snprintf(cpu_mount, sizeof cpu_mount, "%s/cpu", mount);
    while (lines) { /* each line is "id:controller,controller:path" */
        char *group = strsep(&lines, "\n");
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group) continue;
        if (!*controllers) cores = apply_cgroup_quota(mount, group, cores);
        while (controllers)
            if (!strcmp(strsep(&controllers, ","), "cpu"))
                cores = apply_cgroup_quota(cpu_mount, group, cores);
    }
    return cores > 1 ? (int32_t)cores : 1;
}

/* ---- Memory ---- */

enum { MAX_PAGE_BYTES = 64 << 10, HUGE_PAGE_BYTES = 2 << 20, HUGE_PAGE_THRESHOLD = 256 << 10 };

static uint64_t round_up(uint64_t bytes, uint64_t unit) { return (bytes + unit - 1) / unit * unit; }

typedef struct {
    char *start; /* NULL if allocation failed */
    void *mapped;
    size_t mapped_bytes;
} memory;

/* Map zeroed memory. Huge pages reduce TLB misses and map evenly onto the L2 cache's sets.
 * If `is_sparse`, most of it may never be touched, so it is exempt from overcommit accounting. */
static memory map_memory(uint64_t bytes, bool is_sparse) {
    bool huge = bytes >= HUGE_PAGE_THRESHOLD;
    size_t size = huge ? round_up(bytes, HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES : bytes + 1;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (is_sparse ? MAP_NORESERVE : 0);
    void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (mapped == MAP_FAILED) return (memory){0};
    char *start = huge ? (char *)round_up((uintptr_t)mapped, HUGE_PAGE_BYTES) : mapped;
    if (huge) madvise(start, size - HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    return (memory){start, mapped, size};
}

static void unmap_memory(memory *self) {
    if (self->start) munmap(self->mapped, self->mapped_bytes);
    *self = (memory){0};
}
