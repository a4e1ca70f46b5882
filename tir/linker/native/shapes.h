/* Validate the input shapes of an entry point, and compute its output shapes from them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "errors.h"
#include "program.h"

static int64_t get_size(lw_size size, const int64_t *sizes) {
    return size.constant + sizes[size.index];
}

/* Store the value of each symbol of `entry` in `sizes`, from the first axis that determines it. */
static int bind_symbols(const lw_entry *entry, const int64_t *const *shapes, int64_t *sizes,
                        lw_error *error) {
    for (uint32_t index = 0; index < entry->symbol_count; index++) {
        const lw_symbol *symbol = &entry->symbols[index];
        int64_t actual = shapes[symbol->input][symbol->axis], scaled;
        const lw_tensor *tensor = &entry->inputs[symbol->input];
        if (__builtin_sub_overflow(actual, symbol->offset, &scaled) || actual < 0 ||
            scaled % symbol->scale || scaled / symbol->scale < symbol->min ||
            scaled / symbol->scale > symbol->max)
            return report_error(error, LW_BAD_ARGUMENT,
                                "axis %u of input %s has size %lld, expected %s with %s: pass "
                                "a size in that range, or recompile the model",
                                symbol->axis, tensor->name, (long long)actual,
                                tensor->axes[symbol->axis].text, symbol->range);
        sizes[1 + index] = scaled / symbol->scale;
    }
    return LW_OK;
}

static int check_axes(const lw_tensor *tensor, const int64_t *shape, const int64_t *sizes,
                      bool depends_on_state, lw_error *error) {
    for (uint32_t index = 0; index < tensor->rank; index++) {
        const lw_axis *axis = &tensor->axes[index];
        if (axis->depends_on_state != depends_on_state) continue;
        long long actual = shape[index], expected = get_size(axis->size, sizes);
        if (actual == expected) continue;
        if (axis->text)
            return report_error(error, LW_BAD_ARGUMENT,
                                "axis %u of input %s has size %lld, expected %s = %lld, with %s",
                                index, tensor->name, actual, axis->text, expected, axis->symbols);
        return report_error(error, LW_BAD_ARGUMENT,
                            "axis %u of input %s has size %lld, expected %lld: pass the expected "
                            "size, or recompile the model",
                            index, tensor->name, actual, expected);
    }
    return LW_OK;
}

/* Check the input axes that depend on the state, or else those that do not. */
static int check_input_axes(const lw_entry *entry, const int64_t *const *shapes,
                            const int64_t *sizes, bool depends_on_state, lw_error *error) {
    for (uint32_t index = 0; index < entry->input_count; index++)
        if (entry->inputs[index].rank &&
            check_axes(&entry->inputs[index], shapes[index], sizes, depends_on_state, error))
            return LW_BAD_ARGUMENT;
    return LW_OK;
}

static int check_shape_pointers(const char *role, const lw_tensor *tensors, uint32_t count,
                                const int64_t *const *shapes, lw_error *error) {
    for (uint32_t index = 0; index < count; index++)
        if (tensors[index].rank && (!shapes || !shapes[index]))
            return report_error(error, LW_BAD_ARGUMENT,
                                "the shape of %s %s is NULL: pass an array of %u sizes", role,
                                tensors[index].name, tensors[index].rank);
    return LW_OK;
}

/* Validate `input_shapes`, and store the first `entry->shape_size_count` run-time sizes. */
static int resolve_shapes(const lw_entry *entry, const int64_t *const *input_shapes,
                          int64_t *sizes, lw_error *error) {
    sizes[0] = 0;
    if (check_shape_pointers("input", entry->inputs, entry->input_count, input_shapes, error) ||
        bind_symbols(entry, input_shapes, sizes, error))
        return LW_BAD_ARGUMENT;
    entry->compute_shape_sizes(sizes);
    return check_input_axes(entry, input_shapes, sizes, false, error);
}

static int write_output_shapes(const lw_tensor *outputs, uint32_t count, const int64_t *sizes,
                               int64_t *const *shapes, lw_error *error) {
    if (check_shape_pointers("output", outputs, count, (const int64_t *const *)shapes, error))
        return LW_BAD_ARGUMENT;
    for (uint32_t index = 0; index < count; index++)
        for (uint32_t axis = 0; axis < outputs[index].rank; axis++)
            shapes[index][axis] = get_size(outputs[index].axes[axis].size, sizes);
    return LW_OK;
}

static bool is_empty(const lw_tensor *tensor, const int64_t *sizes) {
    for (uint32_t axis = 0; axis < tensor->rank; axis++)
        if (!get_size(tensor->axes[axis].size, sizes)) return true;
    return false;
}
