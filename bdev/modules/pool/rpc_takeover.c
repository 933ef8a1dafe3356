/*
 * The pools' part in a takeover. The predecessor offers each pool whose storage can stand by, and
 * says which volumes can. The rest are opened once it has exited, as after a kill.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "bdev/handle.h"
#include "bdev/modules/pool/rpc.h"

#define OFFER_KEY "pool %s"
#define HALT_NS (500 * CORE_MSEC)

/* The part of the message, under the objects' lock. */
static json_object *described;

static json_object *entry_of(const char *list, const char *name)
{
	return json_object_object_get(json_object_object_get(described, list), name);
}

bool pool_can_stand_by(const struct control_object *pool)
{
	return entry_of("pools", pool->name);
}

bool pool_volume_can_stand_by(const struct control_object *volume)
{
	return entry_of("volumes", volume->name);
}

bool pool_volume_awaits_base(const struct control_object *volume)
{
	const char *name = control_get_string(entry_of("volumes", volume->name), "base");
	CORE_CLEANUP(bdev_put_at) struct bdev *base = name ? bdev_find(name) : NULL;

	return core_standby_for() && name && !base;
}

int pool_inherit_offer(const char *name)
{
	return core_inherited(OFFER_KEY, name);
}

static void set_described(json_object *part)
{
	CONTROL_LOCK_SCOPE();

	json_object_put(described);
	described = json_object_get(part);
}

/* ---- The predecessor ---- */

struct offer {
	struct open_pool *open;
	int fd;
	SLIST_ENTRY(offer) link;
};

static SLIST_HEAD(, offer) offers; /* a pool comes before any that it lies on */

static void add_entry(const char *list, const char *name, const char *base)
{
	CONTROL_LOCK_SCOPE();
	json_object *entry = control_set_object(json_object_object_get(described, list), name);

	if (base)
		control_set_string(entry, "base", base);
}

static int offer_pool(const char *name)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	char key[sizeof OFFER_KEY + POOL_NAME_MAX];
	struct bdev_info info;
	int rc = pool_rpc_get(name, &open);

	if (rc < 0)
		return rc;

	CORE_CLEANUP(bdev_put_at)
	struct bdev *device = bdev_handle_get_bdev(pool_get_handle(open->pool));

	bdev_get_info(device, &info);
	if (!control_bdev_can_stand_by(info.name))
		return 0;

	struct offer *offer = malloc(sizeof *offer);

	if (!offer)
		return control_fail_memory();
	*offer = (struct offer){ .open = open, .fd = memfd_create("ferrule-pool", MFD_CLOEXEC) };
	open = NULL;
	SLIST_INSERT_HEAD(&offers, offer, link);
	if (offer->fd < 0)
		return core_fail(-errno, "pool %s: cannot make a file for its maps: %m", name);
	add_entry("pools", name, NULL);
	snprintf(key, sizeof key, OFFER_KEY, name);
	return pool_offer(offer->open->pool, offer->fd) ?: control_takeover_give(key, offer->fd);
}

/* The successor opens an image for itself, but a base that is a bdev has to be there. */
static void offer_volume(const char *name)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *base = pool_base_of(name);
	struct bdev_info info;

	if (base)
		bdev_get_info(base, &info);
	if (!base || strcmp(info.module, "qcow2") == 0)
		add_entry("volumes", name, NULL);
	else if (control_bdev_can_stand_by(info.name))
		add_entry("volumes", name, info.name);
}

/* Returns the pools that are not offered yet, and such volumes of the others: [{name, is_pool}]. */
static json_object *list_candidates(void)
{
	CONTROL_LOCK_SCOPE();
	json_object *list = control_new_array();

	CONTROL_FOREACH_OBJECT(object) {
		bool is_pool = strcmp(object->kind->noun, POOL_NOUN) == 0;
		bool is_volume = pool_rpc_is_volume(object) &&
				 entry_of("pools", control_get_string(object->spec.params, "pool"));

		if (object->state != CONTROL_UP || !(is_pool || is_volume) ||
		    object->kind->can_stand_by(object))
			continue;

		json_object *item = control_append_object(list);

		control_set_string(item, "name", object->name);
		control_set_bool(item, "is_pool", is_pool);
	}
	return list;
}

/* Pools and bases may lie on volumes, so it goes round until nothing more can stand by. */
static int describe(json_object *own)
{
	json_object *pools = control_set_object(own, "pools");
	json_object *volumes = control_set_object(own, "volumes");
	int rc = control_json_check_memory();

	set_described(own);
	for (int count = -1; rc == 0;) {
		CONTROL_AUTO_PUT json_object *candidates = list_candidates();
		int last_count = count;

		count = json_object_object_length(pools) + json_object_object_length(volumes);
		if (count == last_count)
			break;
		CONTROL_FOREACH_ITEM(item, candidates) {
			if (!control_get_bool(item, "is_pool"))
				offer_volume(control_get_string(item, "name"));
			else
				rc = rc ?: offer_pool(control_get_string(item, "name"));
		}
	}
	set_described(NULL);
	return rc ?: control_json_check_memory();
}

static int quiesce(json_object *own)
{
	struct offer *offer;
	int rc = 0;

	SLIST_FOREACH(offer, &offers, link)
		rc = rc ?: pool_halt(offer->open->pool, HALT_NS);
	return rc;
}

static void resume(void)
{
	for (struct offer *offer; (offer = SLIST_FIRST(&offers)); free(offer)) {
		SLIST_REMOVE_HEAD(&offers, link);
		pool_withdraw(offer->open->pool);
		pool_rpc_put_at(&offer->open);
		core_close(&offer->fd);
	}
}

/* ---- The successor ---- */

static int inherit(json_object *part)
{
	set_described(part);
	return 0;
}

/* It keeps each pool open from here on. */
static int prepare(json_object *part)
{
	CONTROL_FOREACH_KEY(entry, json_object_object_get(part, "pools")) {
		struct offer *offer = calloc(1, sizeof *offer);

		if (!offer)
			return control_fail_memory();
		SLIST_INSERT_HEAD(&offers, offer, link);

		int rc = pool_rpc_get(lh_entry_k(entry), &offer->open)
				 ?: pool_catch_up(offer->open->pool);

		if (rc < 0)
			return rc;
	}
	return 0;
}

static int accept_pools(json_object *sealed)
{
	struct offer *offer;
	int rc = 0;

	SLIST_FOREACH(offer, &offers, link)
		rc = rc ?: pool_accept(offer->open->pool);
	return rc;
}

static void proceed(void)
{
	for (struct offer *offer; (offer = SLIST_FIRST(&offers)); free(offer)) {
		SLIST_REMOVE_HEAD(&offers, link);
		pool_proceed(offer->open->pool);
		pool_rpc_put_at(&offer->open);
	}
}

static void settle(json_object *concluded)
{
	set_described(NULL);
}

const struct control_takeover pool_takeover = {
	.key = "pools",
	.describe = describe,
	.quiesce = quiesce,
	.resume = resume,
	.inherit = inherit,
	.prepare = prepare,
	.accept = accept_pools,
	.proceed = proceed,
	.settle = settle,
};
