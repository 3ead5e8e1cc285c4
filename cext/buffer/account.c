#include "buffer/account.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/status.h"

struct rb_account *rb_account_create(struct rb_account *whole)
{
    struct rb_account *account = rb_alloc(sizeof *account);
    account->references = 1;
    account->limit = RB_NO_LIMIT;
    if (whole) {
        account->whole = rb_account_ref(whole);
        whole->parts++;
    }
    return account;
}

struct rb_account *rb_account_ref(struct rb_account *account)
{
    account->references++;
    return account;
}

void rb_account_unref(struct rb_account *account)
{
    if (!account || --account->references)
        return;
    if (account->whole)
        account->whole->parts--;
    rb_account_unref(account->whole);
    free(account);
}

void rb_account_set(struct rb_account *account, uint64_t *charged, uint64_t size)
{
    for (; account && size != *charged; account = account->whole)
        account->used += size - *charged;
    *charged = size;
}

static uint64_t less(uint64_t some, uint64_t others)
{
    return some - rb_min(some, others);
}

uint64_t rb_account_most(const struct rb_account *account)
{
    const struct rb_account *whole = account->whole;
    if (!whole)
        return account->limit;
    return rb_min(account->limit, whole->parts > 1 ? whole->limit / 4 * 3 : whole->limit);
}

uint64_t rb_account_room(const struct rb_account *account)
{
    const struct rb_account *whole = account->whole;
    uint64_t used = account->used, room = less(account->limit, used);
    if (!whole)
        return room;
    uint64_t unused = less(whole->limit, whole->used);
    return rb_min(room, whole->parts > 1 ? less(3 * unused, used) / 4 : unused);
}
