/* RAM disks in a takeover: each is copied while nothing runs, and starts from that afterwards. */
#include "bdev/modules/memory/rpc_takeover.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/memory/memory.h"

#define CONTENTS_KEY "ram %s"

struct copy {
	char name[BDEV_NAME_MAX + 1];
	int fd;
	/* In a successor. It is taken before the commitment, since the disk is lost without it. */
	struct core_dma_region *memory;
	bool was_tried; /* the disk has begun to start from it */
	LIST_ENTRY(copy) link;
};

LIST_HEAD(copies, copy);

static struct copies given;
static struct copies inherited; /* under the objects' lock */

static struct copy *add_copy(struct copies *copies, const char *name)
{
	struct copy *copy = calloc(1, sizeof *copy);

	if (!copy)
		return NULL;
	snprintf(copy->name, sizeof copy->name, "%s", name);
	copy->fd = -1;
	LIST_INSERT_HEAD(copies, copy, link);
	return copy;
}

static void drop_copy(struct copy *copy)
{
	LIST_REMOVE(copy, link);
	core_close(&copy->fd);
	core_dma_put(copy->memory);
	free(copy);
}

/* ---- The predecessor ---- */

static int describe(json_object *own)
{
	struct bdev **list = bdev_list();
	int rc = list ? 0 : control_fail_memory();

	for (size_t i = 0; rc == 0 && list[i]; i++) {
		struct bdev_info info;

		bdev_get_info(list[i], &info);
		if (strcmp(info.module, "malloc") != 0)
			continue;

		json_object *item = control_set_object(own, info.name);

		control_set_int(item, "size", (int64_t)info.size);
		control_set_int(item, "numa_node", info.numa_node);
		rc = add_copy(&given, info.name) ? 0 : control_fail_memory();
	}
	bdev_list_free(list);
	return rc;
}

static int give_contents(json_object *own)
{
	char key[BDEV_NAME_MAX + sizeof CONTENTS_KEY];
	int rc = 0;

	for (struct copy *copy = LIST_FIRST(&given); copy && rc == 0;
	     copy = LIST_NEXT(copy, link)) {
		if ((rc = bdev_malloc_save(copy->name)) < 0)
			return rc;
		copy->fd = rc;
		snprintf(key, sizeof key, CONTENTS_KEY, copy->name);
		rc = control_takeover_give(key, copy->fd);
	}
	return rc;
}

static void resume(void)
{
	for (struct copy *copy = LIST_FIRST(&given), *next; copy; copy = next) {
		next = LIST_NEXT(copy, link);
		drop_copy(copy);
	}
}

/* ---- The successor ---- */

static int take_memory(json_object *described)
{
	CONTROL_LOCK_SCOPE();

	CONTROL_FOREACH_KEY(entry, described) {
		struct copy *copy = add_copy(&inherited, lh_entry_k(entry));
		json_object *item = lh_entry_v(entry);

		if (!copy)
			return control_fail_memory();
		if (core_dma_alloc(control_get_int(item, "size", 0),
				   (int)control_get_int(item, "numa_node", -1), &copy->memory) < 0)
			return core_fail(-ENOMEM, "bdev %s: %s", copy->name, core_error());
	}
	return 0;
}

static int take_contents(json_object *sealed)
{
	CONTROL_LOCK_SCOPE();
	struct copy *copy;

	LIST_FOREACH(copy, &inherited, link)
		if ((copy->fd = core_inherited(CONTENTS_KEY, copy->name)) < 0)
			return core_fail(-EPROTO, "bdev %s: its contents were not passed",
					 copy->name);
	return 0;
}

static struct copy *find_inherited(const char *name)
{
	CONTROL_LOCK_SCOPE();
	struct copy *copy;

	LIST_FOREACH(copy, &inherited, link)
		if (strcmp(copy->name, name) == 0)
			break;
	return copy;
}

int memory_inheritance_get(const struct control_step *step, struct core_dma_region **memory)
{
	struct copy *copy = find_inherited(step->name);

	*memory = NULL;
	if (!copy)
		return 0;
	/* The disk never came up, and this is another of its name. */
	if (copy->was_tried && !step->is_retry) {
		memory_inheritance_drop(step->name);
		return 0;
	}
	copy->was_tried = true;
	*memory = copy->memory;
	return bdev_malloc_load(copy->memory, copy->fd);
}

void memory_inheritance_drop(const char *name)
{
	struct copy *copy = find_inherited(name);
	CONTROL_LOCK_SCOPE();

	if (copy)
		drop_copy(copy);
}

const struct control_takeover memory_takeover = {
	.key = "ram",
	.describe = describe,
	.seal = give_contents,
	.resume = resume,
	.prepare = take_memory,
	.accept = take_contents,
};
