/* The weights in memory. A file cannot be mapped in huge pages, so a library's contexts share one
 * copy that is. A context from lw_create_shared copies only the segments that its source lacks. */
#pragma once

#include "program.h"
#include "system.h"

/* Where one context reads each weight segment from. */
typedef struct weight_map {
    const lw_segment *segments;
    uint32_t segment_count;
    const char **starts;
    const struct weight_map *source; /* the map that it borrows from, or NULL */
    memory private_copy;             /* the segments that `source` lacks */
    bool retains_library_copy;
} weight_map;

static struct {
    lock mutex;
    int64_t reference_count;
    memory copy;
} library_weights;

/* Release the file's pages for the weights [begin, end), and those before them that a fault has
 * mapped again. */
static void release_file_pages(uint64_t begin, uint64_t end) {
    uint64_t from = begin < HUGE_PAGE_BYTES ? 0 : (begin / HUGE_PAGE_BYTES - 1) * HUGE_PAGE_BYTES;
    madvise((void *)(lw_weights + from), end - from, MADV_DONTNEED);
}

static uint64_t get_step_bytes(lw_segment segment, uint64_t done) {
    return segment.bytes - done < HUGE_PAGE_BYTES ? segment.bytes - done : HUGE_PAGE_BYTES;
}

static void copy_segment(lw_segment segment, char *destination) {
    for (uint64_t done = 0; done < segment.bytes; done += HUGE_PAGE_BYTES) {
        uint64_t offset = segment.offset + done, step = get_step_bytes(segment, done);
        memcpy(destination + done, lw_weights + offset, step);
        release_file_pages(offset, offset + step);
    }
}

static bool is_copy_of_segment(lw_segment segment, const char *candidate) {
    for (uint64_t done = 0; done < segment.bytes; done += HUGE_PAGE_BYTES) {
        uint64_t offset = segment.offset + done, step = get_step_bytes(segment, done);
        if (memcmp(candidate + done, lw_weights + offset, step)) return false;
        release_file_pages(offset, offset + step);
    }
    return true;
}

/* Return a copy of `segment` that `map` or one of its sources reads, or NULL. */
static const char *find_segment(const weight_map *map, lw_segment segment) {
    for (; map; map = map->source)
        for (uint32_t index = 0; index < map->segment_count; index++)
            if (map->segments[index].bytes == segment.bytes &&
                is_copy_of_segment(segment, map->starts[index]))
                return map->starts[index];
    return NULL;
}

/* Point `self` at the library's copy of the weights, or at the file if there is none. */
static void retain_library_weights(weight_map *self, uint32_t pid) {
    lw_segment all = {0, lw_tables.hot_weight_bytes};
    memory *copy = &library_weights.copy;
    acquire_lock(&library_weights.mutex, pid);
    if (!library_weights.reference_count && all.bytes >= HUGE_PAGE_THRESHOLD) {
        *copy = map_memory(all.bytes, false);
        if (copy->start) copy_segment(all, copy->start);
    }
    library_weights.reference_count++;
    const char *start = copy->start ? copy->start : lw_weights;
    for (uint32_t index = 0; index < self->segment_count; index++)
        self->starts[index] = start + self->segments[index].offset;
    self->retains_library_copy = true;
    release_lock(&library_weights.mutex);
}

/* Point `self` at the segments of its source, and copy the others, so that it never reads the
 * file's hot weights again. Return false if memory is exhausted. */
static bool borrow_weights(weight_map *self) {
    uint64_t missing_bytes = 0;
    for (uint32_t index = 0; index < self->segment_count; index++) {
        self->starts[index] = find_segment(self->source, self->segments[index]);
        if (!self->starts[index]) missing_bytes += self->segments[index].bytes;
    }
    self->private_copy = map_memory(missing_bytes, false);
    char *next = self->private_copy.start;
    if (!next) return false;
    for (uint32_t index = 0; index < self->segment_count; index++)
        if (!self->starts[index]) {
            copy_segment(self->segments[index], next);
            self->starts[index] = next;
            next += self->segments[index].bytes;
        }
    release_file_pages(0, lw_tables.hot_weight_bytes);
    return true;
}

static void release_weights(weight_map *self, uint32_t pid) {
    if (self->retains_library_copy) {
        acquire_lock(&library_weights.mutex, pid);
        if (!--library_weights.reference_count) unmap_memory(&library_weights.copy);
        release_lock(&library_weights.mutex);
    }
    unmap_memory(&self->private_copy);
    free(self->starts);
}

/* Return the address of the weight at `offset`. If it is hot, it is in segment `index`. */
static char *get_weight_address(const weight_map *self, uint32_t index, uint64_t offset) {
    if (offset >= lw_tables.hot_weight_bytes) return (char *)((uintptr_t)lw_weights + offset);
    return (char *)((uintptr_t)self->starts[index] - self->segments[index].offset + offset);
}
