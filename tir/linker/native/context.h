/* What a context owns. */
#pragma once

#include "accelerator.h"
#include "errors.h"
#include "pool.h"
#include "state.h"
#include "weights.h"

struct lw_context {
    uint64_t runtime_digest; /* identifies this struct's layout to other libraries */
    lw_context *owner;       /* the context whose `pool` and `mutex` runs use: this or a source */
    int (*start_workers)(pool *, uint32_t); /* workers must run code of the pool's own library */
    pool pool;
    _Alignas(FALSE_SHARING_BYTES) lock mutex; /* not in a cache line that spinning workers read */
    _Atomic pid_t callback_thread; /* the thread that holds `mutex` and is in a callback, or 0 */
    _Atomic bool is_interrupted;
    memory working; /* each thread's scratch, the shared scratch, the arenas */
    memory stack;   /* used by the caller that holds the owner's `mutex` */
    char *shared_scratch, *arena;
    weight_map weights;
    state_store state;
    accelerator accelerator;
    void **args;
    int64_t *sizes;
    lw_context *_Atomic next; /* in `contexts` */
};
