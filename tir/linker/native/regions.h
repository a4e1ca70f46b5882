/* Copies between strided regions of memory. */
#pragma once

#include <stdint.h>
#include <string.h>

/* Write the byte strides of a dense array of `shape`, and return its size in bytes. */
static int64_t compute_dense_strides(uint32_t rank, const int64_t *shape, int64_t itemsize,
                                     int64_t *byte_strides) {
    int64_t bytes = itemsize;
    while (rank--) {
        byte_strides[rank] = bytes;
        bytes *= shape[rank];
    }
    return bytes;
}

/* Copy the elements of `shape` from `source`, or zeros if it is NULL. Strides count bytes. */
static void copy_region(uint32_t rank, const int64_t *shape, int64_t itemsize, char *destination,
                        const int64_t *destination_strides, const char *source,
                        const int64_t *source_strides) {
    for (uint32_t axis = 0; axis < rank; axis++)
        if (!shape[axis]) return;
    while (rank && (shape[rank - 1] == 1 || (destination_strides[rank - 1] == itemsize &&
                                             (!source || source_strides[rank - 1] == itemsize))))
        itemsize *= shape[--rank];
    if (!rank) {
        source ? memcpy(destination, source, itemsize) : memset(destination, 0, itemsize);
        return;
    }
    for (int64_t index = 0; index < *shape; index++)
        copy_region(rank - 1, shape + 1, itemsize, destination + index * *destination_strides,
                    destination_strides + 1, source ? source + index * *source_strides : NULL,
                    source_strides + 1);
}
