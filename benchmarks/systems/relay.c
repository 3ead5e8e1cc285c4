/* The least that a broker over TCP can do: read bytes into user memory, and write them out again.
 * Nothing is framed or parsed; a subscriber counts messages by their size. Every call blocks, and
 * returns -1 with errno set if it fails. Subscribers join a channel before its publisher does. */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#ifndef CHUNK
#define CHUNK (256 << 10)
#endif

enum {
    CHANNELS = 2,
    MOST_SUBSCRIBERS = 1024,
    PAGE = 4096
};

struct channel {
    int publisher;
    int subscribers[MOST_SUBSCRIBERS];
    size_t count;
};

/* What a client sends first. The relay sends it back once the client has its place. */
struct greeting {
    uint8_t channel;
    uint8_t publishes;
};

static struct sockaddr_in loopback(int port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

/* Accepted sockets inherit both options. Reno does not pace, which on loopback is only a loss. */
static int open_socket(void)
{
    int on = 1, fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) < 0)
        return -1;
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
    return fd;
}

static int send_all(int fd, const void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t sent = send(fd, (const char *)bytes + done, size - done, MSG_NOSIGNAL);
        if (sent < 0)
            return -1;
        done += sent;
    }
    return 0;
}

static int receive_all(int fd, void *space, size_t size)
{
    ssize_t got = recv(fd, space, size, MSG_WAITALL);
    if (got >= 0 && (size_t)got < size)
        errno = ECONNRESET;
    return (size_t)got == size ? 0 : -1;
}

/* Copies all that comes from `source` to each of `sinks`, and returns how many bytes that was. */
int64_t relay_copy(int source, const int *sinks, size_t count)
{
    _Alignas(PAGE) char chunk[CHUNK];
    int64_t total = 0;
    ssize_t got;
    while ((got = recv(source, chunk, sizeof chunk, 0)) > 0) {
        for (size_t i = 0; i < count; i++)
            if (send_all(sinks[i], chunk, got) < 0)
                return -1;
        total += got;
    }
    return got < 0 ? -1 : total;
}

static void *forward(void *argument)
{
    struct channel *channel = argument;
    relay_copy(channel->publisher, channel->subscribers, channel->count);
    for (size_t i = 0; i < channel->count; i++)
        close(channel->subscribers[i]);
    close(channel->publisher);
    return NULL;
}

int relay_listen(void)
{
    struct sockaddr_in address = loopback(0);
    int fd = open_socket();
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) < 0 ||
        listen(fd, MOST_SUBSCRIBERS) < 0)
        return -1;
    return fd;
}

/* Gives each channel's one publisher a thread. It hangs up on a client that has no place. */
int relay_serve(int listener)
{
    static struct channel channels[CHANNELS];
    for (int fd; (fd = accept(listener, NULL, NULL)) >= 0;) {
        struct greeting greeting;
        struct channel *channel = NULL;
        pthread_t thread;
        if (receive_all(fd, &greeting, sizeof greeting) == 0 && greeting.channel < CHANNELS)
            channel = &channels[greeting.channel];
        if (!channel || channel->publisher ||
            (!greeting.publishes && channel->count == MOST_SUBSCRIBERS) ||
            send_all(fd, &greeting, sizeof greeting) < 0) {
            close(fd);
        } else if (greeting.publishes) {
            channel->publisher = fd;
            if ((errno = pthread_create(&thread, NULL, forward, channel)))
                break;
        } else {
            channel->subscribers[channel->count++] = fd;
        }
    }
    return -1;
}

int relay_join(int port, int channel, int publishes)
{
    struct sockaddr_in address = loopback(port);
    struct greeting greeting = {channel, publishes};
    int fd = open_socket();
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) < 0 ||
        send_all(fd, &greeting, sizeof greeting) < 0 ||
        receive_all(fd, &greeting, sizeof greeting) < 0)
        return -1;
    return fd;
}

/* Sends `bytes` over and over, `times` in all. */
int relay_send(int fd, const void *bytes, size_t size, size_t times)
{
    while (times--)
        if (send_all(fd, bytes, size) < 0)
            return -1;
    return 0;
}

/* Ends a publisher's stream, and waits until the relay has passed it all on. */
int relay_finish(int fd)
{
    return shutdown(fd, SHUT_WR) < 0 || relay_copy(fd, NULL, 0) < 0 ? -1 : close(fd);
}

/* One round trip. The echo overwrites the message. */
int relay_ping(int out, int in, void *message, size_t size)
{
    return send_all(out, message, size) < 0 ? -1 : receive_all(in, message, size);
}
