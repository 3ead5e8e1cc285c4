/* Two native NATS clients, each a publisher and a subscriber of the subject "data". One is NATS's
 * own C library. The other is bare, and does so little that a run measures the broker. An empty
 * message ends a run. Each call fails with -1 and errno. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <nats/nats.h>
#include <netinet/tcp.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BLOCK (256 << 10)
#define FLUSH_MS 60000

static int fail(void)
{
    errno = EPROTO;
    return -1;
}

/* ---- Bare ---- */

static int fd;
static char block[2 * BLOCK];
static size_t used;

static int send_all(const char *bytes, size_t size)
{
    for (ssize_t sent; size; bytes += sent, size -= (size_t)sent)
        if ((sent = send(fd, bytes, size, MSG_NOSIGNAL)) < 0)
            return -1;
    return 0;
}

/* Sends the lines and a PING, and reads as far as the PONG. */
static int exchange(const char *lines)
{
    char last[6] = "";
    if (send_all(lines, strlen(lines)) || send_all("PING\r\n", 6))
        return -1;
    while (memcmp(last, "PONG\r\n", 6)) {
        memmove(last, last + 1, 5);
        if (read(fd, last + 5, 1) != 1)
            return fail();
    }
    return 0;
}

int bare_join(int port, bool subscribes)
{
    struct sockaddr_in address = {AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}, {0}};
    if ((fd = socket(AF_INET, SOCK_STREAM, 0)) < 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) ||
        connect(fd, (struct sockaddr *)&address, sizeof address) ||
        exchange("CONNECT {\"verbose\":false,\"pedantic\":false}\r\n"))
        return -1;
    return subscribes ? exchange("SUB data 1\r\n") : 0;
}

/* All the messages of a run are the same, and smaller than a block. */
int bare_publish(const char *payload, size_t size, size_t count)
{
    static size_t length, filled;
    while (filled < BLOCK) {
        length = (size_t)sprintf(block + filled, "PUB data %zu\r\n", size);
        memcpy(mempcpy(block + filled + length, payload, size), "\r\n", 2);
        filled += length += size + 2;
    }
    for (used += count * length; used >= filled; used -= filled)
        if (send_all(block, filled))
            return -1;
    return 0;
}

int bare_finish(void)
{
    return send_all(block, used) ? -1 : exchange("PUB data 0\r\n\r\n");
}

/* It checks the framing of every message. */
int64_t bare_count(void)
{
    static const char head[] = "MSG data 1 ";
    for (int64_t count = 0;;) {
        ssize_t got = read(fd, block + used, BLOCK);
        if (got <= 0)
            return fail();
        char *next = block, *end = block + used + got, *body;
        while ((body = memchr(next, '\n', (size_t)(end - next)))) {
            size_t size = 0;
            if (*next == 'P' && !send_all("PONG\r\n", 6)) {
                next = body + 1;
                continue;
            }
            if (memcmp(next, head, sizeof head - 1))
                return fail();
            for (const char *digit = next + sizeof head - 1; digit < body - 1; digit++)
                size = size * 10 + (size_t)(*digit - '0');
            if (!size)
                return count;
            if (size + 3 > (size_t)(end - body))
                break;
            if (memcmp(body + 1 + size, "\r\n", 2))
                return fail();
            next = body + size + 3;
            count++;
        }
        memmove(block, next, used = (size_t)(end - next));
    }
}

/* ---- NATS's library ---- */

static natsConnection *connection;
static int64_t received;
static sem_t ended;

static void on_message(natsConnection *from, natsSubscription *by, natsMsg *message, void *closure)
{
    (void)from, (void)by, (void)closure;
    if (natsMsg_GetDataLength(message))
        received++;
    else
        sem_post(&ended);
    natsMsg_Destroy(message);
}

int library_join(int port, bool subscribes)
{
    natsOptions *options;
    natsSubscription *subscription;
    char url[32];
    sprintf(url, "127.0.0.1:%d", port);
    sem_init(&ended, 0, 0);
    if (natsOptions_Create(&options) || natsOptions_SetURL(options, url) ||
        natsOptions_SetIOBufSize(options, BLOCK) || natsConnection_Connect(&connection, options))
        return fail();
    if (subscribes &&
        (natsConnection_Subscribe(&subscription, connection, "data", on_message, NULL) ||
         natsSubscription_SetPendingLimits(subscription, -1, -1) ||
         natsConnection_Flush(connection)))
        return fail();
    return 0;
}

int library_publish(const char *payload, size_t size, size_t count)
{
    while (count--)
        if (natsConnection_Publish(connection, "data", payload, (int)size))
            return fail();
    return 0;
}

int library_finish(void)
{
    return library_publish("", 0, 1) || natsConnection_FlushTimeout(connection, FLUSH_MS) ? fail()
                                                                                          : 0;
}

int64_t library_count(void)
{
    return sem_wait(&ended) ? -1 : received;
}
