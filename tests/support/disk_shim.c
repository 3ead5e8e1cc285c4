/* Preloaded into a broker, this makes the disk under its logs slow or faulty, or its clock
 * wrong. Each mishap lasts for as long as a file of its name is in the folder that DISK_MISHAPS
 * names.
 *
 * If DISK_UNSYNCED names a folder, it also notes there how to undo each pwrite and ftruncate until
 * its file is synced. With that, disks.py does to a killed broker what a power failure would. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* A write from here on can be held, which leaves the earlier ones of a long commit in the file. */
#define FAR (128 << 10)
#define YEAR (365 * 24 * 3600)

/* If it is on, this leaves a byte in its file to say that it has struck. */
static bool strikes(const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("DISK_MISHAPS"), name);
    int fd = open(path, O_WRONLY);
    if (fd < 0)
        return false;
    bool noted = write(fd, "!", 1) == 1;
    close(fd);
    return noted;
}

static void wait_out(const char *name)
{
    while (strikes(name))
        usleep(1000);
}

static bool is_log(const char *path)
{
    const char *suffix = strrchr(path, '.');
    return suffix && strcmp(suffix, ".log") == 0;
}

static bool is_of_groups(const char *path)
{
    return strstr(path, "/groups.db");
}

static bool is_open(int fd, bool (*is_meant)(const char *path))
{
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && is_meant(path);
}

static int fail(int error)
{
    errno = error;
    return -1;
}

static bool is_database(const char *path)
{
    return strstr(path, ".db");
}

/* Makes a note and its change one step for a sync on another thread. */
static pthread_mutex_t notes_lock = PTHREAD_MUTEX_INITIALIZER;

/* Notes go by inode, so they outlast a rename and the process. */
static bool path_of_notes(int fd, const char *suffix, char path[PATH_MAX], struct stat *file)
{
    const char *folder = getenv("DISK_UNSYNCED");
    if (!folder || fstat(fd, file) < 0 || !S_ISREG(file->st_mode))
        return false;
    snprintf(path, PATH_MAX, "%s/%ju.%s", folder, (uintmax_t)file->st_ino, suffix);
    return true;
}

/* A note is the file's size, a position and a count, and then that many bytes from there. */
static void note(int fd, off_t from, off_t to)
{
    char link[32], path[PATH_MAX];
    struct stat file;
    if (!path_of_notes(fd, "file", path, &file))
        return;
    /* The link also keeps the inode from being used again. A file that takes none is no data. */
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (linkat(AT_FDCWD, link, AT_FDCWD, path, AT_SYMLINK_FOLLOW) < 0 && errno != EEXIST)
        return;
    to = to < file.st_size ? to : file.st_size;
    int64_t head[] = {file.st_size, from, to > from ? to - from : 0};
    size_t size = sizeof head + (size_t)head[2];
    char *bytes = memcpy(malloc(size), head, sizeof head);
    path_of_notes(fd, "undo", path, &file);
    int notes = open(path, O_WRONLY | O_CREAT | O_APPEND, 0600);
    /* Closing a second descriptor would drop SQLite's locks, but SQLite's own can read. */
    int source = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR ? fd : open(link, O_RDONLY);
    if (pread(source, bytes + sizeof head, (size_t)head[2], from) != head[2] ||
        write(notes, bytes, size) != (ssize_t)size)
        abort();
    if (source != fd)
        close(source);
    close(notes);
    free(bytes);
}

/* What was written during the sync counts as synced, which a disk is free to do. */
static int sync_with(long call, int fd)
{
    char path[PATH_MAX];
    struct stat file;
    if (is_open(fd, is_database))
        wait_out("held sync of databases");
    if (syscall(call, fd) < 0)
        return -1;
    pthread_mutex_lock(&notes_lock);
    if (path_of_notes(fd, "undo", path, &file) && unlinkat(AT_FDCWD, path, 0) == 0 &&
        path_of_notes(fd, "file", path, &file))
        unlinkat(AT_FDCWD, path, 0);
    pthread_mutex_unlock(&notes_lock);
    return 0;
}

int ftruncate(int fd, off_t size)
{
    pthread_mutex_lock(&notes_lock);
    note(fd, size, INT64_MAX);
    int result = (int)syscall(SYS_ftruncate, fd, size);
    pthread_mutex_unlock(&notes_lock);
    return result;
}

int ftruncate64(int fd, off_t size)
{
    return ftruncate(fd, size);
}

int fdatasync(int fd)
{
    if (is_open(fd, is_of_groups) && strikes("failed sync of groups"))
        return fail(EIO);
    if (is_open(fd, is_log)) {
        wait_out("held sync");
        if (strikes("failed sync"))
            return fail(EIO);
    }
    return sync_with(SYS_fdatasync, fd);
}

/* Some builds of SQLite sync with this. */
int fsync(int fd)
{
    return is_open(fd, is_of_groups) ? fdatasync(fd) : sync_with(SYS_fsync, fd);
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t position)
{
    if (is_open(fd, is_log)) {
        if (position >= FAR)
            wait_out("held write");
        /* A disk that fills up takes the start of a write. */
        if (strikes("full disk") && !(size = size > 64 ? size / 2 : 0))
            return fail(ENOSPC);
    }
    pthread_mutex_lock(&notes_lock);
    note(fd, position, position + (off_t)size);
    ssize_t written = syscall(SYS_pwrite64, fd, data, size, position);
    pthread_mutex_unlock(&notes_lock);
    return written;
}

/* SQLite's name for it. */
ssize_t pwrite64(int fd, const void *data, size_t size, off_t position)
{
    if (is_open(fd, is_of_groups) && strikes("no room for groups"))
        return fail(ENOSPC);
    return pwrite(fd, data, size, position);
}

int clock_gettime(clockid_t clock, struct timespec *now)
{
    int result = (int)syscall(SYS_clock_gettime, clock, now), error = errno;
    if (!result && clock == CLOCK_REALTIME && getenv("DISK_MISHAPS"))
        now->tv_sec += YEAR * (strikes("clock ahead") - strikes("clock behind"));
    errno = error;
    return result;
}

int unlink(const char *path)
{
    return is_log(path) && strikes("failed removal") ? fail(EIO) : unlinkat(AT_FDCWD, path, 0);
}
