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

/* 0 if the limit has no burst. */
static uint64_t burst_window(const struct bdev_qos_limits *limits, enum bdev_qos_kind kind)
{
	uint64_t rate = limits->rates[kind];
	uint64_t peak = kind < BDEV_QOS_BURSTS ? limits->rates[BDEV_QOS_BURST_IOS + kind] : 0;

	return rate && peak > rate ? bdev_rate_burst_window(rate, peak, limits->burst_seconds) : 0;
}

static uint64_t window(const struct bdev_qos_limits *limits, enum bdev_qos_kind kind)
{
	uint64_t rate = limits->rates[kind];
	/* However low a limit is, a request that keeps to it is not delayed. */
	uint64_t request_ns = rate && bdev_qos_counts_requests(kind) ? CORE_SEC / rate : 0;

	return CORE_MAX(CORE_MAX(burst_window(limits, kind), request_ns), BDEV_RATE_WINDOW_NS);
}

static struct bdev_terms terms_of(struct bdev_allowance *allowance)
{
	struct bdev_terms terms = { .clocks = allowance ? allowance->clocks : NULL };

	for (int kind = 0; allowance && kind < BDEV_QOS_COUNT; kind++) {
		terms.rates[kind] = allowance->limits.rates[kind];
		terms.windows_ns[kind] = window(&allowance->limits, kind);
	}
	return terms;
}

static struct bdev_qos_status status_of(const struct bdev_allowance *allowance)
{
	uint32_t seconds = allowance->limits.burst_seconds, left = seconds;

	for (int kind = 0; kind < BDEV_QOS_BURSTS; kind++) {
		uint64_t window_ns = burst_window(&allowance->limits, kind);
		unsigned __int128 unsold_ns =
			bdev_rate_unsold(&allowance->clocks[kind], window_ns, core_clock());

		if (window_ns)
			left = CORE_MIN(left, (unsold_ns * seconds + window_ns / 2) / window_ns);
	}
	return (struct bdev_qos_status){ allowance->limits, left };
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

/* A burst that is new, or has changed, starts with all its credit. */
static void change(struct bdev_allowance *allowance, const struct bdev_qos_limits *limits)
{
	for (int kind = 0; kind < BDEV_QOS_BURSTS; kind++) {
		uint64_t window_ns = burst_window(limits, kind);

		if (window_ns && window_ns != burst_window(&allowance->limits, kind))
			__atomic_store_n(&allowance->clocks[kind], 0, __ATOMIC_RELAXED);
	}
	allowance->limits = *limits;
}

static int find_group(const char *name, struct bdev_group **group)
{
	LIST_FOREACH(*group, &groups, link)
		if (strcmp((*group)->name, name) == 0)
			return 0;
	return core_fail(-ENODEV, BDEV_QOS_NO_GROUP, name);
}

int bdev_qos_set(const char *name, const struct bdev_qos_limits *limits, const char *group_name)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);
	CORE_LOCK_SCOPE(&lock);
	struct bdev_group *group = NULL;
	int rc;

	if (!bdev || bdev->deleted)
		return core_fail(-ENODEV,
				 "bdev %s does not exist; `ferrulectl list` shows the disks", name);
	if (group_name && group_name[0] && (rc = find_group(group_name, &group)) < 0)
		return rc;
	bdev->qos.group = group;
	if (!bdev->qos.listed)
		LIST_INSERT_HEAD(&limited, bdev, qos.link);
	bdev->qos.listed = true;
	change(&bdev->qos.own, limits);
	enforce(bdev);
	return 0;
}

void bdev_qos_get(struct bdev *bdev, struct bdev_qos_info *info)
{
	CORE_LOCK_SCOPE(&lock);
	const struct bdev_group *group = bdev->qos.group;

	*info = (struct bdev_qos_info){ .own = status_of(&bdev->qos.own) };
	if (group) {
		memcpy(info->group, group->name, sizeof info->group);
		info->shared = status_of(&group->allowance);
	}
}

void bdev_qos_visit_groups(void (*visit)(void *arg, const char *name,
					 const struct bdev_qos_status *status),
			   void *arg)
{
	CORE_LOCK_SCOPE(&lock);
	const struct bdev_group *group;

	LIST_FOREACH(group, &groups, link) {
		struct bdev_qos_status status = status_of(&group->allowance);

		visit(arg, group->name, &status);
	}
}

int bdev_qos_group_set(const char *name, const struct bdev_qos_limits *limits)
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
	change(&group->allowance, limits);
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
			return core_fail(-EBUSY, BDEV_QOS_GROUP_IN_USE, name, bdev->name);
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
