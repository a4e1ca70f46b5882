/* Run a recurrent model on a stream, in chunks. The context keeps the hidden state between chunks,
 * so the result equals that of one run on the whole sequence.
 *
 *     loopwright compile lstm.onnx --dim steps=1..16 --state h_in=h_out --state c_in=c_out -o m.so
 *     cc -I. examples/stream_lstm.c m.so -Wl,-rpath,'$ORIGIN' -o stream_lstm
 *     ./stream_lstm < frames.f32 > results.f32
 *
 * The model has one input and one output, and only their first axis, time, is dynamic. */
#include <stdio.h>

#include "m.h"

static M_INPUT_0_TYPE frames[M_INPUT_0_MAX_ELEMENTS];
static M_OUTPUT_0_TYPE results[M_OUTPUT_0_MAX_ELEMENTS];

int main(void) {
    int64_t input_shape[] = M_INPUT_0_MAX_SHAPE, output_shape[] = M_OUTPUT_0_MAX_SHAPE;
    size_t max_frame_count = input_shape[0], frame_bytes = sizeof frames / max_frame_count;
    size_t result_bytes = sizeof results / output_shape[0];
    const void *inputs[] = {frames};
    void *outputs[] = {results};
    const int64_t *input_shapes[] = {input_shape};
    int64_t *output_shapes[] = {output_shape};

    lw_context *context;
    lw_error error;
    int status = lw_create(&context, M_SIGNATURE, NULL, &error);
    while (!status && (input_shape[0] = fread(frames, frame_bytes, max_frame_count, stdin))) {
        status = lw_run_shaped(context, inputs, input_shapes, outputs, output_shapes, &error);
        if (!status) fwrite(results, result_bytes, output_shape[0], stdout);
    }
    /* For another stream, call lw_reset_state(context, &error) and continue. */
    if (status) fprintf(stderr, "error: %s\n", error.message);
    lw_destroy(context);
    return status != LW_OK;
}
