/* The tensors that a context keeps between runs. A run is a transaction: it writes a state's second
 * buffer, or saves a checkpoint of each region before it overwrites it, and then commits. */
#pragma once

#include "errors.h"
#include "program.h"
#include "regions.h"
#include "shapes.h"
#include "system.h"
#include "weights.h"

/* The value of a symbol that an input sets, from a reset until the next run. A state with such a
 * symbol is initialized when its shape is known. */
enum { UNBOUND = -1 };

typedef struct {
    memory memory; /* the buffers, then the checkpoints */
    const weight_map *weights;
    int64_t *symbol_values, *previous_symbol_values;
    uint32_t current; /* which of `lw_state.offsets` holds the current values */
    char *first_checkpoint, *checkpoints_end;
    char *committed_checkpoints_end; /* of the latest run, or NULL if it cannot be reverted */
} state_store;

static char *get_state_buffer(const state_store *self, uint32_t index, bool is_next) {
    return self->memory.start + lw_tables.state.states[index].offsets[self->current ^ is_next];
}

static int allocate_state(state_store *self, const weight_map *weights, lw_error *error) {
    const lw_state_layout *layout = &lw_tables.state;
    if (!layout->count && !layout->has_random_state) return LW_OK;
    uint64_t values_bytes = 2 * layout->symbol_count * sizeof(int64_t);
    uint64_t bytes = layout->buffer_bytes + values_bytes + layout->checkpoint_bytes;
    self->memory = map_memory(bytes, true);
    if (!self->memory.start)
        return report_error(error, LW_OUT_OF_RESOURCES,
                            "cannot reserve %llu MB for the state: compile for a smaller state, or "
                            "use a machine with more memory",
                            (unsigned long long)(bytes >> 20) + 1);
    /* With huge pages, the first row of each head of a cache would make all of it resident. */
    madvise(self->memory.mapped, self->memory.mapped_bytes, MADV_NOHUGEPAGE);
    self->weights = weights;
    self->symbol_values = (int64_t *)(self->memory.start + layout->buffer_bytes);
    self->previous_symbol_values = self->symbol_values + layout->symbol_count;
    self->first_checkpoint = self->checkpoints_end = (char *)self->symbol_values + values_bytes;
    return LW_OK;
}

static void free_state(state_store *self) { unmap_memory(&self->memory); }

/* ---- Shapes and initial values. `values` has one element for each state symbol. ---- */

static void get_state_shape(const lw_state *state, const int64_t *values, int64_t *shape) {
    for (uint32_t axis = 0; axis < state->rank; axis++) {
        int32_t symbol = state->axes[axis].symbol;
        shape[axis] = symbol < 0 ? state->axes[axis].extent
                                 : lw_max(values[symbol], lw_tables.state.symbols[symbol].min);
    }
}

static bool has_unbound_symbol(const lw_state *state, const int64_t *values) {
    for (uint32_t axis = 0; axis < state->rank; axis++)
        if (state->axes[axis].symbol >= 0 && values[state->axes[axis].symbol] == UNBOUND)
            return true;
    return false;
}

typedef enum { INITIALIZE_STATE, READ_STATE, WRITE_STATE } state_access;

/* Access the part of state `index` that `values` select. `array` is the caller's dense array. */
static void access_state(state_store *self, uint32_t index, const int64_t *values,
                         state_access access, char *array) {
    const lw_state *state = &lw_tables.state.states[index];
    uint32_t rank = state->rank;
    int64_t shape[rank + 1], strides[rank + 1], array_strides[rank + 1];
    get_state_shape(state, values, shape);
    int64_t bytes = compute_dense_strides(rank, shape, state->itemsize, array_strides);
    for (uint32_t axis = 0; axis < rank; axis++) {
        strides[axis] = state->axes[axis].byte_stride;
        if (access == INITIALIZE_STATE) array_strides[axis] = state->axes[axis].initial_byte_stride;
    }
    char *buffer = get_state_buffer(self, index, false);
    if (access == READ_STATE)
        return copy_region(rank, shape, state->itemsize, array, array_strides, buffer, strides);
    if (access == INITIALIZE_STATE) {
        const lw_address *initial = state->initial_value;
        if (initial)
            array = get_weight_address(self->weights, initial->index, initial->offset.constant);
        /* Discarding pages zeroes them in time proportional to those that were used. It fails if
         * they are locked. */
        else if (state->page_bytes && bytes >= MAX_PAGE_BYTES &&
                 !madvise(buffer, state->page_bytes, MADV_DONTNEED))
            return;
    }
    copy_region(rank, shape, state->itemsize, buffer, strides, array, array_strides);
}

/* Initialize each state that has an unbound symbol, at the shape that `values` give. */
static void initialize_unbound_states(state_store *self, const int64_t *values) {
    for (uint32_t index = 0; index < lw_tables.state.count; index++)
        if (has_unbound_symbol(&lw_tables.state.states[index], self->symbol_values))
            access_state(self, index, values, INITIALIZE_STATE, NULL);
}

static void reset_state(state_store *self) {
    const lw_state_layout *layout = &lw_tables.state;
    self->committed_checkpoints_end = NULL;
    for (uint32_t index = 0; index < layout->symbol_count; index++)
        self->symbol_values[index] =
            layout->symbols[index].is_set_by_input ? UNBOUND : layout->symbols[index].min;
    for (uint32_t index = 0; index < layout->count; index++)
        if (!has_unbound_symbol(&layout->states[index], self->symbol_values))
            access_state(self, index, self->symbol_values, INITIALIZE_STATE, NULL);
}

static void set_seed(state_store *self, uint64_t seed) {
    self->committed_checkpoints_end = NULL;
    if (lw_tables.state.has_random_state)
        memcpy(get_state_buffer(self, lw_tables.state.count, false), (uint64_t[]){seed, 0}, 16);
}

/* ---- Reading and writing the caller's arrays ---- */

static int report_null_state_shape(const lw_state *state, lw_error *error) {
    return report_error(error, LW_BAD_ARGUMENT,
                        "the shape of state %s is NULL: pass an array of %u sizes", state->name,
                        state->rank);
}

static int check_state_pointers(const void *arrays, lw_error *error) {
    if (arrays || !lw_tables.state.count) return LW_OK;
    return report_error(error, LW_BAD_ARGUMENT, "states is NULL: pass an array of %u pointers",
                        lw_tables.state.count);
}

static int write_state_shapes(const state_store *self, int64_t *const *shapes, lw_error *error) {
    for (uint32_t index = 0; index < lw_tables.state.count; index++) {
        const lw_state *state = &lw_tables.state.states[index];
        if (!state->rank) continue;
        if (!shapes || !shapes[index]) return report_null_state_shape(state, error);
        get_state_shape(state, self->symbol_values, shapes[index]);
    }
    return LW_OK;
}

static int read_states(state_store *self, void *const *arrays, int64_t *const *shapes,
                       lw_error *error) {
    if (check_state_pointers(arrays, error) || (shapes && write_state_shapes(self, shapes, error)))
        return LW_BAD_ARGUMENT;
    initialize_unbound_states(self, self->symbol_values);
    for (uint32_t index = 0; index < lw_tables.state.count; index++)
        if (arrays[index])
            access_state(self, index, self->symbol_values, READ_STATE, arrays[index]);
    return LW_OK;
}

/* Validate the new `shape` of `state`, and store the value of each of its symbols in `values`. */
static int bind_state_shape(const lw_state *state, const int64_t *shape, bool has_array,
                            int64_t *values, lw_error *error) {
    bool is_empty = false;
    for (uint32_t axis = 0; axis < state->rank; axis++) {
        int32_t symbol_index = state->axes[axis].symbol;
        if (!shape && symbol_index >= 0) return report_null_state_shape(state, error);
        long long extent = state->axes[axis].extent, actual = shape ? shape[axis] : extent;
        is_empty |= !actual;
        if (symbol_index < 0) {
            if (actual == extent) continue;
            return report_error(error, LW_BAD_ARGUMENT,
                                "axis %u of state %s has size %lld, expected %lld", axis,
                                state->name, actual, extent);
        }
        const lw_state_symbol *symbol = &lw_tables.state.symbols[symbol_index];
        if (actual < symbol->min || actual > symbol->max)
            return report_error(error, LW_BAD_ARGUMENT,
                                "axis %u of state %s has size %lld, expected %s in %lld..%lld",
                                axis, state->name, actual, symbol->name, (long long)symbol->min,
                                (long long)symbol->max);
        if (values[symbol_index] != UNBOUND && values[symbol_index] != actual)
            return report_error(error, LW_BAD_ARGUMENT,
                                "axis %u of state %s has size %lld, expected %s = %lld as in an "
                                "earlier state", axis, state->name, actual, symbol->name,
                                (long long)values[symbol_index]);
        values[symbol_index] = actual;
    }
    if (has_array || is_empty) return LW_OK;
    return report_error(error, LW_BAD_ARGUMENT, "state %s has a shape, but its array is NULL",
                        state->name);
}

/* Check that `values` do not resize `state`, which keeps its value. */
static int check_shape_is_unchanged(const state_store *self, const lw_state *state,
                                    const int64_t *values, lw_error *error) {
    for (uint32_t axis = 0; axis < state->rank; axis++) {
        int32_t symbol = state->axes[axis].symbol;
        if (symbol >= 0 && self->symbol_values[symbol] != UNBOUND &&
            self->symbol_values[symbol] != values[symbol])
            return report_error(error, LW_BAD_ARGUMENT,
                                "%s would change from %lld to %lld, which resizes the state %s: "
                                "set that state too", lw_tables.state.symbols[symbol].name,
                                (long long)self->symbol_values[symbol], (long long)values[symbol],
                                state->name);
    }
    return LW_OK;
}

static int write_states(state_store *self, const void *const *arrays, const int64_t *const *shapes,
                        lw_error *error) {
    const lw_state_layout *layout = &lw_tables.state;
    if (check_state_pointers(arrays, error)) return LW_BAD_ARGUMENT;
    int64_t values[layout->symbol_count + 1];
    bool is_given[layout->count + 1];
    for (uint32_t index = 0; index < layout->symbol_count; index++) values[index] = UNBOUND;
    for (uint32_t index = 0; index < layout->count; index++) {
        const int64_t *shape = shapes ? shapes[index] : NULL;
        is_given[index] = arrays[index] || shape;
        if (is_given[index] &&
            bind_state_shape(&layout->states[index], shape, arrays[index], values, error))
            return LW_BAD_ARGUMENT;
    }
    for (uint32_t index = 0; index < layout->symbol_count; index++)
        if (values[index] == UNBOUND) values[index] = self->symbol_values[index];
    for (uint32_t index = 0; index < layout->count; index++)
        if (!is_given[index] &&
            check_shape_is_unchanged(self, &layout->states[index], values, error))
            return LW_BAD_ARGUMENT;
    self->committed_checkpoints_end = NULL;
    initialize_unbound_states(self, values);
    for (uint32_t index = 0; index < layout->count; index++)
        if (arrays[index]) access_state(self, index, values, WRITE_STATE, (char *)arrays[index]);
    for (uint32_t index = 0; index < layout->symbol_count; index++)
        self->symbol_values[index] = values[index];
    return LW_OK;
}

/* ---- A run ---- */

/* Store the state's own symbols in `sizes`, and check those that the input shapes have set. */
static int bind_state_symbols(state_store *self, int64_t *sizes, lw_error *error) {
    int64_t values[lw_tables.state.symbol_count + 1];
    bool has_unbound = false;
    for (uint32_t index = 0; index < lw_tables.state.symbol_count; index++) {
        const lw_state_symbol *symbol = &lw_tables.state.symbols[index];
        int64_t current = self->symbol_values[index];
        if (!symbol->is_set_by_input) sizes[symbol->size_index] = current;
        values[index] = sizes[symbol->size_index];
        has_unbound |= current == UNBOUND;
        if (current != UNBOUND && current != values[index])
            return report_error(error, LW_BAD_ARGUMENT,
                                "the inputs have %s = %lld, but the state has %s = %lld: call "
                                "reset_state before changing that size", symbol->name,
                                (long long)values[index], symbol->name, (long long)current);
    }
    if (has_unbound) initialize_unbound_states(self, values);
    return LW_OK;
}

/* A checkpoint is the region's elements padded to 8 bytes, its shape, its strides, then this. */
typedef struct {
    char *start;
    uint32_t rank, itemsize;
} checkpoint_footer;

static void save_checkpoint(state_store *self, char *start, const lw_region *region,
                            const int64_t *sizes) {
    uint32_t rank = region->rank;
    int64_t layout[2 * rank + 1], *shape = layout, *strides = layout + rank, dense[rank + 1];
    for (uint32_t axis = 0; axis < rank; axis++) {
        shape[axis] = lw_max(get_size(region->shape[axis], sizes), 0);
        strides[axis] = get_size(region->byte_strides[axis], sizes);
    }
    int64_t bytes = compute_dense_strides(rank, shape, region->itemsize, dense);
    copy_region(rank, shape, region->itemsize, self->checkpoints_end, dense, start, strides);
    int64_t *saved_layout = (int64_t *)(self->checkpoints_end + round_up(bytes, 8));
    memcpy(saved_layout, layout, 2 * rank * sizeof *layout);
    checkpoint_footer *footer = (checkpoint_footer *)(saved_layout + 2 * rank);
    *footer = (checkpoint_footer){start, rank, region->itemsize};
    self->checkpoints_end = (char *)(footer + 1);
}

/* Undo the in-place updates of a run, in reverse order. */
static void restore_checkpoints(state_store *self) {
    while (self->checkpoints_end != self->first_checkpoint) {
        const checkpoint_footer *footer = (checkpoint_footer *)self->checkpoints_end - 1;
        uint32_t rank = footer->rank;
        int64_t *strides = (int64_t *)footer - rank, *shape = strides - rank, dense[rank + 1];
        int64_t bytes = compute_dense_strides(rank, shape, footer->itemsize, dense);
        char *elements = (char *)shape - round_up(bytes, 8);
        copy_region(rank, shape, footer->itemsize, footer->start, strides, elements, dense);
        self->checkpoints_end = elements;
    }
}

static void commit_state(state_store *self, const int64_t *sizes) {
    for (uint32_t index = 0; index < lw_tables.state.symbol_count; index++) {
        self->previous_symbol_values[index] = self->symbol_values[index];
        self->symbol_values[index] = get_size(lw_tables.state.symbols[index].next_value, sizes);
    }
    self->current ^= 1;
    self->committed_checkpoints_end = self->checkpoints_end;
    self->checkpoints_end = self->first_checkpoint;
}

static int revert_commit(state_store *self, lw_error *error) {
    if (!self->committed_checkpoints_end)
        return report_error(error, LW_BAD_ARGUMENT,
                            "there is no run to revert: call this once, directly after a run that "
                            "updated the state");
    for (uint32_t index = 0; index < lw_tables.state.symbol_count; index++)
        self->symbol_values[index] = self->previous_symbol_values[index];
    self->current ^= 1;
    self->checkpoints_end = self->committed_checkpoints_end;
    self->committed_checkpoints_end = NULL;
    restore_checkpoints(self);
    return LW_OK;
}
