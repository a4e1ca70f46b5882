/* The kernel ABI, and the tables that tir/linker/tables.py generates for runtime.c. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef int32_t (*lw_task)(void *closure, int64_t begin, int64_t end, char *thread_scratch);

typedef struct lw_stream lw_stream;

typedef struct lw_frame {
    /* Run `task` on subranges of [0, count). A task must not call this recursively. */
    int32_t (*parallel)(struct lw_frame *, lw_task task, void *closure, int64_t count);
    char *shared_scratch;
    char *thread_scratch; /* for the calling thread */
    const lw_stream *stream;
} lw_frame;

/* Returns 0, or 1 if an index read from a tensor was out of range. An offloaded kernel only sets
 * the frame's `stream`, and returns KERNEL_OFFLOADED. */
enum { KERNEL_OFFLOADED = 2 };
typedef int32_t lw_kernel(void *const *args, lw_frame *frame);

/* Each run computes an array of sizes: 0, the input symbols' values, the sizes that shapes need,
 * and then all others. An lw_size is `constant` plus the array's element `index`. */
typedef struct {
    uint32_t index;
    int64_t constant;
} lw_size;

static inline int64_t lw_min(int64_t left, int64_t right) { return left < right ? left : right; }
static inline int64_t lw_max(int64_t left, int64_t right) { return left > right ? left : right; }

/* A divisor is never negative, and counts as 1 where it is 0. */
static inline int64_t lw_floordiv(int64_t dividend, int64_t divisor) {
    return divisor ? dividend / divisor - (dividend % divisor < 0) : dividend;
}

/* A symbol is solved from the input axis whose size is scale * symbol + offset. */
typedef struct {
    uint32_t input, axis;
    int64_t scale, offset, min, max;
    const char *range;
} lw_symbol;

typedef struct {
    lw_size size;
    const char *text, *symbols; /* for error messages; NULL unless it is a dynamic input axis */
    bool depends_on_state;
} lw_axis;

typedef struct {
    const char *name; /* quoted */
    const lw_axis *axes;
    uint32_t rank;
} lw_tensor;

typedef enum {
    LW_INPUT, LW_OUTPUT, LW_ARENA, LW_WEIGHTS, LW_SIZE, LW_STATE, LW_NEXT_STATE
} lw_space;

typedef struct {
    lw_space space;
    uint32_t index; /* of the input, the output, the state or the weight segment */
    lw_size offset;
} lw_address;

typedef struct {
    lw_kernel *kernel;
    const char *label;
    uint32_t argument_count;
    uint32_t profile_index;
} lw_call;

/* A part of an error message: `text`, then `value` unless this is the last part. */
typedef struct {
    const char *text;
    lw_size value;
    bool is_last;
} lw_message;

typedef struct {
    const lw_size *shape, *byte_strides;
    uint32_t rank, itemsize;
} lw_region;

typedef enum {
    LW_CALL,          /* `call`, unless the size `size_index` is nonzero */
    LW_COMPUTE_SIZES, /* call `compute_sizes` */
    LW_LOAD_SIZE,     /* set the size `size_index` to the int64 at the address */
    LW_FAIL_IF,       /* fail with `message` if the size `size_index` is nonzero */
    LW_JUMP,          /* continue at the instruction `target` */
    LW_JUMP_IF,       /* the same, if the size `size_index` is nonzero */
    LW_JUMP_UNLESS,   /* the same, if the byte at the address is 0 */
    LW_CHECKPOINT,    /* save the `region` at the address */
    LW_RETURN
} lw_opcode;

typedef struct {
    lw_opcode opcode;
    uint32_t size_index;
    uint32_t address_index; /* of the address, or of a call's first argument */
    uint32_t target;
    union {
        lw_call call;
        void (*compute_sizes)(int64_t *sizes);
        const lw_message *message;
        lw_region region;
    };
} lw_instruction;

typedef struct {
    const lw_instruction *instructions;
    const lw_address *addresses;
    const lw_tensor *inputs;
    const lw_tensor *output_bounds; /* the largest shapes that the input shapes allow */
    const lw_tensor *outputs;       /* valid at the end of a run */
    const lw_symbol *symbols;
    void (*compute_shape_sizes)(int64_t *sizes), (*compute_call_sizes)(int64_t *sizes);
    const char *dynamic_reason; /* why a run needs shapes, or NULL if it does not */
    uint32_t call_count, input_count, output_count, symbol_count, shape_size_count;
    bool has_dynamic_input, has_state;
    uint64_t arena_offset; /* arenas are disjoint, so no entry overwrites another's zeros */
} lw_entry;

/* A symbol in the shape of a state. The context keeps its value between runs. */
typedef struct {
    const char *name;
    int64_t min, max;
    uint32_t size_index;
    bool is_set_by_input;
    lw_size next_value;
} lw_state_symbol;

typedef struct {
    int32_t symbol; /* an index of the state symbols, or -1 for the constant `extent` */
    int64_t extent, byte_stride, initial_byte_stride;
} lw_state_axis;

typedef struct {
    const char *name; /* quoted */
    const lw_state_axis *axes;
    uint32_t rank, itemsize;
    uint64_t offsets[2]; /* of its two buffers, which are equal if it is updated in place */
    uint64_t page_bytes; /* of each buffer if that consists of whole pages, and otherwise 0 */
    const lw_address *initial_value; /* NULL for zeros */
} lw_state;

typedef struct {
    const lw_state *states; /* the random state, if there is one, follows the first `count` */
    const lw_state_symbol *symbols;
    uint32_t count, symbol_count;
    bool has_random_state;
    uint64_t buffer_bytes, checkpoint_bytes;
} lw_state_layout;

typedef struct {
    const char *name;
    uint32_t word, bit;
} lw_feature;

/* Hot weights that are contiguous in memory. `offset` is a multiple of the cache line size. */
typedef struct {
    uint64_t offset, bytes;
} lw_segment;

typedef struct {
    uint64_t signature;
    const char *target;
    const lw_feature *features;
    const lw_entry *entries;
    const lw_segment *segments;
    lw_state_layout state;
    uint32_t feature_count, entry_count, segment_count, max_argument_count, max_size_count;
    int32_t main_entry;
    bool is_dynamic;
    uint64_t arena_bytes, shared_bytes, thread_bytes;
    uint64_t hot_weight_bytes; /* the rest are rarely read, and stay file-mapped */
} lw_program;

#pragma GCC visibility push(hidden)
extern const lw_program lw_tables;
extern const char lw_json[];
extern const char lw_weights[];
#pragma GCC visibility pop
