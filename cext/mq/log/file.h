/* One file of a log, and its index: making, checking and removing them. These touch the disk, so
 * they are called without the lock. Every failure is RB_STORAGE, and names the file. */
#ifndef RB_LOG_FILE_H
#define RB_LOG_FILE_H

#include <stdbool.h>

#include "base/status.h"
#include "mq/log/marks.h"

/* Where a log is. It does not change once the log is open. */
struct rb_folder {
    char *path;
    uint64_t log_id;
};

struct rb_file {
    uint64_t first_offset, previous_time;
    uint64_t start, end;      /* of its batches */
    uint64_t synced;          /* in a log's list, `end` is what is committed, and this is on disk */
    uint64_t previous_moment; /* see times.h */
};

/* `suffix` is what follows the offset and a dot in its name. Returns a descriptor, or -1 with
 * errno. */
int rb_file_open(const struct rb_folder *folder, uint64_t first_offset, const char *suffix,
                 int flags);
/* Makes the folder's list of files durable, or returns false with errno. */
bool rb_folder_sync(const struct rb_folder *folder);
/* With errno as the cause. */
enum rb_status rb_file_cannot(const char *verb, const struct rb_folder *folder,
                              uint64_t first_offset);
enum rb_status rb_file_damaged(const struct rb_folder *folder, uint64_t first_offset,
                               uint64_t position, const char *fault);
/* All of it, or false with errno. A read that meets the end of the file sets ENODATA. */
bool rb_read_at(int fd, void *data, size_t size, uint64_t position);
bool rb_write_at(int fd, const void *data, size_t size, uint64_t position);

/* Makes `file`, whole or not at all, and sets its start and end. */
enum rb_status rb_file_create(const struct rb_folder *folder, struct rb_file *file,
                              const struct rb_marks *marks);
/* Fills `file` from its header, and `marks` unless that is NULL. A folder without an id gets it. */
enum rb_status rb_file_inspect(struct rb_folder *folder, struct rb_file *file,
                               struct rb_marks *marks);
/* Durably, the empty file that says which epoch writes the offsets from `first_offset` on. */
enum rb_status rb_file_create_epoch(const struct rb_folder *folder, uint64_t first_offset,
                                    uint64_t epoch);
enum rb_status rb_file_remove(const struct rb_folder *folder, uint64_t first_offset);
/* Appends an rb_file, with its first offset alone, for each one in the folder, in order. */
enum rb_status rb_files_list(const struct rb_folder *folder, struct rb_fifo *files);

#endif
