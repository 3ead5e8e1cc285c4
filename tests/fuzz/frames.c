/* Fuzzes the link's parser and all above it. play.c gives the form of the input. */
#include "peer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct scene *const scenes[] = {&buffers_scene, &streams_scene, &broker_scene};
    play(scenes, sizeof scenes / sizeof *scenes, start_input(data, size));
    return 0;
}
