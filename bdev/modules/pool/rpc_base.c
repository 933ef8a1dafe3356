/*
 * External bases. A pool keeps a line of JSON for each, which is a stored format: where the
 * base is, and an identity that tells whether it has changed.
 */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "bdev/modules/file/format.h"
#include "bdev/modules/pool/rpc.h"
#include "bdev/modules/qcow2/qcow2.h"

#define TEXT_VERSION 1

/* One volume's hold on its base. Those with the same text have the same bdev. */
struct use {
	char user[BDEV_NAME_MAX + 1];
	struct bdev *base; /* a reference */
	bool is_ours;	   /* an image that was opened here, and is deleted with its last use */
	LIST_ENTRY(use) link;
	char text[];
};

/* It is never held across anything that waits. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, use) uses;

static const char *get(json_object *record, const char *key)
{
	return control_get_string(record, key) ?: "";
}

static bool is_image(json_object *record)
{
	return strcmp(get(record, "type"), "bdev") != 0;
}

static int read_text(const char *text, json_object **record)
{
	*record = json_tokener_parse(text);
	return control_get_int(*record, "version", 0) == TEXT_VERSION
		       ? 0
		       : core_fail(-EPROTO,
				   "its base is recorded in a form that this Ferrule does not "
				   "know; use the one that made the clone");
}

/* ---- Opening ---- */

static int open_image(json_object *record, struct bdev **base, uuid_t identity)
{
	static atomic_uint count;
	const char *path = get(record, "path");
	char name[BDEV_NAME_MAX + 1];
	struct bdev_qcow2_options options = {
		.name = name,
		.path = path,
		.is_raw = strcmp(get(record, "type"), "raw") == 0,
		.follow_backing = control_get_bool(record, "backing"),
	};

	snprintf(name, sizeof(name), "base~%u", ++count);
	return bdev_qcow2_create(&options, identity) ?: bdev_rpc_find(name, base);
}

/* Nothing shows that such a bdev has been written, so it must be one that cannot be. */
static int find_bdev(json_object *record, struct bdev **base, uuid_t identity)
{
	struct bdev_info info;

	if (!(*base = bdev_find(get(record, "identity")) ?: bdev_find(get(record, "path"))))
		return core_fail(-ENODEV, "its base, bdev %s, is not there; add that first",
				 get(record, "path"));
	bdev_get_info(*base, &info);
	uuid_copy(identity, info.uuid);
	return info.read_only ? 0
			      : core_fail(-EROFS,
					  "bdev %s can be written, and a base must never change; "
					  "give a snapshot, an image or a read-only bdev",
					  info.name);
}

static void close_base(struct bdev *base, bool is_ours)
{
	struct bdev_info info;

	if (base && is_ours) {
		bdev_get_info(base, &info);
		bdev_delete(info.name, NULL);
	}
	bdev_put(base);
}

/* Sets the record's "identity" and "size" to what they are now. */
static int open_base(json_object *record, struct bdev **base)
{
	struct bdev_info info;
	uuid_t identity;
	int rc = (is_image(record) ? open_image : find_bdev)(record, base, identity);

	if (rc < 0)
		return rc;
	bdev_get_info(*base, &info);
	pool_rpc_set_uuid(record, "identity", identity);
	control_set_int(record, "size", (int64_t)info.size);
	return control_json_check_memory();
}

/* ---- Describing ---- */

static int locate_image(json_object *record, const char *type, const char *path)
{
	CORE_AUTO_FREE char *directory = path[0] == '/' ? NULL : getcwd(NULL, 0);
	const char *format = strcmp(type, "raw") == 0 ? file_format_guess(path) : NULL;

	/* A clone of LUKS is LUKS, for luks-key to open. */
	if (format && !strstr(format, "LUKS"))
		return core_fail(-EINVAL,
				 "%s is %s, not a raw one; write base=qcow2:PATH, or use "
				 "qemu-img convert",
				 path, format);
	control_set_string(record, "type", type);
	control_set(record, "path",
		    control_new_text("%s%s%s", directory ?: "", directory ? "/" : "", path));
	return 0;
}

/* A bdev of an image stands for the image, which needs no other object and shows its changes. */
static int locate_bdev(json_object *record, const char *name)
{
	CONTROL_AUTO_PUT json_object *params = NULL;
	const struct bdev_kind *kind = bdev_rpc_get_kind(name, &params);
	struct stat status;

	if (kind && strcmp(kind->kind.type, "qcow2") == 0) {
		control_set_bool(record, "backing", control_get_bool(params, "backing"));
		return locate_image(record, "qcow2", get(params, "filename"));
	}
	if (stat(get(params, "filename"), &status) == 0 && S_ISREG(status.st_mode))
		return locate_image(record, "raw", get(params, "filename"));
	control_set_string(record, "type", "bdev");
	control_set_string(record, "path", name);
	return 0;
}

static const char *after(const char *text, const char *prefix)
{
	return strncasecmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static int locate(json_object *record, const char *source)
{
	if (after(source, "qcow2:"))
		return locate_image(record, "qcow2", after(source, "qcow2:"));
	if (after(source, "bdev:"))
		return locate_bdev(record, after(source, "bdev:"));
	if (strstr(source, "://") || after(source, "ram:") || after(source, "null:"))
		return core_fail(
			-EINVAL,
			"%s is neither an image nor in the same pool; add it as a read-only "
			"disk, and write base=bdev:NAME",
			source);
	return locate_image(record, "raw", source);
}

int pool_base_describe(const char *source, bool follow_backing, char **text, uint64_t *size)
{
	CONTROL_AUTO_PUT json_object *record = control_new_object();
	struct bdev *base = NULL;

	control_set_int(record, "version", TEXT_VERSION);
	control_set_bool(record, "backing", follow_backing);

	int rc = locate(record, source) ?: control_json_check_memory() ?: open_base(record, &base);

	close_base(base, is_image(record));
	if (rc < 0)
		return rc;

	const char *line = control_json_format(record, JSON_C_TO_STRING_NOSLASHESCAPE);

	*size = control_get_int(record, "size", 0);
	return line && (*text = strdup(line)) ? 0 : control_fail_memory();
}

int pool_base_check_size(const char *text, uint64_t size)
{
	CONTROL_AUTO_PUT json_object *record = NULL;
	int rc = text[0] ? read_text(text, &record)
			 : core_fail(-EINVAL, "that volume has no base outside its pool");

	if (rc == 0 && (uint64_t)control_get_int(record, "size", 0) != size)
		return core_fail(-EINVAL, "that is no copy of %s, whose size was another; give one",
				 get(record, "path"));
	return rc;
}

void pool_base_report(json_object *item, const char *key, const char *text)
{
	CONTROL_AUTO_PUT json_object *record = json_tokener_parse(text);
	bool is_raw = strcmp(get(record, "type"), "raw") == 0;

	control_set(item, key,
		    control_new_text("%s%s%s", is_raw ? "" : get(record, "type"), is_raw ? "" : ":",
				     get(record, "path")));
}

/* ---- Uses ---- */

/* Returns the bdev that is left over, if another volume has the same base open. */
static struct bdev *add_use(struct use *use)
{
	CORE_LOCK_SCOPE(&lock);
	struct bdev *spare = NULL;
	struct use *other;

	LIST_FOREACH(other, &uses, link)
		if (use->is_ours && !spare && strcmp(other->text, use->text) == 0) {
			spare = use->base;
			use->base = bdev_get(other->base);
		}
	LIST_INSERT_HEAD(&uses, use, link);
	return spare;
}

int pool_base_open(const char *text, const char *user, struct bdev **base)
{
	CONTROL_AUTO_PUT json_object *record = NULL;
	CONTROL_AUTO_PUT json_object *now = NULL;
	struct use *use = calloc(1, sizeof(*use) + strlen(text) + 1);

	if (!use)
		return control_fail_memory();

	int rc = read_text(text, &record) ?: read_text(text, &now) ?: open_base(now, &use->base);

	use->is_ours = is_image(now);
	if (rc == 0 && !json_object_equal(record, now))
		rc = core_fail(
			-ESTALE,
			"its base %s has changed since the clone was made; put the original "
			"back with cp -p or, if the bytes are the same, use `ferrulectl rebase`",
			get(record, "path"));
	if (rc < 0) {
		close_base(use->base, use->is_ours);
		free(use);
		return rc;
	}
	snprintf(use->user, sizeof(use->user), "%s", user);
	memcpy(use->text, text, strlen(text));
	close_base(add_use(use), true);
	*base = use->base;
	return 0;
}

/* NULL finds any. */
static struct use *find_locked(const char *user)
{
	struct use *use;

	LIST_FOREACH(use, &uses, link)
		if (!user || strcmp(use->user, user) == 0)
			break;
	return use;
}

static bool is_used_locked(const struct bdev *base)
{
	const struct use *use;

	LIST_FOREACH(use, &uses, link)
		if (use->base == base)
			break;
	return use != NULL;
}

static bool release(const char *user)
{
	pthread_mutex_lock(&lock);
	CORE_AUTO_FREE struct use *use = find_locked(user);

	if (use) {
		LIST_REMOVE(use, link);
		use->is_ours &= !is_used_locked(use->base);
	}
	pthread_mutex_unlock(&lock);
	if (use)
		close_base(use->base, use->is_ours);
	return use != NULL;
}

void pool_base_release(const char *user)
{
	release(user);
}

void pool_base_release_all(void)
{
	while (release(NULL))
		continue;
}

struct bdev *pool_base_of(const char *user)
{
	CORE_LOCK_SCOPE(&lock);
	const struct use *use = find_locked(user);

	return use ? bdev_get(use->base) : NULL;
}

bool pool_base_is_used(const char *name)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);
	CORE_LOCK_SCOPE(&lock);

	return is_used_locked(bdev);
}
