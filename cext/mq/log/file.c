#include "mq/log/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"

#define DIGITS 20
#define PATH "%.200s/%020" PRIu64 ".log"

struct name {
    char text[48];
};

static struct name name_of(uint64_t first_offset, const char *suffix)
{
    struct name name;
    snprintf(name.text, sizeof name.text, "%0*" PRIu64 ".%s", DIGITS, first_offset, suffix);
    return name;
}

struct path {
    char text[PATH_MAX + sizeof(struct name)];
};

static struct path path_of(const struct rb_folder *folder, uint64_t first_offset,
                           const char *suffix)
{
    struct path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder->path,
             name_of(first_offset, suffix).text);
    return path;
}

bool rb_folder_sync(const struct rb_folder *folder)
{
    int fd = open(folder->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool synced = fd >= 0 && fsync(fd) == 0;
    if (fd >= 0)
        close(fd);
    return synced;
}

int rb_file_open(const struct rb_folder *folder, uint64_t first_offset, const char *suffix,
                 int flags)
{
    return open(path_of(folder, first_offset, suffix).text, flags | O_CLOEXEC, 0666);
}

static const char *advice(void)
{
    return errno == ENOSPC || errno == EDQUOT ? "; free some space, or lower max_size"
           : errno == EACCES || errno == EPERM
               ? "; let the broker's user write to the data directory"
           : errno == EMFILE ? "; check `ulimit -n`"
                             : "";
}

enum rb_status rb_file_cannot(const char *verb, const struct rb_folder *folder,
                              uint64_t first_offset)
{
    return rb_fail(RB_STORAGE, "cannot %s " PATH ": %m%s", verb, folder->path, first_offset,
                   advice());
}

enum rb_status rb_file_damaged(const struct rb_folder *folder, uint64_t first_offset,
                               uint64_t position, const char *fault)
{
    return rb_fail(RB_STORAGE, PATH " is damaged at byte %" PRIu64 ": %s; restore it from a backup",
                   folder->path, first_offset, position, fault);
}

bool rb_read_at(int fd, void *data, size_t size, uint64_t position)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(fd, (char *)data + done, size - done, (off_t)(position + done));
        if (!got)
            errno = ENODATA;
        if (got <= 0 && errno != EINTR)
            return false;
        done += got > 0 ? (size_t)got : 0;
    }
    return true;
}

bool rb_write_at(int fd, const void *data, size_t size, uint64_t position)
{
    for (size_t done = 0; done < size;) {
        ssize_t put = pwrite(fd, (const char *)data + done, size - done, (off_t)(position + done));
        if (put < 0 && errno != EINTR)
            return false;
        done += put > 0 ? (size_t)put : 0;
    }
    return true;
}

enum rb_status rb_file_create(const struct rb_folder *folder, struct rb_file *file,
                              const struct rb_marks *marks)
{
    struct rb_fifo list = {0};
    rb_marks_list(marks, &list);
    struct rb_file_header header = {
        .version = RB_LOG_VERSION,
        .log_id = folder->log_id,
        .first_offset = file->first_offset,
        .previous_time = file->previous_time,
        .mark_count = (uint32_t)RB_COUNT(&list, struct rb_mark),
        .marks_checksum = rb_checksum(0, rb_fifo_front(&list), rb_fifo_size(&list)),
    };
    memcpy(header.magic, RB_LOG_MAGIC, sizeof header.magic);
    header.checksum = rb_file_checksum(&header);
    file->start = file->end = file->synced = sizeof header + rb_fifo_size(&list);

    int fd = rb_file_open(folder, file->first_offset, "new", O_WRONLY | O_CREAT | O_TRUNC);
    bool made = fd >= 0 && rb_write_at(fd, &header, sizeof header, 0) &&
                rb_write_at(fd, rb_fifo_front(&list), rb_fifo_size(&list), sizeof header) &&
                fdatasync(fd) == 0 &&
                rename(path_of(folder, file->first_offset, "new").text,
                       path_of(folder, file->first_offset, "log").text) == 0 &&
                rb_folder_sync(folder);
    enum rb_status status = made ? RB_OK : rb_file_cannot("create", folder, file->first_offset);
    if (fd >= 0)
        close(fd);
    rb_fifo_free(&list);
    return status;
}

enum rb_status rb_file_create_epoch(const struct rb_folder *folder, uint64_t first_offset,
                                    uint64_t epoch)
{
    char suffix[24];
    snprintf(suffix, sizeof suffix, "%016" PRIx64 ".epoch", epoch);
    int fd = rb_file_open(folder, first_offset, suffix, O_WRONLY | O_CREAT);
    bool made = fd >= 0 && fsync(fd) == 0 && rb_folder_sync(folder);
    enum rb_status status =
        made ? RB_OK : rb_fail(RB_STORAGE, "cannot write to %.200s: %m%s", folder->path, advice());
    if (fd >= 0)
        close(fd);
    return status;
}

static enum rb_status read_marks(const struct rb_folder *folder, int fd,
                                 const struct rb_file_header *header, struct rb_marks *marks)
{
    size_t size = header->mark_count * sizeof(struct rb_mark);
    struct rb_mark *list = rb_alloc(size + 1);
    enum rb_status status = RB_OK;
    if (!rb_read_at(fd, list, size, sizeof *header))
        status = rb_file_cannot("read", folder, header->first_offset);
    else if (rb_checksum(0, list, size) != header->marks_checksum)
        status = rb_file_damaged(folder, header->first_offset, sizeof *header,
                                 "its header does not match its checksum");
    for (size_t i = 0; !status && i < header->mark_count; i++)
        rb_marks_put(marks, &list[i]);
    free(list);
    return status;
}

static enum rb_status inspect(struct rb_folder *folder, int fd, struct rb_file *file,
                              struct rb_marks *marks)
{
    struct rb_file_header header = {0};
    struct stat facts;
    if (fd < 0 || fstat(fd, &facts) < 0 ||
        !rb_read_at(fd, &header, rb_min(sizeof header, (uint64_t)facts.st_size), 0))
        return rb_file_cannot("read", folder, file->first_offset);
    bool is_log = memcmp(header.magic, RB_LOG_MAGIC, sizeof header.magic) == 0;
    if (is_log && header.version > RB_LOG_VERSION)
        return rb_fail(RB_STORAGE,
                       PATH " has format version %" PRIu32
                            ", and this broker reads up to version %d; upgrade RocketBufs",
                       folder->path, file->first_offset, header.version, RB_LOG_VERSION);
    file->previous_time = header.previous_time;
    file->start = sizeof header + header.mark_count * sizeof(struct rb_mark);
    file->end = file->synced = (uint64_t)facts.st_size;
    const char *fault = NULL;
    if (!is_log || !header.version || header.checksum != rb_file_checksum(&header) ||
        header.mark_count > 2 * RB_MOST_MARKS || file->start > file->end)
        fault = "it does not start with a whole header";
    else if (header.first_offset != file->first_offset)
        fault = "it has been renamed";
    else if (header.first_offset > INT64_MAX) /* so that no offset after it can wrap round */
        fault = "its first offset is out of range";
    else if (folder->log_id && header.log_id != folder->log_id)
        fault = "it belongs to another log";
    if (fault)
        return rb_file_damaged(folder, file->first_offset, 0, fault);
    folder->log_id = header.log_id;
    return marks ? read_marks(folder, fd, &header, marks) : RB_OK;
}

enum rb_status rb_file_inspect(struct rb_folder *folder, struct rb_file *file,
                               struct rb_marks *marks)
{
    int fd = rb_file_open(folder, file->first_offset, "log", O_RDONLY);
    enum rb_status status = inspect(folder, fd, file, marks);
    if (fd >= 0)
        close(fd);
    return status;
}

enum rb_status rb_file_remove(const struct rb_folder *folder, uint64_t first_offset)
{
    unlink(path_of(folder, first_offset, "index").text);
    /* Synced, so that a crash cannot bring this one back without the next. */
    if ((unlink(path_of(folder, first_offset, "log").text) == 0 || errno == ENOENT) &&
        rb_folder_sync(folder))
        return RB_OK;
    return rb_file_cannot("remove", folder, first_offset);
}

static int by_offset(const void *a, const void *b)
{
    const struct rb_file *left = a, *right = b;
    return (left->first_offset > right->first_offset) - (left->first_offset < right->first_offset);
}

enum rb_status rb_files_list(const struct rb_folder *folder, struct rb_fifo *files)
{
    DIR *entries = opendir(folder->path);
    if (!entries)
        return rb_fail(RB_STORAGE, "cannot list %.200s: %m", folder->path);
    uint64_t past_indexes = 0;
    for (struct dirent *entry; (errno = 0, entry = readdir(entries));) {
        uint64_t offset = strtoull(entry->d_name, NULL, 10);
        if (strcmp(entry->d_name, name_of(offset, "log").text) == 0)
            *RB_PUSH(files, struct rb_file) = (struct rb_file){.first_offset = offset};
        else if (strcmp(entry->d_name, name_of(offset, "index").text) == 0)
            past_indexes = rb_max(past_indexes, offset + 1);
    }
    enum rb_status status =
        errno ? rb_fail(RB_STORAGE, "cannot list %.200s: %m", folder->path) : RB_OK;
    closedir(entries);
    size_t count = RB_COUNT(files, struct rb_file);
    if (count)
        qsort(rb_fifo_front(files), count, sizeof(struct rb_file), by_offset);
    uint64_t past_files = count ? RB_ITEMS(files, struct rb_file)[count - 1].first_offset + 1 : 0;
    if (!status && past_indexes > past_files)
        return rb_fail(RB_STORAGE, PATH " is missing, though its index is there; restore it",
                       folder->path, past_indexes - 1);
    return status;
}
