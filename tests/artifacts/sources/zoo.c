/* Reads the inputs of tests/artifacts/zoo.py, and writes the results. It is C and C++ alike. */
#include <stdio.h>
#include <stdlib.h>

#include "zoo.h"

enum { STREAMS = 4, STEPS = 5, BATCH = 3, TOKENS = 13 };

static struct {
    float mlp[BATCH * 40], kws[49 * 10], encoder[TOKENS * 32], stream[STREAMS][STEPS][24];
} in;
static struct {
    float mlp[BATCH * 5], kws[12], encoder[TOKENS * 32], alone[STREAMS][STEPS][20], in_turns[STREAMS][STEPS][20];
} out;
static struct {
    __attribute__((aligned(zoo_STATE_ALIGNMENT))) char bytes[zoo_STATE_BYTES];
} states[STREAMS];
static char for_kws[zoo_kws_WORKSPACE_BYTES], for_encoder[zoo_encoder_WORKSPACE_BYTES];
static char for_stream[zoo_stream_WORKSPACE_BYTES];

static void check(int status) {
    if (status == zoo_OK) return;
    fprintf(stderr, "%s\n", zoo_status_message(status));
    exit(1);
}

int main(int count, char **words) {
    FILE *from = fopen(words[count - 2], "rb"), *to = fopen(words[count - 1], "wb");
    if (fread(&in, sizeof in, 1, from) != 1 || zoo_state_bytes() != zoo_STATE_BYTES) return 2;
    check(zoo_set_threads(2));
    check(zoo_mlp_run(NULL, malloc(zoo_mlp_workspace_bytes(BATCH)), BATCH, in.mlp, out.mlp));
    check(zoo_kws_run(NULL, for_kws, in.kws, out.kws));
    check(zoo_encoder_run(NULL, for_encoder, TOKENS, in.encoder, out.encoder));
    if (zoo_kws_workspace_bytes() != sizeof for_kws || zoo_encoder_workspace_bytes(64) > sizeof for_encoder) return 3;
    if (zoo_encoder_run(NULL, for_encoder, (1LL << 32) + 1, in.encoder, out.encoder) < zoo_BAD_SIZES) return 4;

    for (int stream = 0; stream < STREAMS; stream++) {
        check(zoo_reset(states));
        for (int step = 0; step < STEPS; step++)
            check(zoo_stream_run(states, for_stream, in.stream[stream][step], out.alone[stream][step]));
    }
    for (int stream = 0; stream < STREAMS; stream++) check(zoo_reset(states + stream));
    for (int step = 0; step < STEPS; step++)
        for (int stream = 0; stream < STREAMS; stream++)
            check(zoo_stream_run(states + stream, for_stream, in.stream[stream][step], out.in_turns[stream][step]));
    return fwrite(&out, sizeof out, 1, to) != 1 || fclose(to);
}
