/* Starts the core's own threads, which leave every POSIX signal to the program's. Needs no lock. */
#ifndef RB_THREAD_H
#define RB_THREAD_H

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

/* A failure sets errno. */
static inline bool rb_thread_start(pthread_t *thread, const pthread_attr_t *attributes,
                                   void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = error;
    return !error;
}

#endif
