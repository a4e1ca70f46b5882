#ifndef LOOPWRIGHT_INTERFACE_H
#define LOOPWRIGHT_INTERFACE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Status values that the functions below return. */
enum {
    LW_OK = 0,
    LW_INDEX_OUT_OF_RANGE = 1, /* or an integer divisor is 0; the outputs are not valid */
    LW_BAD_ARGUMENT = 2,
    LW_UNSUPPORTED_CPU = 3,
    LW_OUT_OF_RESOURCES = 4,  /* memory or threads */
    LW_SIZE_OUT_OF_RANGE = 5, /* a state, a loop or a data-dependent size failed a check */
    LW_INTERRUPTED = 6,
    LW_ACCELERATOR_FAILED = 7
};

/* State, working memory and a thread pool. Contexts share the weights and can run concurrently. */
typedef struct lw_context lw_context;

/* Receives the cause of a failure. Every `error` parameter may be NULL. */
typedef struct lw_error {
    char message[512];
} lw_error;

/* A zero-initialized struct, or a NULL pointer, selects the defaults. */
typedef struct lw_options {
    int32_t threads;      /* 0: one for each core, within the cgroup's CPU quota */
    int32_t core_count;   /* 0: any core in the affinity mask, with no binding */
    const int32_t *cores; /* the cores that all threads run on, including the caller */
} lw_options;

/* The options of one run. A zero-initialized struct, or a NULL pointer, selects the defaults. */
typedef struct lw_run_options {
    double *seconds, *kernel_seconds; /* as for lw_run_entry */
    int32_t restore_state;            /* nonzero: the run leaves the state and the seed unchanged */
    /* Called on the caller's thread about every 50 ms, between kernels, and before a run of 1 ms or
     * more updates the state. A nonzero result interrupts the run. It must not use the context. */
    int (*should_interrupt)(void *callback_data);
    void *callback_data;
} lw_run_options;

/* Contiguous memory that an accelerator can access. */
typedef struct lw_allocation {
    void *state; /* the driver's */
    uint64_t bytes;
    void *memory;     /* set by the driver: the CPU's address */
    uint64_t address; /* set by the driver: the accelerator's address, a multiple of 4096 */
} lw_allocation;

/* An instruction stream in such memory. */
typedef struct lw_job {
    void *state;      /* the driver's */
    uint64_t address; /* the accelerator's address of the first instruction */
    uint64_t instruction_count;
    lw_error error; /* set by the driver on failure */
} lw_job;

/* The driver of an accelerator. Its functions run on the caller's thread, and return 0 on success.
 * `run` returns when the stream has finished, and keeps the CPU's caches coherent. */
typedef struct lw_driver {
    void *state;
    int (*allocate)(lw_allocation *allocation);
    void (*release)(const lw_allocation *allocation); /* may be NULL */
    int (*run)(lw_job *job);
} lw_driver;

/* Check the CPU and create a context. `signature` is the header's ..._SIGNATURE, which detects a
 * library whose inputs or outputs differ from the header's. Pass 0 to skip that check. */
int lw_create(lw_context **context, uint64_t signature, const lw_options *options,
              lw_error *error);

/* Like lw_create, but use the threads of `source`, which may be from another library, and its copy
 * of each weight tensor that is byte-identical. Runs on the two contexts are serialized. `source`
 * and its library must outlive the new context. */
int lw_create_shared(lw_context **context, uint64_t signature, lw_context *source,
                     lw_error *error);

/* Make `context` run its offloaded layers through a copy of `driver`, and release the memory that
 * it allocated through any previous one. A library for an accelerator needs this before a run. */
int lw_set_driver(lw_context *context, const lw_driver *driver, lw_error *error);

/* Run a model with static shapes. Each buffer is dense, in C order, and aligned for its element
 * type; an empty one may be NULL. An output may not overlap any other buffer. Concurrent calls on
 * one context are serialized. A run that fails leaves the state unchanged. */
int lw_run(lw_context *context, const void *const *inputs, void *const *outputs, lw_error *error);

/* Run the entry point with index `entry`. Unless they are NULL, `seconds` receives the duration of
 * the run, and `kernel_seconds` that of each kernel in the entry's description. */
int lw_run_entry(lw_context *context, int32_t entry, const void *const *inputs,
                 void *const *outputs, double *seconds, double *kernel_seconds, lw_error *error);

/* Validate `input_shapes` for the entry point with index `entry`, and write the outputs' shapes.
 * Element i of either parameter points to one size for each axis of tensor i, and may be NULL for a
 * scalar. For an axis that depends on the data or the state, this writes an upper bound. It needs
 * no context, and any thread may call it. */
int lw_output_shapes(int32_t entry, const int64_t *const *input_shapes,
                     int64_t *const *output_shapes, lw_error *error);

/* Like lw_run, for static or dynamic shapes. Each output must have room for the shape that
 * lw_output_shapes gives. It is written densely at its actual shape, which `output_shapes` receives
 * unless it is NULL. An invalid shape is reported before any buffer is read or written. */
int lw_run_shaped(lw_context *context, const void *const *inputs,
                  const int64_t *const *input_shapes, void *const *outputs,
                  int64_t *const *output_shapes, lw_error *error);

/* Like lw_run_entry, with the shapes of lw_run_shaped. A skipped kernel takes 0 seconds, and a
 * kernel in a loop the total of its iterations. */
int lw_run_entry_shaped(lw_context *context, int32_t entry, const void *const *inputs,
                        const int64_t *const *input_shapes, void *const *outputs,
                        int64_t *const *output_shapes, double *seconds, double *kernel_seconds,
                        lw_error *error);

/* Like lw_run_entry_shaped, with `options`. `input_shapes` may be NULL if the inputs are static. */
int lw_run_with_options(lw_context *context, int32_t entry, const void *const *inputs,
                        const int64_t *const *input_shapes, void *const *outputs,
                        int64_t *const *output_shapes, const lw_run_options *options,
                        lw_error *error);

/* Make the run in progress, if there is one, return LW_INTERRUPTED before its next kernel or loop
 * iteration. Any thread or signal handler may call this. */
void lw_interrupt(lw_context *context);

/* Set every state to its initial value and shape. The seed is unchanged. */
int lw_reset_state(lw_context *context, lw_error *error);

/* Return the state and the seed to their values before the latest run. That run must have updated
 * them, and no call may have changed or reverted them since. */
int lw_revert_run(lw_context *context, lw_error *error);

/* Write the current shape of each state, in the format of lw_output_shapes. */
int lw_state_shapes(lw_context *context, int64_t *const *shapes, lw_error *error);

/* Copy state i densely to `states[i]`, unless that is NULL. It must have room for the shape that
 * lw_state_shapes gives, which `shapes` also receives unless it is NULL. */
int lw_get_state(lw_context *context, void *const *states, int64_t *const *shapes,
                 lw_error *error);

/* Set state i to the dense array `states[i]` of shape `shapes[i]`. A static state needs no shape. A
 * state with neither an array nor a shape is unchanged, and so is every state if this fails. */
int lw_set_state(lw_context *context, const void *const *states, const int64_t *const *shapes,
                 lw_error *error);

/* Restart the sequence of the model's random operators from `seed`. A new context has seed 0. */
int lw_set_seed(lw_context *context, uint64_t seed, lw_error *error);

/* Return the number of compute threads, including the caller. */
int32_t lw_threads(const lw_context *context);

/* Stop the threads and free the memory of a context with no run in progress. Unloading the
 * library also stops the threads of every context. */
void lw_destroy(lw_context *context);

/* Return the library's description as JSON. */
const char *lw_description(void);

#ifdef __cplusplus
}
#endif
#endif
