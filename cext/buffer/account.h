/* Bytes of memory that are in use, against a limit. An account may be part of another, which then
 * counts its bytes too. Charging never fails: whoever can do without asks for the room first.
 * Needs no lock. */
#ifndef RB_ACCOUNT_H
#define RB_ACCOUNT_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define RB_NO_LIMIT (UINT64_C(1) << 60)

struct rb_account {
    _Atomic size_t references;
    _Atomic uint64_t used, limit;
    struct rb_account *whole; /* with a reference, or NULL */
    _Atomic size_t parts;
};

/* It has one reference, and no limit. */
struct rb_account *rb_account_create(struct rb_account *whole);
struct rb_account *rb_account_ref(struct rb_account *account);
void rb_account_unref(struct rb_account *account);

/* Brings what one holder is charged, `*charged`, to `size`. */
void rb_account_set(struct rb_account *account, uint64_t *charged, uint64_t size);
/* The most that it could have, if no other part had anything. */
uint64_t rb_account_most(const struct rb_account *account);
/* One of several parts has at most three times what it leaves free, so none can take all. */
uint64_t rb_account_room(const struct rb_account *account);

#endif
