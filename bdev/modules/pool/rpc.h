/*
 * What the methods of pools share. A pool that is open is an object, and so is each volume or
 * snapshot that is open as a bdev. The pool itself is the record of all the rest.
 */
#pragma once

#include "bdev/modules/pool/pool.h"
#include "bdev/rpc.h"
#include "control/takeover.h"

#define POOL_NOUN "pool"
#define POOL_SCHEME "pool://"
#define POOL_NAME_PARAM CONTROL_PARAM("name", STRING, REQUIRED, "the pool's name")

extern const struct control_method pool_methods[], pool_upkeep_methods[], pool_volume_methods[],
	pool_flatten_methods[], pool_report_methods[], pool_lvol_methods[], pool_rename_methods[],
	pool_search_methods[];

/* ---- rpc_open.c: the pools that are open. These calls are safe under the objects' lock ---- */

struct open_pool {
	struct pool *pool;
	bool is_volatile; /* on RAM, so it starts empty */

	/* Owned by rpc_open.c. */
	char name[POOL_NAME_MAX + 1];
	unsigned references;
	bool is_closing;
	LIST_ENTRY(open_pool) link;
};

#define POOL_AUTO_PUT CORE_CLEANUP(pool_rpc_put_at)

/* Takes over `pool`, also if it fails. */
int pool_rpc_publish(const char *name, struct pool *pool, bool is_volatile);
/* Gives a reference, which keeps the pool open. */
int pool_rpc_get(const char *name, struct open_pool **open);
/* Accepts NULL. */
void pool_rpc_put_at(struct open_pool **open);
/* Whether a close waits for the references to go. */
bool pool_rpc_is_closing(const struct open_pool *open);
void pool_rpc_set_name(struct open_pool *open, const char *name);
/* These two wait, so they are not for use under the lock. */
void pool_rpc_close(const char *name);
void pool_rpc_close_all(void);

/* ---- rpc_pool.c ---- */

int pool_rpc_check_name(const char *name);
/* Leaves the storage of a pool that is closed blank, and so fit for another. */
int pool_rpc_erase(struct bdev *device);

/* The rest is under the lock. */

/* By name or UUID; NULL if there is none. */
struct control_object *pool_rpc_object(struct control_call *call, const char *name);
/* Likewise, but it explains a failure. */
int pool_rpc_find_object(struct control_call *call, const char *name, struct control_object **pool);
/* Removes the pool with its open volumes. Unless `cuts_off`, it refuses if any is in use. */
int pool_rpc_remove(struct control_call *call, struct control_object *pool, bool cuts_off);
/* Removes the storage that a pool's source added, if nothing but that pool uses it. */
int pool_rpc_remove_storage(struct control_call *call, const char *bdev,
			    const struct control_object *pool);

/* ---- rpc_volume.c ---- */

struct volume_name {
	char pool[POOL_NAME_MAX + 1];
	char volume[POOL_VOLUME_NAME_MAX + 1];
};

extern const struct bdev_kind pool_volume_kind;

/* Under the lock. */
static inline bool pool_rpc_is_volume(const struct control_object *object)
{
	return object && object->kind == &pool_volume_kind.kind;
}

int pool_rpc_check_volume_name(const char *name);
/* Under the lock: the volume of an object, whether or not that has started. */
void pool_rpc_name_volume(const struct control_object *object, struct volume_name *name);
/* Under the lock: the object that has this volume open, or NULL. */
struct control_object *pool_rpc_find_opener(struct control_call *call,
					    const struct volume_name *name);
/* Gives the volume's bdev, if it has one, the alias POOL/VOLUME. */
void pool_rpc_set_alias(const char *pool, const struct pool_volume_info *info);

/* ---- rpc_source.c ---- */

extern const struct control_scheme pool_schemes[];

/* Reads POOL/VOLUME, with or without pool://. */
int pool_rpc_parse_name(const char *text, struct volume_name *name);
/* Under the lock: likewise, or a volume's UUID or the name of its bdev. -ENODEV if there is none.
 */
int pool_rpc_resolve(struct control_call *call, const char *text, struct volume_name *name);

/* ---- rpc_base.c: external bases, each of which is open once for all of its clones ---- */

/* Gives the text that a pool is to keep of a source, to free(), and the size. */
int pool_base_describe(const char *source, bool follow_backing, char **text, uint64_t *size);
/* Fails unless the text is of a base that has this size. */
int pool_base_check_size(const char *text, uint64_t size);
/* Opens it for the bdev `user`, unless it has changed. The base lasts until it is released. */
int pool_base_open(const char *text, const char *user, struct bdev **base);
/* Does nothing if `user` has no base. */
void pool_base_release(const char *user);
/* Returns a reference to the base of `user`, or NULL. */
struct bdev *pool_base_of(const char *user);
/* Whether this bdev is any volume's base. */
bool pool_base_is_used(const char *bdev);
/* Sets `key` to the source that the text names. */
void pool_base_report(json_object *item, const char *key, const char *text);
void pool_base_release_all(void);

/* ---- rpc_flatten.c ---- */

/* In a plan: ends any flatten of this volume's bdev. */
int pool_flatten_remove(struct control_call *call, const char *bdev);
/* Returns once all their threads have ended. */
void pool_flatten_stop_all(void);

/* ---- rpc_takeover.c ---- */

extern const struct control_takeover pool_takeover;

/* Under the lock. */
bool pool_can_stand_by(const struct control_object *pool);
bool pool_volume_can_stand_by(const struct control_object *volume);
/* Likewise: whether it is on standby, and the bdev that is its base has yet to start. */
bool pool_volume_awaits_base(const struct control_object *volume);
/* Returns the predecessor's file for this pool, to close; or -1. */
int pool_inherit_offer(const char *name);

/* ---- rpc_report.c ---- */

extern const struct control_metric pool_metrics[];

void pool_put_metrics(struct control_page *page);
/* Returns the names of all pools, open or not. */
json_object *pool_rpc_list_names(void);
void pool_rpc_set_uuid(json_object *item, const char *key, const uuid_t uuid);

/* ---- rpc_lvol_report.c ---- */

#define POOL_STORE_PARAMS(uuid_key)                                     \
	CONTROL_PARAM("lvs_name", STRING, OPTIONAL, "the pool's name"), \
		CONTROL_PARAM(uuid_key, STRING, OPTIONAL, "or its UUID")

extern const struct control_method pool_lvol_report_methods[];

/* As `describe` in struct bdev_kind. */
void pool_lvol_describe(json_object *drivers, json_object *own, const struct bdev_info *info);
/* Unlocked: the name of the pool that a call means by `lvs_name`, or by the UUID at `uuid_key`. */
int pool_lvol_find_store(struct control_call *call, const char *uuid_key,
			 char name[POOL_NAME_MAX + 1]);

/* ---- rpc_search.c ---- */

/* As `seek` in struct control_module. */
int pool_seek(const char *name, const char *place);
/* Likewise for a pool's name or UUID. Finding nothing is no failure. */
int pool_seek_pool(const char *name, const char *place);
