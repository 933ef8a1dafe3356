/* Setting rate limits, and the groups that share them. throttle.c enforces them. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/layer.h"

struct bdev_group {
	char name[BDEV_NAME_MAX + 1];
	struct bdev_allowance allowance;
	LIST_ENTRY(bdev_group) link;
};

/* Guards all below and each bdev's `qos`. Its holders wait for reactors, but never for storage. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, bdev_group) groups;
static LIST_HEAD(, bdev) limited; /* the bdevs that have ever had a limit or a group */
static bool ended;

static struct bdev_terms terms_of(struct bdev_allowance *allowance)
{
	struct bdev_terms terms = { 0 };

	if (allowance) {
		memcpy(terms.rates, allowance->rates, sizeof terms.rates);
		terms.clocks = allowance->clocks;
	}
	return terms;
}

/* Returns once every channel has the bdev's limits as they now are. */
static void enforce(struct bdev *bdev)
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);
	struct bdev_group *group = bdev->qos.group;
	bool on = !ended && !bdev->qos.suspensions;
	struct bdev_channel *channel;

	bdev->terms[BDEV_SCOPE_OWN] = terms_of(on ? &bdev->qos.own : NULL);
	bdev->terms[BDEV_SCOPE_GROUP] = terms_of(on && group ? &group->allowance : NULL);
	LIST_FOREACH(channel, &bdev->channels, link)
		core_reactor_call(channel->reactor, bdev_throttle_adopt, channel);
}

static void change(struct bdev_allowance *allowance, uint64_t rates[BDEV_QOS_COUNT])
{
	for (int kind = 0; kind < BDEV_QOS_COUNT; kind++) {
		if (rates[kind] != BDEV_QOS_KEEP)
			allowance->rates[kind] = rates[kind];
		rates[kind] = allowance->rates[kind];
	}
}

static int find_group(const char *name, struct bdev_group **group)
{
	LIST_FOREACH(*group, &groups, link)
		if (strcmp((*group)->name, name) == 0)
			return 0;
	return core_fail(-ENODEV, "group %.64s does not exist; ferrule_qos_group_set makes one",
			 name);
}

int bdev_qos_set(const char *name, uint64_t rates[BDEV_QOS_COUNT], const char *group_name)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);
	CORE_LOCK_SCOPE(&lock);
	struct bdev_group *group = NULL;
	int rc;

	if (!bdev || bdev->deleted)
		return core_fail(-ENODEV,
				 "bdev %s does not exist; bdev_get_bdevs lists those that do",
				 name);
	if (group_name && group_name[0] && (rc = find_group(group_name, &group)) < 0)
		return rc;
	if (group_name)
		bdev->qos.group = group;
	if (!bdev->qos.listed)
		LIST_INSERT_HEAD(&limited, bdev, qos.link);
	bdev->qos.listed = true;
	change(&bdev->qos.own, rates);
	enforce(bdev);
	return 0;
}

void bdev_qos_get(struct bdev *bdev, struct bdev_qos_info *info)
{
	CORE_LOCK_SCOPE(&lock);
	const struct bdev_group *group = bdev->qos.group;

	*info = (struct bdev_qos_info){ 0 };
	memcpy(info->rates, bdev->qos.own.rates, sizeof info->rates);
	if (group) {
		memcpy(info->group, group->name, sizeof info->group);
		memcpy(info->group_rates, group->allowance.rates, sizeof info->group_rates);
	}
}

int bdev_qos_group_set(const char *name, uint64_t rates[BDEV_QOS_COUNT])
{
	CORE_LOCK_SCOPE(&lock);
	struct bdev_group *group;
	struct bdev *bdev;

	if (!name[0] || strlen(name) > BDEV_NAME_MAX)
		return core_fail(-EINVAL, "group '%.40s': give a name of 1 to %d bytes", name,
				 BDEV_NAME_MAX);
	if (find_group(name, &group) < 0) {
		if (!(group = calloc(1, sizeof *group)))
			return core_fail(-ENOMEM, "group %s: out of memory", name);
		snprintf(group->name, sizeof group->name, "%s", name);
		LIST_INSERT_HEAD(&groups, group, link);
	}
	change(&group->allowance, rates);
	LIST_FOREACH(bdev, &limited, qos.link)
		if (bdev->qos.group == group)
			enforce(bdev);
	return 0;
}

int bdev_qos_group_delete(const char *name)
{
	CORE_LOCK_SCOPE(&lock);
	struct bdev_group *group;
	struct bdev *bdev;
	int rc = find_group(name, &group);

	if (rc < 0)
		return rc;
	LIST_FOREACH(bdev, &limited, qos.link)
		if (bdev->qos.group == group)
			return core_fail(
				-EBUSY,
				"group %s: bdev %s is in it; give that the group \"\" first", name,
				bdev->name);
	LIST_REMOVE(group, link);
	free(group);
	return 0;
}

void bdev_qos_forget_groups(void)
{
	CORE_LOCK_SCOPE(&lock);

	for (struct bdev_group *group = LIST_FIRST(&groups), *next; group; group = next) {
		next = LIST_NEXT(group, link);
		free(group);
	}
	LIST_INIT(&groups);
}

void bdev_qos_end(void)
{
	CORE_LOCK_SCOPE(&lock);
	struct bdev *bdev;

	ended = true;
	LIST_FOREACH(bdev, &limited, qos.link)
		enforce(bdev);
}

static void add_suspensions(struct bdev *bdev, int count)
{
	for (; bdev; bdev = bdev->base) {
		bdev->qos.suspensions += count;
		if (bdev->qos.listed)
			enforce(bdev);
	}
}

void bdev_qos_suspend(struct bdev *bdev, bool suspend)
{
	CORE_LOCK_SCOPE(&lock);
	add_suspensions(bdev, suspend ? 1 : -1);
}

void bdev_qos_set_base(struct bdev *layer, struct bdev *base)
{
	CORE_LOCK_SCOPE(&lock);
	add_suspensions(layer->base, -layer->qos.suspensions);
	layer->base = base;
	add_suspensions(base, layer->qos.suspensions);
}

void bdev_qos_forget(struct bdev *bdev)
{
	CORE_LOCK_SCOPE(&lock);

	if (bdev->qos.listed)
		LIST_REMOVE(bdev, qos.link);
	bdev->qos.listed = false;
	bdev->qos.group = NULL;
}
