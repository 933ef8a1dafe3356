/* The pools that are open. A call holds a reference, so that none is closed under it. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/pool/rpc.h"

/* It is never held across anything that waits. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, open_pool) pools; /* newest first */

int pool_rpc_publish(const char *name, struct pool *pool, bool is_volatile)
{
	struct open_pool *open = malloc(sizeof(*open));

	if (!open) {
		pool_close(pool);
		return control_fail_memory();
	}
	*open = (struct open_pool){ .pool = pool, .is_volatile = is_volatile };
	pool_rpc_set_name(open, name);

	CORE_LOCK_SCOPE(&lock);
	LIST_INSERT_HEAD(&pools, open, link);
	return 0;
}

/* NULL finds the newest. */
static struct open_pool *find_locked(const char *name)
{
	struct open_pool *open;

	LIST_FOREACH(open, &pools, link)
		if (!name || strcmp(open->name, name) == 0)
			break;
	return open;
}

int pool_rpc_get(const char *name, struct open_pool **open)
{
	CORE_LOCK_SCOPE(&lock);

	if (!(*open = find_locked(name)))
		return core_fail(-ENODEV,
				 "no pool named %s is open; see `ferrulectl pool list`, and "
				 "`pool open` or `pool create`",
				 name);
	(*open)->references++;
	return 0;
}

void pool_rpc_put_at(struct open_pool **open)
{
	CORE_LOCK_SCOPE(&lock);

	if (*open && --(*open)->references == 0)
		pthread_cond_broadcast(&released);
}

bool pool_rpc_is_closing(const struct open_pool *open)
{
	CORE_LOCK_SCOPE(&lock);

	return open->is_closing;
}

void pool_rpc_set_name(struct open_pool *open, const char *name)
{
	CORE_LOCK_SCOPE(&lock);
	snprintf(open->name, sizeof(open->name), "%s", name);
}

static struct open_pool *withdraw(const char *name)
{
	CORE_LOCK_SCOPE(&lock);
	struct open_pool *open = find_locked(name);

	if (!open)
		return NULL;
	LIST_REMOVE(open, link);
	open->is_closing = true;
	while (open->references)
		pthread_cond_wait(&released, &lock);
	return open;
}

static bool close_one(const char *name)
{
	CORE_AUTO_FREE struct open_pool *open = withdraw(name);

	if (open)
		pool_close(open->pool);
	return open != NULL;
}

void pool_rpc_close(const char *name)
{
	close_one(name);
}

/* Newest first, since a pool may lie on another's volume. */
void pool_rpc_close_all(void)
{
	while (close_one(NULL))
		continue;
}
