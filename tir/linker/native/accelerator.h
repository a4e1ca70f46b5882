/* Run a kernel's instruction stream through the context's driver. The stream's regions are staged
 * in device memory, where each constant is uploaded only once. */
#pragma once

#include "errors.h"
#include "program.h"
#include "system.h"

enum { INSTRUCTION_BYTES = 16, DRAM_BASE_SHIFT = 26, DEVICE_ALIGNMENT = 4096 };

/* The records that tir/vta/embedding.py writes. The first regions are the kernel's arguments. */
typedef struct {
    uint64_t bytes;
    uint32_t data_offset; /* of its contents in the lw_stream, or 0 for an argument */
    bool is_input, is_output;
} lw_stream_region;

typedef struct {
    uint32_t instruction_index, region_index, element_bytes;
} lw_relocation;

struct lw_stream {
    uint32_t region_count, relocation_count;
    uint64_t instruction_count;
    lw_stream_region regions[]; /* then the relocations, then the instructions */
};

/* Holds the constant at `constant`, or if that is NULL, any region of this index and size. */
typedef struct device_buffer {
    const void *constant;
    uint32_t region_index;
    lw_allocation allocation;
    struct device_buffer *next;
} device_buffer;

typedef struct {
    lw_driver driver;
    device_buffer *buffers;
} accelerator;

static void release_device_buffers(accelerator *self) {
    for (device_buffer *buffer; (buffer = self->buffers); free(buffer)) {
        self->buffers = buffer->next;
        if (self->driver.release) self->driver.release(&buffer->allocation);
    }
}

/* Return the buffer for a region, allocating it at its first use, or NULL on failure. */
static device_buffer *get_device_buffer(accelerator *self, const void *constant,
                                        uint32_t region_index, uint64_t bytes, lw_error *error) {
    for (device_buffer *buffer = self->buffers; buffer; buffer = buffer->next)
        if (buffer->constant == constant && buffer->allocation.bytes == bytes &&
            (constant || buffer->region_index == region_index))
            return buffer;
    device_buffer *buffer = aligned_alloc(_Alignof(device_buffer), sizeof *buffer);
    lw_allocation allocation = {self->driver.state, bytes};
    bool is_allocated = buffer && !self->driver.allocate(&allocation);
    /* The smallest element has 4 bytes, and an instruction addresses 2**32 elements. */
    if (!is_allocated || !allocation.memory || allocation.address % DEVICE_ALIGNMENT ||
        allocation.address + bytes > 4ull << 32) {
        if (is_allocated && self->driver.release) self->driver.release(&allocation);
        free(buffer);
        report_error(error, LW_ACCELERATOR_FAILED,
                     "the accelerator's driver did not allocate %llu bytes at a multiple of %d "
                     "below 16 GiB", (unsigned long long)bytes, DEVICE_ALIGNMENT);
        return NULL;
    }
    *buffer = (device_buffer){constant, region_index, allocation, self->buffers};
    if (constant) memcpy(allocation.memory, constant, bytes);
    return self->buffers = buffer;
}

/* Run `stream` on `args`, whose spaces are in `addresses`. */
static int run_stream(accelerator *self, const lw_stream *stream, void *const *args,
                      const lw_address *addresses, lw_error *error) {
    if (!self->driver.run)
        return report_error(error, LW_ACCELERATOR_FAILED,
                            "the library was built for \"%s\", but the context has no driver: "
                            "call lw_set_driver, or load the library in Python to simulate it",
                            lw_tables.target);
    device_buffer *buffers[stream->region_count];
    for (uint32_t index = 0; index < stream->region_count; index++) {
        const lw_stream_region *region = &stream->regions[index];
        if (!region->bytes || !(region->is_input || region->is_output)) continue;
        const void *data = region->data_offset ? (const char *)stream + region->data_offset
                                               : args[index];
        bool is_constant = region->data_offset || addresses[index].space == LW_WEIGHTS;
        buffers[index] = get_device_buffer(self, is_constant ? data : NULL, index, region->bytes,
                                           error);
        if (!buffers[index]) return LW_ACCELERATOR_FAILED;
        if (region->is_input && !is_constant)
            memcpy(buffers[index]->allocation.memory, data, region->bytes);
    }
    const lw_relocation *relocations = (const void *)&stream->regions[stream->region_count];
    device_buffer *code = get_device_buffer(self, NULL, UINT32_MAX,
                                            stream->instruction_count * INSTRUCTION_BYTES, error);
    if (!code) return LW_ACCELERATOR_FAILED;
    uint64_t(*words)[2] = code->allocation.memory;
    memcpy(words, &relocations[stream->relocation_count], code->allocation.bytes);
    for (uint32_t index = 0; index < stream->relocation_count; index++) {
        lw_relocation relocation = relocations[index];
        uint64_t base = buffers[relocation.region_index]->allocation.address;
        words[relocation.instruction_index][0] += base / relocation.element_bytes << DRAM_BASE_SHIFT;
    }
    lw_job job = {self->driver.state, code->allocation.address, stream->instruction_count,
                  {"the accelerator's driver reported a failure"}};
    if (self->driver.run(&job))
        return report_error(error, LW_ACCELERATOR_FAILED, "%.511s", job.error.message);
    for (uint32_t index = 0; index < stream->region_count; index++)
        if (stream->regions[index].bytes && stream->regions[index].is_output)
            memcpy(args[index], buffers[index]->allocation.memory, stream->regions[index].bytes);
    return LW_OK;
}
