/*
 * Passes keys to a successor: those of SPDK's methods, and the volume keys of LUKS, which then
 * needs no unlock. They go in a file in memory, since copies of a message could not all be wiped.
 */
#include <sys/mman.h>
#include <sys/stat.h>

#include "bdev/modules/crypt/rpc.h"
#include "bdev/modules/crypt/secret.h"

#define FILE_KEY "crypt keys"

static int key_file = -1;
static json_object *volumes; /* in a successor: those that have yet to start. Under the lock */

static void wipe_file(void)
{
	static const char zeroes[XTS_KEY_MAX];
	struct stat status = { 0 };

	fstat(key_file, &status);
	for (off_t at = 0; at < status.st_size && pwrite(key_file, zeroes, sizeof zeroes, at) > 0;)
		at += sizeof zeroes;
	core_close(&key_file);
}

/* ---- In the predecessor ---- */

static int put_key(json_object *item, const struct xts_key *key)
{
	if (key_file < 0)
		key_file = memfd_create("ferrule-keys", MFD_CLOEXEC);

	off_t at = lseek(key_file, 0, SEEK_END);

	if (write(key_file, key->bytes, key->size) != (ssize_t)key->size)
		return core_fail(-ENOMEM, "there is no memory or descriptor to pass the keys in");
	control_set_int(item, "at", at);
	control_set_int(item, "size", (int64_t)key->size);
	control_set_int(item, "tweak", key->tweak);
	return 0;
}

static int put_named_key(void *keys, const char *name, const struct xts_key *key, bool is_inline)
{
	json_object *item = control_set_object(keys, name);

	control_set_bool(item, "inline", is_inline);
	return put_key(item, key);
}

static int put_volume(json_object *all, struct bdev *bdev)
{
	CRYPT_AUTO_WIPE struct crypt_layer_options layer = { 0 };
	struct bdev_info info;

	bdev_get_info(bdev, &info);
	if (crypt_layer_get_luks(info.name, &layer) < 0)
		return 0; /* it is of another module */

	json_object *item = control_set_object(all, info.name);

	control_set_int(item, "offset", (int64_t)layer.offset);
	control_set_int(item, "sector_size", layer.sector_size);
	return put_key(item, &layer.key);
}

static int describe(json_object *own)
{
	json_object *all = control_set_object(own, "volumes");
	struct bdev **list = bdev_list();
	int rc = list ? crypt_rpc_visit_keys(put_named_key, control_set_object(own, "keys"))
		      : control_fail_memory();

	for (size_t i = 0; rc == 0 && list[i]; i++)
		rc = put_volume(all, list[i]);
	bdev_list_free(list);
	return rc < 0 || key_file < 0 ? rc : control_takeover_give(FILE_KEY, key_file);
}

/* ---- In the successor ---- */

static int get_key(json_object *item, struct xts_key *key)
{
	key->size = control_get_int(item, "size", 0);
	key->tweak = control_get_int(item, "tweak", 0);
	if (key->size > sizeof key->bytes ||
	    pread(key_file, key->bytes, key->size, control_get_int(item, "at", 0)) !=
		    (ssize_t)key->size)
		return core_fail(-EPROTO, "the running server has not passed its keys whole");
	return 0;
}

static int inherit(json_object *described)
{
	int rc = 0;

	if ((key_file = core_inherited(FILE_KEY)) < 0)
		return 0;
	secret_forbid_dumps();
	volumes = json_object_get(json_object_object_get(described, "volumes"));
	CONTROL_FOREACH_KEY(entry, json_object_object_get(described, "keys")) {
		XTS_AUTO_WIPE struct xts_key key = { 0 };

		rc = rc ?: get_key(lh_entry_v(entry), &key)
			?: crypt_rpc_add_key(lh_entry_k(entry), &key, control_get_bool(lh_entry_v(entry), "inline"));
	}
	return rc;
}

/* Only for its first start: a later one may be on other storage. */
bool crypt_rpc_inherit_volume(struct crypt_layer_options *layer)
{
	CONTROL_LOCK_SCOPE();
	json_object *item = json_object_object_get(volumes, layer->name);

	if (!item || get_key(item, &layer->key) < 0)
		return false;
	layer->offset = control_get_int(item, "offset", 0);
	layer->sector_size = control_get_int(item, "sector_size", 0);
	json_object_object_del(volumes, layer->name);
	return true;
}

static void settle(json_object *concluded)
{
	CONTROL_LOCK_SCOPE();

	json_object_put(volumes);
	volumes = NULL;
	wipe_file();
}

const struct control_takeover crypt_takeover = {
	.key = "crypt",
	.describe = describe,
	.resume = wipe_file,
	.inherit = inherit,
	.settle = settle,
};
