#include "bdev/handle_internal.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "bdev/layer.h"

struct region {
	struct core_dma_region *dma;
	LIST_ENTRY(region) link;
};

pthread_mutex_t bdev_handles_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t bdev_handle_let_go = PTHREAD_COND_INITIALIZER;
struct bdev_handle_list bdev_handles;

int bdev_handle_open(struct bdev *bdev, const char *kind, const char *name,
		     struct bdev_handle **opened)
{
	struct bdev_handle *handle = calloc(1, sizeof *handle);

	if (!handle)
		return core_fail(-ENOMEM, "%s %s: out of memory", kind, name);
	handle->kind = kind;
	snprintf(handle->name, sizeof handle->name, "%s", name);
	pthread_mutex_init(&handle->bdev_lock, NULL);
	pthread_mutex_init(&handle->lock, NULL);
	if (bdev)
		handle->current = (struct bdev_handle_target){ bdev_get(bdev), true };
	*opened = handle;

	CORE_LOCK_SCOPE(&bdev_handles_lock);
	LIST_INSERT_HEAD(&bdev_handles, handle, link);
	return 0;
}

int bdev_handle_open_export(struct bdev *bdev, const char *kind, const char *name,
			    struct bdev_handle **handle)
{
	int rc = bdev_handle_open(bdev, kind, name, handle);

	CORE_LOCK_SCOPE(&bdev_handles_lock);
	if (rc == 0)
		(*handle)->is_export = true;
	return rc;
}

void bdev_handle_close(struct bdev_handle *handle)
{
	if (!handle)
		return;
	pthread_mutex_lock(&bdev_handles_lock);
	while (handle->in_switch || handle->in_takeover)
		pthread_cond_wait(&bdev_handle_let_go, &bdev_handles_lock);
	LIST_REMOVE(handle, link);
	pthread_mutex_unlock(&bdev_handles_lock);
	bdev_put(handle->current.bdev);
	free(handle);
}

struct bdev *bdev_handle_get_bdev(struct bdev_handle *handle)
{
	CORE_LOCK_SCOPE(&handle->bdev_lock);
	return handle->current.bdev ? bdev_get(handle->current.bdev) : NULL;
}

int bdev_handle_map(struct bdev_handle *handle, struct core_dma_region *dma)
{
	CORE_LOCK_SCOPE(&handle->lock);
	struct region *region = malloc(sizeof *region);
	int rc;

	if (!region)
		return core_fail(-ENOMEM, "%s %s: out of memory", handle->kind, handle->name);
	if (handle->current.mapped && (rc = bdev_map(handle->current.bdev, dma)) < 0) {
		free(region);
		return rc;
	}
	region->dma = core_dma_get(dma);
	LIST_INSERT_HEAD(&handle->regions, region, link);
	return 0;
}

void bdev_handle_unmap(struct bdev_handle *handle, struct core_dma_region *dma)
{
	CORE_LOCK_SCOPE(&handle->lock);
	struct region *region;

	LIST_FOREACH(region, &handle->regions, link)
		if (region->dma == dma)
			break;
	if (!region)
		return;
	LIST_REMOVE(region, link);
	free(region);
	if (handle->current.mapped)
		bdev_unmap(handle->current.bdev, dma);
	core_dma_put(dma);
	/* The next guest's memory may fit where this one's did not. */
	if (LIST_EMPTY(&handle->regions))
		handle->current.mapped = handle->current.bdev != NULL;
}

void bdev_handle_expect_late_blocks(struct bdev_handle *handle, uint64_t since_ns)
{
	CORE_LOCK_SCOPE(&handle->lock);

	handle->fence_start_ns = since_ns;
	if (handle->current.bdev)
		bdev_expect_late_blocks(handle->current.bdev, handle->fence_start_ns);
}

static void move_witness(void *arg)
{
	struct bdev_handle_channel *channel = arg;

	if (channel->witness.tell)
		bdev_witness_move(&channel->witness, channel->channel);
}

int bdev_handle_channel_open(struct bdev_handle *handle, struct core_reactor *reactor,
			     struct bdev_handle_channel *channel)
{
	CORE_LOCK_SCOPE(&handle->lock);
	int rc = bdev_channel_open(handle->current.bdev, reactor, &channel->channel);

	if (rc < 0)
		return rc;
	channel->copy = !handle->current.mapped;
	channel->handle = handle;
	channel->reactor = reactor;
	LIST_INSERT_HEAD(&handle->channels, channel, link);
	core_reactor_call(reactor, move_witness, channel);
	return 0;
}

void bdev_handle_channel_close(struct bdev_handle_channel *channel)
{
	if (!channel->handle)
		return;

	CORE_LOCK_SCOPE(&channel->handle->lock);
	struct bdev_channel *last = channel->channel;

	LIST_REMOVE(channel, link);
	channel->channel = NULL;
	core_reactor_call(channel->reactor, move_witness, channel);
	bdev_channel_close(last);
}

int bdev_handle_channel_begin_move(struct bdev_handle_channel *channel,
				   struct core_reactor *reactor, uint64_t timeout_ns)
{
	struct bdev_handle *handle = channel->handle;

	if (core_lock_within(&handle->lock, timeout_ns) < 0)
		return core_fail(-EBUSY, "its storage is being changed; try again");

	int rc = bdev_channel_open(handle->current.bdev, reactor, &channel->spare);

	if (rc < 0)
		pthread_mutex_unlock(&handle->lock);
	return rc;
}

/* Between reactors the witness hears nothing, so it must assume that blocks are written back. */
void bdev_handle_channel_leave(struct bdev_handle_channel *channel)
{
	struct bdev_witness *witness = &channel->witness;

	if (!witness->among)
		return;
	if (witness->among->danger == BDEV_DANGER_NONE)
		witness->tell(witness, BDEV_DANGER_THIS_SERVER);
	LIST_REMOVE(witness, link);
	witness->among = NULL;
}

void bdev_handle_channel_arrive(struct bdev_handle_channel *channel)
{
	struct bdev_channel *last = channel->channel;

	if (channel->reactor != core_reactor_self()) {
		channel->reactor = core_reactor_self();
		channel->channel = channel->spare;
		channel->spare = last;
	}
	move_witness(channel);
}

void bdev_handle_channel_end_move(struct bdev_handle_channel *channel)
{
	bdev_channel_close(channel->spare);
	channel->spare = NULL;
	pthread_mutex_unlock(&channel->handle->lock);
}

/* Unmaps the regions before `end` from the spare bdev. */
static void unmap_spare(struct bdev_handle *handle, const struct region *end)
{
	for (struct region *region = LIST_FIRST(&handle->regions); region != end;
	     region = LIST_NEXT(region, link))
		bdev_unmap(handle->spare.bdev, region->dma);
}

static bool map_spare(struct bdev_handle *handle)
{
	struct region *region;

	LIST_FOREACH(region, &handle->regions, link) {
		if (bdev_map(handle->spare.bdev, region->dma) < 0) {
			core_log(CORE_LOG_WARNING, "%s %s: copying all data, which is slower: %s",
				 handle->kind, handle->name, core_error());
			unmap_spare(handle, region);
			return false;
		}
	}
	return true;
}

static int prepare_spare(struct bdev_handle *handle, struct bdev *bdev)
{
	struct bdev_handle_channel *channel;
	int rc;

	handle->spare.bdev = bdev_get(bdev);
	handle->spare.mapped = map_spare(handle);
	if (handle->fence_start_ns)
		bdev_expect_late_blocks(bdev, handle->fence_start_ns);
	LIST_FOREACH(channel, &handle->channels, link)
		if ((rc = bdev_channel_open(bdev, channel->reactor, &channel->spare)) < 0)
			return rc;
	return 0;
}

static void release_spare(struct bdev_handle *handle)
{
	struct bdev_handle_channel *channel;

	LIST_FOREACH(channel, &handle->channels, link) {
		bdev_channel_close(channel->spare);
		channel->spare = NULL;
	}
	if (handle->spare.mapped)
		unmap_spare(handle, NULL);
	bdev_put(handle->spare.bdev);
	handle->spare = (struct bdev_handle_target){ 0 };
}

static void call_each_channel(struct bdev_handle *handle, void (*function)(void *channel))
{
	struct bdev_handle_channel *channel;

	LIST_FOREACH(channel, &handle->channels, link)
		core_reactor_call(channel->reactor, function, channel);
}

void bdev_handle_channel_quiesce(void *arg)
{
	struct bdev_handle_channel *channel = arg;

	channel->quiesced = true;
	channel->changed(channel);
	channel->idle = channel->is_idle(channel);
}

void bdev_handle_channel_check(void *arg)
{
	struct bdev_handle_channel *channel = arg;

	channel->idle = channel->is_idle(channel);
}

static int await_idle(struct bdev_handle *handle, uint64_t timeout_ns)
{
	uint64_t deadline_ns = core_clock() + timeout_ns;
	struct bdev_handle_channel *channel;

	LIST_FOREACH(channel, &handle->channels, link) {
		while (!channel->idle) {
			bool late = core_clock() >= deadline_ns;

			usleep(BDEV_IDLE_POLL_US);
			core_reactor_call(channel->reactor, bdev_handle_channel_check, channel);
			if (late && !channel->idle)
				return -ETIMEDOUT;
		}
	}
	return 0;
}

/* The lock's holder may be waiting for the same storage. */
int bdev_handle_fail_stalled(const struct bdev_handle *handle, uint64_t timeout_ns)
{
	return core_fail(-ETIMEDOUT,
			 "%s %s: its storage has held a request for %g s; try again when that "
			 "completes",
			 handle->kind, handle->name, (double)timeout_ns / CORE_SEC);
}

int bdev_handle_quiesce(struct bdev_handle *handle, struct bdev *next, uint64_t timeout_ns)
{
	if (core_lock_within(&handle->lock, timeout_ns) < 0)
		return bdev_handle_fail_stalled(handle, timeout_ns);

	int rc = next ? prepare_spare(handle, next) : 0;

	if (rc == 0) {
		call_each_channel(handle, bdev_handle_channel_quiesce);
		if (await_idle(handle, timeout_ns) < 0)
			rc = bdev_handle_fail_stalled(handle, timeout_ns);
	}
	if (rc < 0)
		bdev_handle_resume(handle);
	return rc;
}

static void switch_channel(void *arg)
{
	struct bdev_handle_channel *channel = arg;
	struct bdev_channel *last = channel->channel;

	channel->channel = channel->spare;
	channel->spare = last;
	channel->copy = !channel->handle->current.mapped;
	move_witness(channel);
}

void bdev_handle_switch(struct bdev_handle *handle)
{
	struct bdev_handle_target last = handle->current;

	pthread_mutex_lock(&handle->bdev_lock);
	handle->current = handle->spare;
	pthread_mutex_unlock(&handle->bdev_lock);
	handle->spare = last;
	call_each_channel(handle, switch_channel);
}

static void resume_channel(void *arg)
{
	struct bdev_handle_channel *channel = arg;

	channel->quiesced = false;
	channel->changed(channel);
}

void bdev_handle_resume(struct bdev_handle *handle)
{
	call_each_channel(handle, resume_channel);
	release_spare(handle);
	pthread_mutex_unlock(&handle->lock);
}

int bdev_handle_set_bdev(struct bdev_handle *handle, struct bdev *bdev, uint64_t timeout_ns)
{
	int rc = bdev_handle_quiesce(handle, bdev, timeout_ns);

	if (rc < 0)
		return rc;
	bdev_handle_switch(handle);
	bdev_handle_resume(handle);
	return 0;
}

/* ---- All the handles on a bdev ---- */

#define FOREACH_HANDLE(handle, all)                                             \
	for (struct bdev_handle *handle = SLIST_FIRST(&(all)->handles); handle; \
	     (handle) = SLIST_NEXT(handle, switch_link))

static void gather_handles(struct bdev_switch *all)
{
	CORE_LOCK_SCOPE(&bdev_handles_lock);
	struct bdev_handle *handle;

	LIST_FOREACH(handle, &bdev_handles, link) {
		CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_handle_get_bdev(handle);

		if (bdev == all->from) {
			handle->in_switch = true;
			SLIST_INSERT_HEAD(&all->handles, handle, switch_link);
		}
	}
}

static int prepare_all(struct bdev_switch *all, uint64_t timeout_ns)
{
	int rc;

	FOREACH_HANDLE(handle, all) {
		if (core_lock_within(&handle->lock, timeout_ns) < 0)
			return bdev_handle_fail_stalled(handle, timeout_ns);
		all->locked_count++;
		if (handle->current.bdev != all->from)
			return core_fail(-EAGAIN, "%s %s has been given other storage",
					 handle->kind, handle->name);
		if ((rc = prepare_spare(handle, all->to)) < 0)
			return rc;
	}
	return 0;
}

int bdev_switch_quiesce(struct bdev_switch *all, uint64_t timeout_ns)
{
	gather_handles(all);

	int rc = prepare_all(all, timeout_ns);

	if (rc < 0)
		return rc;
	all->paused_ns = core_clock();
	FOREACH_HANDLE(handle, all)
		call_each_channel(handle, bdev_handle_channel_quiesce);
	/* What a limit holds back would lengthen the pause. */
	bdev_qos_suspend(all->from, true);
	FOREACH_HANDLE(handle, all)
		if (rc == 0 && await_idle(handle, timeout_ns) < 0)
			rc = bdev_handle_fail_stalled(handle, timeout_ns);
	bdev_qos_suspend(all->from, false);
	return rc;
}

void bdev_switch_commit(struct bdev_switch *all)
{
	FOREACH_HANDLE(handle, all)
		bdev_handle_switch(handle);
	bdev_move_layers(all->from, all->to);
	all->from->moved = true;
	bdev_announce(all->from, BDEV_EVENT_MOVED);
}

void bdev_switch_end(struct bdev_switch *all)
{
	struct bdev_handle *handle;

	if (all->paused_ns && !all->resumed_ns) {
		SLIST_FOREACH(handle, &all->handles, switch_link)
			call_each_channel(handle, resume_channel);
		all->resumed_ns = core_clock();
	}
	while ((handle = SLIST_FIRST(&all->handles))) {
		SLIST_REMOVE_HEAD(&all->handles, switch_link);
		if (all->locked_count > 0) {
			all->locked_count--;
			release_spare(handle);
			pthread_mutex_unlock(&handle->lock);
		}

		CORE_LOCK_SCOPE(&bdev_handles_lock);
		handle->in_switch = false;
		pthread_cond_broadcast(&bdev_handle_let_go);
	}
}
