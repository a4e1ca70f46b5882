"""The C functions for state, interruption and data-dependent shapes."""

import pytest

from tests.support.c_programs import build_program, run_program
from tests.support.loopwright_runtime.programs import make_decoder_library, make_range_library

PRELUDE = """
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include "m.h"
#define CHECK(condition) \\
    if (!(condition)) return printf("%s: %s", #condition, error.message), 1
static lw_context *context;
static lw_error error;
"""
STATE_PROGRAM = """
static int64_t tokens[] = {1, 2, -1, -2}, delay, random_state[2], tokens_shape[] = {2, 2};
static const void *inputs[] = {tokens, &delay};
static const int64_t *input_shapes[] = {tokens_shape, NULL};
static void *outputs[] = {random_state};

static void interrupt_run(int signal_number) { lw_interrupt(context); }
static int stop_at_second_call(void *count) { return ++*(int *)count == 2; }
static int run(const lw_run_options *options) {
    return lw_run_with_options(context, M_ENTRY_MAIN, inputs, input_shapes, outputs, NULL, options,
                               &error);
}

int main(void) {
    M_STATE_0_TYPE cache[M_STATE_0_MAX_ELEMENTS], count = 5;
    int64_t cache_shape[M_STATE_0_RANK], total_shape[M_STATE_2_RANK];
    int64_t *shapes[M_STATE_COUNT] = {cache_shape, NULL, total_shape};
    void *states[M_STATE_COUNT] = {cache, &count, NULL};
    const void *only_count[M_STATE_COUNT] = {NULL, &count, NULL};
    int call_count = 0;
    lw_run_options options = {NULL, NULL, 0, stop_at_second_call, &call_count};
    struct itimerval timer = {{0, 10000}, {0, 10000}};
    struct sigaction action;

    CHECK(!strcmp(M_STATE_0_NAME, "cache") && !lw_create(&context, M_SIGNATURE, NULL, &error));
    CHECK(!lw_set_seed(context, 9, &error) && !lw_set_state(context, only_count, NULL, &error));
    lw_interrupt(context);
    CHECK(!run(NULL) && !run(NULL) && random_state[0] == 9 && random_state[1] == 1);
    CHECK(!lw_revert_run(context, &error) && lw_revert_run(context, &error) == LW_BAD_ARGUMENT);

    delay = 1000000000;
    CHECK(run(&options) == LW_INTERRUPTED && call_count == 2);
    memset(&action, 0, sizeof action);
    action.sa_handler = interrupt_run;
    sigaction(SIGALRM, &action, NULL);
    setitimer(ITIMER_REAL, &timer, NULL);
    CHECK(run(NULL) == LW_INTERRUPTED);
    signal(SIGALRM, SIG_IGN);
    delay = 3000000000;
    CHECK(run(NULL) == LW_SIZE_OUT_OF_RANGE);

    CHECK(!lw_get_state(context, states, shapes, &error) && cache_shape[1] == 2 && count == 6);
    CHECK(!memcmp(cache, tokens, sizeof tokens));
    CHECK(!lw_reset_state(context, &error) && !lw_state_shapes(context, shapes, &error));
    CHECK(cache_shape[0] == 2 && cache_shape[1] == 0);

    CHECK(lw_state_shapes(context, NULL, &error) == LW_BAD_ARGUMENT);
    CHECK(lw_get_state(context, NULL, NULL, &error) == LW_BAD_ARGUMENT);
    CHECK(lw_set_state(context, (const void *const *)states, NULL, &error) == LW_BAD_ARGUMENT);
    CHECK(lw_reset_state(NULL, &error) == LW_BAD_ARGUMENT);
    lw_destroy(context);
    return 0;
}
"""
RANGE_PROGRAM = """
int main(void) {
    int64_t count = 3, values[M_OUTPUT_0_MAX_ELEMENTS], length, shape[1], *shapes[] = {shape, NULL};
    const void *inputs[] = {&count};
    void *outputs[] = {values, &length};
    CHECK(!lw_create(&context, M_SIGNATURE, NULL, &error));
    CHECK(!lw_output_shapes(M_ENTRY_MAIN, NULL, shapes, &error) && shape[0] == 10);
    CHECK(!lw_run_shaped(context, inputs, NULL, outputs, shapes, &error));
    CHECK(shape[0] == 3 && values[2] == 2);
    CHECK(lw_run(context, inputs, outputs, &error) == LW_BAD_ARGUMENT);
    CHECK(strstr(error.message, "output 'values' has a dynamic shape"));
    return 0;
}
"""
PROGRAMS = pytest.mark.parametrize(
    ("source", "make_library"),
    [(STATE_PROGRAM, make_decoder_library), (RANGE_PROGRAM, make_range_library)],
    ids=["state", "range"],
)


def build_test_program(source, library, directory):
    return build_program(f"#define _XOPEN_SOURCE 700\n{PRELUDE}{source}", library, directory)


@PROGRAMS
def test_on_host(source, make_library, tmp_path):
    result = run_program(build_test_program(source, make_library(10), tmp_path))
    assert (result.returncode, result.stdout) == (0, b"")


@PROGRAMS
def test_on_board(source, make_library, board, tmp_path):
    result = board.execute(build_test_program(source, make_library(10, board.target), tmp_path))
    assert (result.returncode, result.stdout) == (0, b"")
