/* Opens an image and its chain of backing files, and notices when one of them changes. */
#include "bdev/modules/qcow2/image.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHAIN_MAX 16
/* The bytes that QEMU locks, as does a Ferrule that writes the file. */
#define QEMU_WRITES 101
#define QEMU_FORBIDS_WRITES 201

int qcow2_file_read(const struct qcow2_image *image, void *buffer, size_t length, uint64_t offset)
{
	uint64_t size = image->opened.st_size;

	if (offset >= size)
		return qcow2_fail_damaged(image, "it points to byte %" PRIu64 ", past its end",
					  offset);

	size_t stored = CORE_MIN(length, size - offset);

	memset((char *)buffer + stored, 0, length - stored);
	for (size_t done = 0; done < stored;) {
		ssize_t count = pread(image->fd, (char *)buffer + done, stored - done,
				      (off_t)(offset + done));

		if (count == 0)
			return core_fail(-ESTALE, "%s has been truncated", image->path);
		if (count < 0 && errno != EINTR)
			return core_fail(-errno, "%s: cannot read it: %m", image->path);
		done += CORE_MAX(count, 0);
	}
	return 0;
}

/* A file that cannot be locked is read all the same, since a change shows in its time. */
static int keep_writers_out(const struct qcow2_image *image)
{
	struct flock ours = { .l_type = F_RDLCK, .l_start = QEMU_FORBIDS_WRITES, .l_len = 1 };
	struct flock theirs = { .l_type = F_WRLCK, .l_start = QEMU_WRITES, .l_len = 1 };

	fcntl(image->fd, F_OFD_SETLK, &ours);
	if (fcntl(image->fd, F_OFD_GETLK, &theirs) == 0 && theirs.l_type != F_UNLCK)
		return core_fail(-EBUSY,
				 "%s: QEMU or a disk is writing this image; stop that first",
				 image->path);
	return 0;
}

static int open_file(struct qcow2_image *image)
{
	/* O_NONBLOCK, or a FIFO would hang us. */
	image->fd = open(image->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
	if (image->fd < 0 || fstat(image->fd, &image->opened) < 0)
		return core_fail(-errno,
				 "%s: cannot open it: %m; check the path and its permissions",
				 image->path);
	if (!S_ISREG(image->opened.st_mode))
		return core_fail(-EINVAL, "%s is not a plain file; copy the image into one",
				 image->path);
	image->header.size = image->opened.st_size;
	return keep_writers_out(image);
}

static int read_tables(struct qcow2_image *image)
{
	const struct qcow2_header *header = &image->header;
	int rc = qcow2_header_read(image);

	if (rc < 0)
		return rc;
	image->l1 = calloc(header->l1_count, sizeof(uint64_t));
	image->cache = qcow2_cache_create(header->cluster_bits);
	if (!image->l1 || !image->cache)
		return core_fail(-ENOMEM, "%s: out of memory", image->path);
	return qcow2_file_read(image, image->l1, header->l1_count * sizeof(uint64_t),
			       header->l1_offset);
}

static int open_one(const char *path, bool is_raw, struct qcow2_image **opened)
{
	struct qcow2_image *image = *opened = malloc(sizeof(*image));

	if (image)
		*image = (struct qcow2_image){ .path = strdup(path), .fd = -1, .is_raw = is_raw };
	if (!image || !image->path)
		return core_fail(-ENOMEM, "%s: out of memory", path);
	return open_file(image) ?: is_raw ? 0 : read_tables(image);
}

/* An image could name any file of the host's, and a raw one could pass itself off as qcow2. */
static int open_backing(struct qcow2_image *image, unsigned flags)
{
	const char *name = image->header.backing_name, *format = image->header.backing_format;
	const char *slash = name[0] == '/' ? NULL : strrchr(image->path, '/');
	char *path;

	if (!(flags & QCOW2_FOLLOW_BACKING))
		return core_fail(-EPERM,
				 "%s has the backing file %.256s; if guests may read that, add "
				 "\",backing\"",
				 image->path, name);
	if (strcmp(format, "qcow2") != 0 && strcmp(format, "raw") != 0)
		return core_fail(
			-ENOTSUP,
			"%s has a backing file of the format \"%s\"; name qcow2 or raw with "
			"qemu-img rebase -u -F, or use qemu-img convert",
			image->path, format);
	if (asprintf(&path, "%.*s%s", slash ? (int)(slash + 1 - image->path) : 0, image->path,
		     name) < 0)
		return core_fail(-ENOMEM, "%s: out of memory", image->path);

	int rc = open_one(path, strcmp(format, "raw") == 0, &image->backing);

	free(path);
	return rc;
}

int qcow2_image_open(const char *path, unsigned flags, struct qcow2_image **opened)
{
	struct qcow2_image *top;
	int rc = open_one(path, flags & QCOW2_RAW, &top), count = 1;

	for (struct qcow2_image *image = top; rc == 0 && image->header.backing_name[0];
	     image = image->backing)
		rc = ++count <= CHAIN_MAX ? open_backing(image, flags)
					  : core_fail(-ELOOP,
						      "%s is a chain of over %d files; join them "
						      "with qemu-img convert",
						      path, CHAIN_MAX);
	if (rc < 0)
		qcow2_image_close(top);
	else
		*opened = top;
	return rc;
}

void qcow2_image_close(struct qcow2_image *image)
{
	while (image) {
		struct qcow2_image *backing = image->backing;

		qcow2_cache_destroy(image->cache);
		core_close(&image->fd);
		free(image->l1);
		free(image->path);
		free(image);
		image = backing;
	}
}

static uint64_t written_ns(const struct stat *status)
{
	return status->st_mtim.tv_sec * CORE_SEC + status->st_mtim.tv_nsec;
}

int qcow2_image_check(const struct qcow2_image *image)
{
	for (struct stat now; image; image = image->backing) {
		if (fstat(image->fd, &now) < 0)
			return core_fail(-errno, "%s: cannot examine it: %m", image->path);
		if (now.st_size != image->opened.st_size ||
		    written_ns(&now) != written_ns(&image->opened))
			return core_fail(-ESTALE, "%s has changed since it was opened",
					 image->path);
	}
	return 0;
}

static void mix(uuid_t digest, const void *bytes, size_t length)
{
	uuid_t before;

	uuid_copy(before, digest);
	uuid_generate_sha1(digest, before, bytes, length);
}

/* It leaves out the inode, so that a copy which keeps the time is the same image. */
void qcow2_image_identify(const struct qcow2_image *image, uuid_t digest)
{
	for (uuid_clear(digest); image; image = image->backing) {
		uint64_t facts[] = { htole64(image->opened.st_size),
				     htole64(written_ns(&image->opened)) };

		mix(digest, facts, sizeof(facts));
		if (!image->is_raw)
			mix(digest, image->l1, image->header.l1_count * sizeof(uint64_t));
	}
}
