/* Fuzzes a broker with what the others of its cluster send. play.c gives the form of the input. */
#include "peer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct scene *const scenes[] = {&follower_scene, &leader_scene, &trunks_scene,
                                                 &relay_scene};
    play(scenes, sizeof scenes / sizeof *scenes, start_input(data, size));
    return 0;
}
