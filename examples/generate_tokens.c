/* Generate greedily from a language model: read token IDs from standard input, and print the IDs
 * that follow. The context keeps the key-value cache, so each run takes only the new tokens.
 *
 *     loopwright compile HuggingFaceTB/SmolLM2-135M-Instruct --weights int4 -o m.so
 *     cc -I. examples/generate_tokens.c m.so -Wl,-rpath,'$ORIGIN' -o generate_tokens
 *     echo 504 3575 282 4649 314 | ./generate_tokens
 */
#define _POSIX_C_SOURCE 200809L
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "m.h"

enum { MAX_LENGTH = M_INPUT_0_MAX_ELEMENTS, MAX_NEW_TOKENS = 100 };

static int64_t tokens[MAX_LENGTH + 1];
static float logits[M_OUTPUT_0_ELEMENTS];

static double get_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* The description has the checkpoint's end tokens, as in "end_token_ids":[0,2]. */
static int is_end_token(int64_t token) {
    static char *list;
    if (!list) list = strstr(lw_description(), "\"end_token_ids\":[");
    for (char *next = list ? strchr(list, '[') : NULL; next && next[0] != ']' && next[1] != ']';)
        if (strtoll(next + 1, &next, 10) == token) return 1;
    return 0;
}

/* Append `count` tokens to the cache, and store the most probable next token after them. */
static int predict_token(lw_context *context, int64_t *new_tokens, int64_t count, lw_error *error) {
    const int64_t shape[] = {1, count}, *input_shapes[] = {shape};
    const void *inputs[] = {new_tokens};
    void *outputs[] = {logits};
    int status = lw_run_shaped(context, inputs, input_shapes, outputs, NULL, error);
    int64_t best = 0;
    for (int64_t token = 1; token < M_OUTPUT_0_ELEMENTS; token++)
        if (logits[token] > logits[best]) best = token;
    new_tokens[count] = best;
    return status;
}

int main(void) {
    int64_t length = 0, cached_length = 0, decode_count = -1;
    while (length <= MAX_LENGTH && scanf("%" SCNd64, &tokens[length]) == 1) length++;
    if (!length || length > MAX_LENGTH) {
        fprintf(stderr, "error: the prompt must have 1 to %d token IDs\n", MAX_LENGTH);
        return 1;
    }

    lw_context *context;
    lw_error error;
    int status = lw_create(&context, M_SIGNATURE, NULL, &error);
    double decode_start = 0;
    while (!status && length < MAX_LENGTH && decode_count + 1 < MAX_NEW_TOKENS) {
        status = predict_token(context, tokens + cached_length, length - cached_length, &error);
        if (!++decode_count) decode_start = get_seconds();
        if (status || is_end_token(tokens[length])) break;
        printf("%" PRId64 "\n", tokens[length]);
        fflush(stdout);
        cached_length = length++;
    }
    if (status) fprintf(stderr, "error: %s\n", error.message);
    if (length == MAX_LENGTH) fprintf(stderr, "stopped at max_length, %d tokens\n", MAX_LENGTH);
    if (decode_count > 0)
        fprintf(stderr, "%.1f tokens/s\n", decode_count / (get_seconds() - decode_start));
    lw_destroy(context);
    return status != LW_OK;
}
