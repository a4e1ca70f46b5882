"""A library for an accelerator, with a driver in C and on a board's simulator."""

import numpy as np

import relay_like
from tests.support.c_programs import build_program, run_program
from tests.support.relay_like.offloading import TARGET, NetworkBuilder

PROGRAM = """
#include <stdio.h>
#include <string.h>
#include "m.h"
#define CHECK(condition) \\
    if (!(condition)) return printf("%s: %s", #condition, error.message), 1

static unsigned char dram[1 << 20];
static struct { uint64_t used; int live_count, run_count; } device = {4096, 0, 0};

static int allocate(lw_allocation *request) {
    if (request->state != &device || device.used + request->bytes > sizeof dram) return 1;
    request->address = device.used;
    request->memory = dram + device.used;
    device.used += (request->bytes + 4095) / 4096 * 4096;
    device.live_count++;
    return 0;
}

static void release(const lw_allocation *allocation) { device.live_count -= !!allocation->memory; }

/* Execute only the STOREs, as if every accumulator were 1. The third run fails. */
static int run(lw_job *job) {
    if (++device.run_count == 3) return strcpy(job->error.message, "device timeout"), 1;
    for (uint32_t index = 0; index < job->instruction_count; index++) {
        uint64_t words[2];
        memcpy(words, dram + job->address + 16 * index, 16);
        uint64_t base = (uint32_t)(words[0] >> 26), rows = (uint16_t)words[1];
        uint64_t columns = (uint16_t)(words[1] >> 16), stride = (uint16_t)(words[1] >> 32);
        for (uint64_t row = 0; (words[0] & 7) == 1 && row < rows; row++)
            memset(dram + 16 * (base + row * stride), 1, 16 * columns);
    }
    return 0;
}

int main(void) {
    static float x[3 * 32], y[3 * 32];
    const void *inputs[] = {x};
    void *outputs[] = {y};
    lw_context *context;
    lw_error error;
    lw_driver driver = {&device, allocate, release, run};
    CHECK(!lw_create(&context, M_SIGNATURE, NULL, &error));
    CHECK(lw_run(context, inputs, outputs, &error) == LW_ACCELERATOR_FAILED);
    CHECK(strstr(error.message, "call lw_set_driver"));
    CHECK(lw_set_driver(context, NULL, &error) == LW_BAD_ARGUMENT);
    CHECK(!lw_set_driver(context, &driver, &error) && !lw_run(context, inputs, outputs, &error));
    for (int index = 0; index < 3 * 32; index++) CHECK(y[index] > 0 && y[index] == y[0]);
    uint64_t used = device.used;
    CHECK(!lw_run(context, inputs, outputs, &error) && device.used == used);
    CHECK(lw_run(context, inputs, outputs, &error) == LW_ACCELERATOR_FAILED);
    CHECK(!strcmp(error.message, "device timeout"));
    CHECK(!lw_set_driver(context, &driver, &error) && !device.live_count);
    device.used = sizeof dram - 4096;
    CHECK(lw_run(context, inputs, outputs, &error) == LW_ACCELERATOR_FAILED);
    CHECK(strstr(error.message, "did not allocate"));
    lw_destroy(context);
    CHECK(!device.live_count);
    return 0;
}
"""


def make_quantized_layer():
    net = NetworkBuilder((3, 32))
    mod, samples = net.finish(net.dense(net.x, 32))
    return relay_like.quantize(mod, {}, samples, target=TARGET), samples[0]


def test_c_driver_receives_relocated_streams(tmp_path):
    library = relay_like.build(*make_quantized_layer()[0], TARGET)
    result = run_program(build_program(PROGRAM, library, tmp_path))
    assert (result.returncode, result.stdout) == (0, b"")


def test_board_runs_the_simulator(board):
    quantized, feeds = make_quantized_layer()
    (actual,) = board.run(relay_like.build(*quantized, f"{board.target} -accelerator=vta"), feeds)
    np.testing.assert_array_equal(actual, relay_like.evaluate(*quantized, feeds)[0])
