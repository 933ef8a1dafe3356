/* Quiesces the handles of all exports at once, for a takeover. */
#include <limits.h>

#include "bdev/handle_internal.h"
#include "bdev/layer.h"
#include "bdev/seal.h"

/* How long the others wait while no more become idle, before they go on without the slow ones. */
#define NEIGHBOUR_NS (40 * CORE_MSEC)
/* Likewise for the slow ones, since one of them may be stalled. */
#define SLOW_NEIGHBOUR_NS (500 * CORE_MSEC)

static SLIST_HEAD(, bdev_handle) exports;

static void gather_exports(void)
{
	CORE_LOCK_SCOPE(&bdev_handles_lock);
	struct bdev_handle *handle;

	LIST_FOREACH(handle, &bdev_handles, link)
		if ((handle->in_takeover = handle->is_export))
			SLIST_INSERT_HEAD(&exports, handle, takeover_link);
}

/* What a limit holds back would lengthen the pause. */
static bool hold(struct bdev_handle *handle, uint64_t timeout_ns)
{
	if (handle->is_held || core_lock_within(&handle->lock, timeout_ns) < 0)
		return handle->is_held;
	if (handle->current.bdev)
		bdev_qos_suspend(handle->current.bdev, true);
	return handle->is_held = true;
}

static void let_go(struct bdev_handle *handle)
{
	if (!handle->is_held)
		return;
	handle->is_held = false;
	if (handle->current.bdev)
		bdev_qos_suspend(handle->current.bdev, false);
	bdev_handle_resume(handle);
}

static uint64_t time_until(uint64_t deadline_ns)
{
	uint64_t now_ns = core_clock();

	return deadline_ns > now_ns ? deadline_ns - now_ns : 0;
}

/* One message does for them all: a busy reactor takes long to come round to the next. */
static void quiesce_held(void *busy_count)
{
	struct bdev_handle_channel *channel;
	struct bdev_handle *handle;

	SLIST_FOREACH(handle, &exports, takeover_link) {
		if (!handle->is_held)
			continue;
		LIST_FOREACH(channel, &handle->channels, link) {
			if (channel->reactor != core_reactor_self())
				continue;
			(channel->quiesced ? bdev_handle_channel_check
					   : bdev_handle_channel_quiesce)(channel);
			*(unsigned *)busy_count += !channel->idle;
		}
	}
}

/* Returns false once no channel has become idle for `patience_ns`, or at the deadline. */
static bool await_held(uint64_t patience_ns, uint64_t deadline_ns)
{
	uint64_t end_ns = 0;

	for (unsigned least = UINT_MAX;; usleep(BDEV_IDLE_POLL_US)) {
		unsigned busy = 0;

		core_reactors_call(quiesce_held, &busy);
		if (busy == 0)
			return true;
		if (busy < least)
			end_ns = CORE_MIN(core_clock() + patience_ns, deadline_ns);
		else if (!time_until(end_ns))
			return false;
		least = busy;
	}
}

static bool is_busy(const struct bdev_handle *handle)
{
	const struct bdev_handle_channel *channel;

	LIST_FOREACH(channel, &handle->channels, link)
		if (channel->quiesced && !channel->idle)
			return true;
	return false;
}

/* Holds and waits for all, or only for the slow ones. Returns one that is late, or NULL. */
static struct bdev_handle *hold_each(bool only_slow, uint64_t patience_ns, uint64_t deadline_ns)
{
	struct bdev_handle *handle, *late = NULL;

	SLIST_FOREACH(handle, &exports, takeover_link) {
		if (only_slow && !handle->is_slow) {
			let_go(handle);
		} else if (!only_slow && !hold(handle, patience_ns)) {
			handle->is_slow = true;
			return handle;
		}
	}
	SLIST_FOREACH(handle, &exports, takeover_link)
		if (handle->is_slow && !hold(handle, time_until(deadline_ns)))
			return handle;
	if (await_held(patience_ns, deadline_ns))
		return NULL;
	SLIST_FOREACH(handle, &exports, takeover_link) {
		bool is_late = handle->is_held && is_busy(handle);

		handle->is_slow = is_late || (handle->is_slow && !only_slow);
		late = is_late ? handle : late;
	}
	return late;
}

int bdev_exports_quiesce(uint64_t timeout_ns)
{
	uint64_t deadline_ns = core_clock() + timeout_ns;
	struct bdev_handle *late;

	gather_exports();
	while ((late = hold_each(false, NEIGHBOUR_NS, deadline_ns))) {
		while (late && time_until(deadline_ns))
			late = hold_each(true, SLOW_NEIGHBOUR_NS, deadline_ns);
		if (late)
			return bdev_handle_fail_stalled(late, timeout_ns);
	}
	return 0;
}

void bdev_exports_resume(void)
{
	struct bdev_handle *handle;

	while ((handle = SLIST_FIRST(&exports))) {
		SLIST_REMOVE_HEAD(&exports, takeover_link);
		let_go(handle);
		handle->is_slow = false;

		CORE_LOCK_SCOPE(&bdev_handles_lock);
		handle->in_takeover = false;
		pthread_cond_broadcast(&bdev_handle_let_go);
	}
}
