/* One direction of a long link: passes on each byte a fixed time after it came, however many are
 * under way. Invariant: sent <= due <= received <= sent + RING. One thread owns a line. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>

enum {
    RING = 64 << 20, /* at a delay of 10 ms, enough for 6.7 GB/s */
    READS = 1 << 16,
    CHUNK = 256 << 10,
    SECOND = 1000000000
};

/* The bytes before `end` may go on at `time`. */
struct read {
    uint64_t end;
    int64_t time;
};

struct line {
    char ring[RING];
    struct read reads[READS];
    uint64_t oldest, newest; /* the reads that are not due yet */
    uint64_t sent, due, received;
    bool ended;
};

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

/* How many of `count` bytes from `position` one call may move. */
static size_t span(uint64_t position, uint64_t count)
{
    uint64_t most = RING - position % RING < CHUNK ? RING - position % RING : CHUNK;
    return count < most ? count : most;
}

static size_t room(const struct line *line)
{
    if (line->ended || line->newest - line->oldest == READS)
        return 0;
    return span(line->received, RING - (line->received - line->sent));
}

static int take(struct line *line, int source, int64_t delay)
{
    ssize_t got = recv(source, line->ring + line->received % RING, room(line), MSG_DONTWAIT);
    if (got < 0)
        return errno == EAGAIN ? 0 : -1;
    line->ended = got == 0;
    line->received += got;
    line->reads[line->newest++ % READS] = (struct read){line->received, now() + delay};
    return 0;
}

static int give(struct line *line, int sink)
{
    int64_t time = now();
    while (line->oldest < line->newest && line->reads[line->oldest % READS].time <= time)
        line->due = line->reads[line->oldest++ % READS].end;
    if (line->sent == line->due)
        return 0;
    ssize_t sent = send(sink, line->ring + line->sent % RING,
                        span(line->sent, line->due - line->sent), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0)
        return errno == EAGAIN ? 0 : -1;
    line->sent += sent;
    return 0;
}

/* Waits until there is something to take or to give. Returns 1 if there is something to take. */
static int await_work(const struct line *line, int source, int sink)
{
    bool owes = line->sent < line->due, timed = !owes && line->oldest < line->newest;
    struct pollfd sockets[] = {{room(line) ? source : -1, POLLIN, 0},
                               {owes ? sink : -1, POLLOUT, 0}};
    int64_t left = timed ? line->reads[line->oldest % READS].time - now() : 0;
    struct timespec wait = {0};
    if (left > 0)
        wait = (struct timespec){left / SECOND, left % SECOND};
    if (ppoll(sockets, 2, timed ? &wait : NULL, NULL) < 0 && errno != EINTR)
        return -1;
    return sockets[0].revents != 0;
}

/* Copies all that comes from `source` to `sink`, `delay` nanoseconds late. Returns 0 once the end
 * of the stream is due as well, or -1 with errno set. */
int delay_copy(int source, int sink, int64_t delay)
{
    struct line *line =
        mmap(NULL, sizeof *line, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (line == MAP_FAILED)
        return -1;
    madvise(line, sizeof *line, MADV_HUGEPAGE);
    int result = 0;
    while (!result && (!line->ended || line->oldest < line->newest || line->sent < line->due)) {
        int readable = await_work(line, source, sink);
        if (readable < 0 || (readable && take(line, source, delay) < 0) || give(line, sink) < 0)
            result = -1;
    }
    munmap(line, sizeof *line);
    return result;
}
