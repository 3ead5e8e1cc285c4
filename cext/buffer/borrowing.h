/* The receiving side of loans: the pools that an input has, and the loans that go back. */
#ifndef RB_BORROWING_H
#define RB_BORROWING_H

#include "base/fifo.h"
#include "base/map.h"
#include "buffer/loan.h"
#include "net/frame.h"

struct rb_input;

enum rb_loan_use {
    RB_NO_LOANS,
    RB_READS_LOANS,
    RB_PASSES_LOANS,
};

struct rb_borrowing {
    enum rb_loan_use use;
    struct rb_map pools;     /* by name */
    size_t open;             /* loans that are still in use here */
    struct rb_fifo returned; /* the positions of others, which the sender has yet to hear of */
};

/* For POOL and FORGET. */
enum rb_status rb_borrowing_on_frame(struct rb_input *input, const struct rb_frame *frame,
                                     const uint8_t *body);
/* The loan that a LOAN frame speaks of, or NULL if the peer is at fault. */
struct rb_loan *rb_borrowing_accept(struct rb_input *input, const struct rb_frame *frame,
                                    const uint8_t *body);
void rb_borrowing_report(struct rb_input *input);
/* Loans stay as they are. */
void rb_borrowing_end(struct rb_input *input);

#endif
