#include "net/turns.h"

#include "base/clock.h"

static uint64_t short_turns_until;

void rb_turns_shorten(uint64_t until)
{
    short_turns_until = until;
}

bool rb_turns_are_short(void)
{
    if (short_turns_until && short_turns_until < rb_now())
        short_turns_until = 0;
    return short_turns_until;
}
