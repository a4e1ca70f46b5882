/* The interpreter of an entry point's instructions. */
#pragma once

#include "context.h"
#include "errors.h"
#include "program.h"
#include "shapes.h"
#include "stack.h"
#include "state.h"

enum {
    CALLBACK_INTERVAL_NS = 50'000'000,
    MIN_NS_FOR_FINAL_CALLBACK = 1'000'000,
    CALLBACK_DUE = -1, /* a status: the interpreter has paused for `should_interrupt` */
    STREAM_DUE = -2    /* a status: it has paused after a call whose stream must run */
};

typedef struct {
    lw_context *context;
    const lw_entry *entry;
    const void *const *inputs;
    void *const *outputs;
    lw_run_options options;
    lw_error *error;
    uint32_t resume_index; /* the instruction at which the interpreter starts */
    int64_t callback_deadline;
} run_state;

[[gnu::always_inline]] static inline char *resolve_address(const run_state *run,
                                                           const lw_address *address) {
    const lw_context *self = run->context;
    uint64_t offset = get_size(address->offset, self->sizes);
    lw_space space = address->space;
    const void *base;
    if (space == LW_INPUT)
        base = run->inputs[address->index];
    else if (space == LW_OUTPUT)
        base = run->outputs[address->index];
    else if (space == LW_ARENA)
        base = self->arena + run->entry->arena_offset;
    else if (space == LW_WEIGHTS)
        return get_weight_address(&self->weights, address->index, offset);
    else if (space == LW_SIZE)
        base = NULL;
    else
        base = get_state_buffer(&self->state, address->index, space == LW_NEXT_STATE);
    return (char *)((uintptr_t)base + offset);
}

static int report_failed_check(const lw_message *part, const int64_t *sizes, lw_error *error) {
    for (size_t used = 0; error && used < sizeof error->message; part++) {
        used += snprintf(error->message + used, sizeof error->message - used,
                         part->is_last ? "%s" : "%s%lld", part->text,
                         (long long)get_size(part->value, sizes));
        if (part->is_last) break;
    }
    return LW_SIZE_OUT_OF_RANGE;
}

static int report_interruption(lw_error *error) {
    return report_error(error, LW_INTERRUPTED, "the run was interrupted");
}

/* Return LW_OK if the interpreter may execute the instruction `index`. */
static int poll_interruption(run_state *run, uint32_t index) {
    if (atomic_load_explicit(&run->context->is_interrupted, memory_order_relaxed))
        return report_interruption(run->error);
    /* The coarse clock is a memory read, so it costs a few nanoseconds. */
    if (!run->options.should_interrupt ||
        read_clock_ns(CLOCK_MONOTONIC_COARSE) < run->callback_deadline)
        return LW_OK;
    run->resume_index = index;
    return CALLBACK_DUE;
}

static int interpret_instructions(void *argument) {
    run_state *run = argument;
    lw_context *self = run->context;
    const lw_instruction *instructions = run->entry->instructions;
    const lw_address *addresses = run->entry->addresses;
    int64_t *sizes = self->sizes;
    double *kernel_seconds = run->options.kernel_seconds;
    int64_t last_time = kernel_seconds ? get_time_ns() : 0;
    int status;
    for (uint32_t index = run->resume_index;;) {
        const lw_instruction *instruction = &instructions[index++];
        const lw_address *address = &addresses[instruction->address_index];
        int64_t *size = &sizes[instruction->size_index];
        switch (__builtin_expect(instruction->opcode, LW_CALL)) {
        case LW_CALL:
            if (*size) break;
            if ((status = poll_interruption(run, index - 1))) return status;
            const lw_call *call = &instruction->call;
            for (uint32_t arg = 0; arg < call->argument_count; arg++)
                self->args[arg] = resolve_address(run, &address[arg]);
            status = call->kernel(self->args, &self->owner->pool.frame);
            if (status == KERNEL_OFFLOADED) {
                run->resume_index = index;
                return STREAM_DUE;
            }
            if (status)
                return report_error(run->error, LW_INDEX_OUT_OF_RANGE,
                                    "an index is out of range or an integer divisor is 0: check "
                                    "the index and divisor inputs of %s", call->label);
            if (kernel_seconds) {
                int64_t now = get_time_ns();
                kernel_seconds[call->profile_index] += (now - last_time) * 1e-9;
                last_time = now;
            }
            break;
        case LW_COMPUTE_SIZES:
            instruction->compute_sizes(sizes);
            break;
        case LW_LOAD_SIZE:
            memcpy(size, resolve_address(run, address), sizeof *size);
            break;
        case LW_FAIL_IF:
            if (*size) return report_failed_check(instruction->message, sizes, run->error);
            break;
        case LW_JUMP:
            index = instruction->target;
            if ((status = poll_interruption(run, index))) return status;
            break;
        case LW_JUMP_IF:
            if (*size) index = instruction->target;
            break;
        case LW_JUMP_UNLESS:
            if (!*resolve_address(run, address)) index = instruction->target;
            break;
        case LW_CHECKPOINT:
            save_checkpoint(&self->state, resolve_address(run, address), &instruction->region,
                            sizes);
            break;
        case LW_RETURN:
            return LW_OK;
        }
    }
}

static bool call_interrupt_callback(run_state *run) {
    _Atomic pid_t *callback_thread = &run->context->owner->callback_thread;
    atomic_store(callback_thread, syscall(SYS_gettid));
    bool should_interrupt = run->options.should_interrupt(run->options.callback_data);
    atomic_store(callback_thread, 0);
    run->callback_deadline = get_time_ns() + CALLBACK_INTERVAL_NS;
    return should_interrupt;
}

/* Run the stream of the call before `resume_index`. */
static int call_driver(run_state *run) {
    lw_context *self = run->context;
    const lw_instruction *instruction = &run->entry->instructions[run->resume_index - 1];
    int64_t start_time = get_time_ns();
    atomic_store(&self->owner->callback_thread, syscall(SYS_gettid));
    int status = run_stream(&self->accelerator, self->owner->pool.frame.stream, self->args,
                            &run->entry->addresses[instruction->address_index], run->error);
    atomic_store(&self->owner->callback_thread, 0);
    if (run->options.kernel_seconds)
        run->options.kernel_seconds[instruction->call.profile_index] +=
            (get_time_ns() - start_time) * 1e-9;
    return status;
}

/* Run the instructions on the context's stack. Callbacks run on the caller's stack, since a
 * language runtime may check that the stack pointer is within its thread's bounds. */
static int execute_program(run_state *run) {
    const lw_run_options *options = &run->options;
    if (options->kernel_seconds)
        memset(options->kernel_seconds, 0, run->entry->call_count * sizeof(double));
    bool is_timed = options->seconds || options->should_interrupt;
    int64_t start_time = is_timed ? get_time_ns() : 0;
    run->callback_deadline = start_time + CALLBACK_INTERVAL_NS;
    int status;
    while ((status = call_on_stack(run, interpret_instructions, run->context->stack.start)) < 0) {
        if (status == CALLBACK_DUE && call_interrupt_callback(run))
            return report_interruption(run->error);
        if (status == STREAM_DUE && (status = call_driver(run))) return status;
    }
    int64_t elapsed_ns = is_timed ? get_time_ns() - start_time : 0;
    if (options->seconds) *options->seconds = elapsed_ns * 1e-9;
    if (!status && options->should_interrupt && run->entry->has_state && !options->restore_state &&
        elapsed_ns >= MIN_NS_FOR_FINAL_CALLBACK && call_interrupt_callback(run))
        return report_interruption(run->error);
    return status;
}
