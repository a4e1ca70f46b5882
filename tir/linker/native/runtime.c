/* The functions of interface.h, which every library exports.
 * This is compiled for the baseline CPU, so that the feature check runs anywhere. */
#define _GNU_SOURCE

#include "context.h"
#include "errors.h"
#include "half.h"
#include "interpreter.h"
#include "pool.h"
#include "program.h"
#include "shapes.h"
#include "stack.h"
#include "state.h"
#include "system.h"
#include "weights.h"

enum { MAX_THREADS = 1024 };

/* ---- Unloading: no worker may outlive the code that it runs. ---- */

static struct {
    lock mutex;
    lw_context *_Atomic first; /* each update is one store, so fork copies a valid list */
} contexts;

static void register_context(lw_context *self, uint32_t pid) {
    acquire_lock(&contexts.mutex, pid);
    self->next = contexts.first;
    contexts.first = self;
    release_lock(&contexts.mutex);
}

static void unregister_context(lw_context *self, uint32_t pid) {
    acquire_lock(&contexts.mutex, pid);
    lw_context *_Atomic *slot = &contexts.first;
    while (*slot && *slot != self) slot = &(*slot)->next;
    if (*slot) *slot = self->next;
    release_lock(&contexts.mutex);
}

/* Runs in dlclose, and also in exit, when other threads and destructors may still use a context.
 * So it skips a context that is running, and frees nothing: a later run restarts the workers. */
__attribute__((destructor)) static void stop_all_workers(void) {
    uint32_t pid = getpid();
    acquire_lock(&contexts.mutex, pid);
    for (lw_context *context = contexts.first; context; context = context->next)
        if (try_acquire_lock(&context->mutex, pid)) {
            stop_workers(&context->pool, pid);
            release_lock(&context->mutex);
        }
    release_lock(&contexts.mutex);
}

/* ---- Creating a context ---- */

static int check_cpu(lw_error *error) {
    uint32_t words[CPU_WORDS] = {0};
    lw_cpu_words(words);
    char missing[256] = "";
    for (uint32_t index = 0; index < lw_tables.feature_count; index++) {
        const lw_feature *feature = &lw_tables.features[index];
        size_t used = strlen(missing);
        if (!(words[feature->word] >> feature->bit & 1))
            snprintf(missing + used, sizeof missing - used, "%s%s", used ? ", " : "", feature->name);
    }
    if (!*missing) return LW_OK;
    return report_error(error, LW_UNSUPPORTED_CPU,
                        "this CPU lacks %s, which the library requires: recompile for this "
                        "CPU. The library was built for \"%s\"", missing, lw_tables.target);
}

static int choose_threads(pool *self, const lw_options *options, lw_error *error) {
    if (options->threads < 0 || options->threads > MAX_THREADS)
        return report_error(error, LW_BAD_ARGUMENT, "threads must be from 1 to %d, not %d",
                            MAX_THREADS, options->threads);
    if (options->core_count < 0 || (options->core_count && !options->cores))
        return report_error(error, LW_BAD_ARGUMENT,
                            "cores must point to core_count=%d core indices", options->core_count);
    core_set allowed = get_affinity();
    for (int32_t index = 0; index < options->core_count; index++) {
        int32_t core = options->cores[index];
        if (!has_core(&allowed, core))
            return report_error(error, LW_BAD_ARGUMENT,
                                "core %d is not in this process's affinity mask: choose a "
                                "core that `taskset -cp %d` lists", core, getpid());
        if (has_core(&self->cores, core))
            return report_error(error, LW_BAD_ARGUMENT,
                                "core %d is listed twice: remove the duplicate", core);
        add_core(&self->cores, core);
    }
    self->bound = options->core_count > 0;
    int32_t cores = count_cores(self->bound ? &self->cores : &allowed);
    self->threads = options->threads;
    if (!self->threads)
        self->threads = limit_to_cpu_quota(cores < MAX_THREADS ? cores : MAX_THREADS, "/proc/self",
                                           "/sys/fs/cgroup");
    self->oversubscribed = self->threads > cores;
    return LW_OK;
}

static void *allocate_zeroed(size_t bytes) {
    bytes = round_up(bytes + 1, FALSE_SHARING_BYTES);
    void *start = aligned_alloc(FALSE_SHARING_BYTES, bytes);
    return start ? memset(start, 0, bytes) : NULL;
}

static int create_pool(pool *self, const lw_options *options, lw_error *error) {
    int status = choose_threads(self, options, error);
    if (status) return status;
    self->frame.parallel = run_parallel;
    self->workers = allocate_zeroed(self->threads * sizeof(worker));
    if (!self->workers)
        return report_error(error, LW_OUT_OF_RESOURCES, "out of memory for the thread pool");
    bool pin_threads = self->bound && self->threads >= options->core_count;
    for (int32_t index = 0; index < self->threads; index++) {
        worker *member = &self->workers[index];
        member->pool = self;
        member->bound_core = pin_threads ? options->cores[index % options->core_count] : -1;
    }
    return LW_OK;
}

/* Page-aligned, so one thread's hardware prefetcher does not read the next one's scratch. */
static uint64_t get_thread_scratch_bytes(void) { return round_up(lw_tables.thread_bytes, 4096); }

static int allocate_memory(lw_context *self, lw_error *error) {
    uint64_t shared_offset = lw_threads(self) * get_thread_scratch_bytes();
    uint64_t arena_offset = shared_offset + round_up(lw_tables.shared_bytes, 4096);
    uint64_t bytes = arena_offset + lw_tables.arena_bytes;
    self->working = map_memory(bytes, lw_tables.is_dynamic);
    self->args = allocate_zeroed(lw_tables.max_argument_count * sizeof(void *));
    self->sizes = allocate_zeroed(lw_tables.max_size_count * sizeof(int64_t));
    self->weights.starts = allocate_zeroed(lw_tables.segment_count * sizeof(char *));
    if (!self->working.start || !self->args || !self->sizes || !self->weights.starts)
        return report_error(error, LW_OUT_OF_RESOURCES,
                            "cannot allocate %llu MB of working memory: compile for smaller "
                            "inputs, or use a machine with more memory",
                            (unsigned long long)(bytes >> 20) + 1);
    self->shared_scratch = self->working.start + shared_offset;
    self->arena = self->working.start + arena_offset;
    return allocate_state(&self->state, &self->weights, error);
}

static int ensure_workers(lw_context *owner, uint32_t pid, lw_error *error) {
    int error_number = owner->start_workers(&owner->pool, pid);
    if (!error_number) return LW_OK;
    return report_error(error, LW_OUT_OF_RESOURCES,
                        "cannot start %d threads (%s): request fewer threads",
                        owner->pool.threads, strerror(error_number));
}

typedef struct {
    lw_context *context;
    const lw_options *options;
    lw_context *source; /* if not NULL, `options` is unused */
    lw_error *error;
} create_arguments;

static int initialize_context(void *argument) {
    auto arguments = *(create_arguments *)argument;
    lw_context *self = arguments.context;
    uint32_t pid = getpid();
    int status;
    self->runtime_digest = LW_RUNTIME_DIGEST;
    self->weights = (weight_map){lw_tables.segments, lw_tables.segment_count};
    if (arguments.source) {
        self->owner = arguments.source->owner;
        self->weights.source = &arguments.source->weights;
        if ((status = allocate_memory(self, arguments.error))) return status;
        if (borrow_weights(&self->weights)) return LW_OK;
        return report_error(arguments.error, LW_OUT_OF_RESOURCES, "out of memory for the weights");
    }
    self->owner = self;
    self->start_workers = start_workers;
    if ((status = create_pool(&self->pool, arguments.options, arguments.error)) ||
        (status = allocate_memory(self, arguments.error)) ||
        (status = ensure_workers(self, pid, arguments.error)))
        return status;
    retain_library_weights(&self->weights, pid);
    register_context(self, pid);
    return LW_OK;
}

/* Create a context with its own threads if `options` is given, or else with those of `source`. */
static int create_context(lw_context **context, uint64_t signature, const lw_options *options,
                          lw_context *source, lw_error *error) {
    if (!context)
        return report_error(error, LW_BAD_ARGUMENT,
                            "context is NULL: pass the address of an lw_context pointer");
    *context = NULL;
    if (signature && signature != lw_tables.signature)
        return report_error(error, LW_BAD_ARGUMENT,
                            "this library's inputs and outputs do not match the header: build "
                            "the program with the header that was exported with the library");
    if (!options && (!source || source->runtime_digest != LW_RUNTIME_DIGEST))
        return report_error(error, LW_BAD_ARGUMENT,
                            "source must be a context of a library that the same version of "
                            "loopwright compiled");
    int status = check_cpu(error);
    if (status) return status;
    lw_context *self = allocate_zeroed(sizeof *self);
    if (self) self->stack = map_stack();
    create_arguments arguments = {self, options, source, error};
    status = self && self->stack.start
                 ? call_on_stack(&arguments, initialize_context, self->stack.start)
                 : report_error(error, LW_OUT_OF_RESOURCES, "out of memory for the context");
    if (status) {
        lw_destroy(self);
        return status;
    }
    reset_state(&self->state);
    *context = self;
    return LW_OK;
}

int lw_create(lw_context **context, uint64_t signature, const lw_options *options,
              lw_error *error) {
    static const lw_options defaults;
    return create_context(context, signature, options ? options : &defaults, NULL, error);
}

int lw_create_shared(lw_context **context, uint64_t signature, lw_context *source,
                     lw_error *error) {
    return create_context(context, signature, NULL, source, error);
}

void lw_destroy(lw_context *self) {
    if (!self) return;
    uint32_t pid = getpid();
    unregister_context(self, pid);
    stop_workers(&self->pool, pid);
    release_weights(&self->weights, pid);
    free_state(&self->state);
    release_device_buffers(&self->accelerator);
    unmap_memory(&self->working);
    unmap_memory(&self->stack);
    free(self->pool.workers);
    free(self->args);
    free(self->sizes);
    free(self);
}

int32_t lw_threads(const lw_context *self) { return self ? self->owner->pool.threads : 0; }

const char *lw_description(void) { return lw_json; }

/* Wait for exclusive use of the context and its threads. */
static int lock_context(lw_context *self, uint32_t pid, lw_error *error) {
    if (!self)
        return report_error(error, LW_BAD_ARGUMENT, "context is NULL: check lw_create's status");
    pid_t callback_thread = atomic_load(&self->owner->callback_thread);
    if (callback_thread && callback_thread == syscall(SYS_gettid))
        return report_error(error, LW_BAD_ARGUMENT,
                            "the model is running on this thread: use it after the signal "
                            "handler or the should_interrupt callback has returned");
    acquire_lock(&self->owner->mutex, pid);
    restore_checkpoints(&self->state); /* of a run in the parent process, at the time of a fork */
    return LW_OK;
}

static int unlock_context(lw_context *self, int status) {
    release_lock(&self->owner->mutex);
    return status;
}

int lw_set_driver(lw_context *self, const lw_driver *driver, lw_error *error) {
    if (!driver || !driver->allocate || !driver->run)
        return report_error(error, LW_BAD_ARGUMENT, "driver must have allocate and run functions");
    if (lock_context(self, getpid(), error)) return LW_BAD_ARGUMENT;
    release_device_buffers(&self->accelerator);
    self->accelerator.driver = *driver;
    return unlock_context(self, LW_OK);
}

/* ---- State ---- */

int lw_reset_state(lw_context *self, lw_error *error) {
    if (lock_context(self, getpid(), error)) return LW_BAD_ARGUMENT;
    reset_state(&self->state);
    return unlock_context(self, LW_OK);
}

int lw_revert_run(lw_context *self, lw_error *error) {
    if (lock_context(self, getpid(), error)) return LW_BAD_ARGUMENT;
    return unlock_context(self, revert_commit(&self->state, error));
}

int lw_state_shapes(lw_context *self, int64_t *const *shapes, lw_error *error) {
    if (lock_context(self, getpid(), error)) return LW_BAD_ARGUMENT;
    return unlock_context(self, write_state_shapes(&self->state, shapes, error));
}

int lw_get_state(lw_context *self, void *const *states, int64_t *const *shapes, lw_error *error) {
    if (lock_context(self, getpid(), error)) return LW_BAD_ARGUMENT;
    return unlock_context(self, read_states(&self->state, states, shapes, error));
}

int lw_set_state(lw_context *self, const void *const *states, const int64_t *const *shapes,
                 lw_error *error) {
    if (lock_context(self, getpid(), error)) return LW_BAD_ARGUMENT;
    return unlock_context(self, write_states(&self->state, states, shapes, error));
}

int lw_set_seed(lw_context *self, uint64_t seed, lw_error *error) {
    if (lock_context(self, getpid(), error)) return LW_BAD_ARGUMENT;
    set_seed(&self->state, seed);
    return unlock_context(self, LW_OK);
}

/* ---- Running ---- */

static int check_buffers(const char *role, const lw_tensor *tensors, uint32_t count,
                         const void *const *buffers, const int64_t *sizes, lw_error *error) {
    for (uint32_t index = 0; index < count; index++)
        if (!buffers || (!buffers[index] && !is_empty(&tensors[index], sizes)))
            return report_error(error, LW_BAD_ARGUMENT, "%s %u is NULL: pass all %u buffers", role,
                                index, count);
    return LW_OK;
}

/* Validate the arguments of `run`, and compute the sizes that are known before its first kernel. */
static int prepare_run(run_state *run, const int64_t *const *input_shapes,
                       int64_t *const *output_shapes) {
    const lw_entry *entry = run->entry;
    int64_t *sizes = run->context->sizes;
    lw_error *error = run->error;
    if ((input_shapes && resolve_shapes(entry, input_shapes, sizes, error)) ||
        (output_shapes && write_output_shapes(entry->output_bounds, entry->output_count, sizes,
                                              output_shapes, error)) ||
        (entry->has_state && bind_state_symbols(&run->context->state, sizes, error)))
        return LW_BAD_ARGUMENT;
    entry->compute_call_sizes(sizes);
    if ((entry->has_state && input_shapes &&
         check_input_axes(entry, input_shapes, sizes, true, error)) ||
        check_buffers("input", entry->inputs, entry->input_count, run->inputs, sizes, error) ||
        check_buffers("output", entry->output_bounds, entry->output_count,
                      (const void *const *)run->outputs, sizes, error))
        return LW_BAD_ARGUMENT;
    return LW_OK;
}

/* Run an entry point. `input_shapes` is NULL only if its inputs are static. */
static int run_entry(run_state *run, const int64_t *const *input_shapes,
                     int64_t *const *output_shapes) {
    lw_context *self = run->context;
    const lw_entry *entry = run->entry;
    uint32_t pid = getpid();
    if (lock_context(self, pid, run->error)) return LW_BAD_ARGUMENT;
    atomic_store_explicit(&self->is_interrupted, false, memory_order_relaxed);
    self->state.committed_checkpoints_end = NULL;
    int status;
    if ((status = prepare_run(run, input_shapes, output_shapes)) ||
        (status = ensure_workers(self->owner, pid, run->error)))
        return unlock_context(self, status);

    pool *pool = &self->owner->pool;
    core_set previous_affinity;
    if (pool->bound) {
        previous_affinity = get_affinity();
        bind_thread(pool->workers);
    }
    set_scratch(pool, self->shared_scratch, self->working.start, get_thread_scratch_bytes());
    status = execute_program(run);
    if (pool->bound) set_affinity(&previous_affinity);

    if (!status && output_shapes)
        write_output_shapes(entry->outputs, entry->output_count, self->sizes, output_shapes, NULL);
    if (status || run->options.restore_state)
        restore_checkpoints(&self->state);
    else if (entry->has_state)
        commit_state(&self->state, self->sizes);
    return unlock_context(self, status);
}

void lw_interrupt(lw_context *self) {
    if (self) atomic_store(&self->is_interrupted, true);
}

/* Return the entry point with index `entry_index`, or report an error and return NULL. */
static const lw_entry *find_entry(int32_t entry_index, lw_error *error) {
    if (entry_index >= 0 && (uint32_t)entry_index < lw_tables.entry_count)
        return &lw_tables.entries[entry_index];
    report_error(error, LW_BAD_ARGUMENT,
                 "the library has no entry point with index %d: see its header", entry_index);
    return NULL;
}

int lw_output_shapes(int32_t entry_index, const int64_t *const *input_shapes,
                     int64_t *const *output_shapes, lw_error *error) {
    const lw_entry *entry = find_entry(entry_index, error);
    if (!entry) return LW_BAD_ARGUMENT;
    int64_t sizes[entry->shape_size_count];
    int status = resolve_shapes(entry, input_shapes, sizes, error);
    if (status) return status;
    return write_output_shapes(entry->output_bounds, entry->output_count, sizes, output_shapes,
                               error);
}

int lw_run_with_options(lw_context *self, int32_t entry_index, const void *const *inputs,
                        const int64_t *const *input_shapes, void *const *outputs,
                        int64_t *const *output_shapes, const lw_run_options *options,
                        lw_error *error) {
    const lw_entry *entry = find_entry(entry_index, error);
    if (!entry) return LW_BAD_ARGUMENT;
    if (entry->has_dynamic_input && !input_shapes &&
        check_shape_pointers("input", entry->inputs, entry->input_count, NULL, error))
        return LW_BAD_ARGUMENT;
    run_state run = {self, entry, inputs, outputs, options ? *options : (lw_run_options){0}, error};
    return run_entry(&run, input_shapes, output_shapes);
}

int lw_run_entry_shaped(lw_context *self, int32_t entry_index, const void *const *inputs,
                        const int64_t *const *input_shapes, void *const *outputs,
                        int64_t *const *output_shapes, double *seconds, double *kernel_seconds,
                        lw_error *error) {
    const lw_entry *entry = find_entry(entry_index, error);
    if (!entry ||
        check_shape_pointers("input", entry->inputs, entry->input_count, input_shapes, error))
        return LW_BAD_ARGUMENT;
    run_state run = {self, entry, inputs, outputs, {seconds, kernel_seconds}, error};
    return run_entry(&run, input_shapes, output_shapes);
}

int lw_run_shaped(lw_context *self, const void *const *inputs, const int64_t *const *input_shapes,
                  void *const *outputs, int64_t *const *output_shapes, lw_error *error) {
    return lw_run_entry_shaped(self, lw_tables.main_entry, inputs, input_shapes, outputs,
                               output_shapes, NULL, NULL, error);
}

int lw_run_entry(lw_context *self, int32_t entry_index, const void *const *inputs,
                 void *const *outputs, double *seconds, double *kernel_seconds, lw_error *error) {
    const lw_entry *entry = find_entry(entry_index, error);
    if (!entry) return LW_BAD_ARGUMENT;
    if (entry->dynamic_reason)
        return report_error(error, LW_BAD_ARGUMENT,
                            "%s: pass the inputs' shapes to lw_run_shaped or lw_run_entry_shaped",
                            entry->dynamic_reason);
    run_state run = {self, entry, inputs, outputs, {seconds, kernel_seconds}, error};
    return run_entry(&run, NULL, NULL);
}

int lw_run(lw_context *self, const void *const *inputs, void *const *outputs, lw_error *error) {
    return lw_run_entry(self, lw_tables.main_entry, inputs, outputs, NULL, NULL, error);
}
