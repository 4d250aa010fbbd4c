/* A sentence embedding from C, with no Python in the process.
 *
 *   relax export model.onnx -o build --name minilm        # all-MiniLM-L6-v2
 *   cc -Ibuild examples/c/embed.c build/minilm.o -lpthread -lm -o embed
 *   ./embed build/minilm.weights 101 7592 2088 102         # the token ids of "hello world"
 */
#include <stdio.h>
#include <stdlib.h>

#include "minilm.h"

enum { LONGEST = 512 };

int main(int argc, char **argv) {
    static int64_t ids[LONGEST], mask[LONGEST], segments[LONGEST];
    const int64_t length = argc - 2, shape[] = {1, length};
    if (length < 1 || length > LONGEST) {
        fprintf(stderr, "usage: %s WEIGHTS TOKEN_ID... (at most %d)\n", argv[0], LONGEST);
        return 2;
    }
    if (!minilm_cpu_supported()) {
        fputs("this CPU lacks instructions that the model was compiled for\n", stderr);
        return 1;
    }
    for (int i = 0; i < length; i++) {
        ids[i] = atoll(argv[2 + i]);
        mask[i] = 1;
    }

    const relax_tensor inputs[MINILM_INPUTS] = {
        {.data = ids, .dtype = RELAX_INT64, .ndim = 2, .shape = shape},
        {.data = mask, .dtype = RELAX_INT64, .ndim = 2, .shape = shape},
        {.data = segments, .dtype = RELAX_INT64, .ndim = 2, .shape = shape},
    };
    relax_tensor outputs[MINILM_OUTPUTS];
    relax_error error;
    minilm_model *model;
    if (minilm_open(argv[1], 0, &model, &error) || minilm_run(model, inputs, outputs, &error)) {
        fprintf(stderr, "error: %s\n", error.message);
        minilm_close(model);
        return 1;
    }

    /* The embedding is the mean of the tokens' states. */
    const float *states = outputs[0].data;
    const int64_t width = outputs[0].shape[2];
    for (int64_t feature = 0; feature < width; feature++) {
        double sum = 0;
        for (int64_t token = 0; token < length; token++) sum += states[token * width + feature];
        printf("%.9g\n", sum / (double)length);
    }
    minilm_release(outputs, MINILM_OUTPUTS);
    minilm_close(model);
    return 0;
}
