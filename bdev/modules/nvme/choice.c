/* The multipath policies. They see only the channel, and ask nothing of the driver. */
#include "bdev/modules/nvme/internal.h"

/* Looks from the route after `after`, so that equals take turns; with NULL, from the first. */
static struct bdev_nvme_route *search(const struct bdev_nvme_channel *channel, enum nvme_reach best,
				      const struct bdev_nvme_route *after, bool least_busy)
{
	struct bdev_nvme_route *found = NULL;
	unsigned at = 0;

	while (after && at < channel->route_count && channel->order[at++] != after) {
	}
	for (unsigned i = 0; i < channel->route_count; i++, at++) {
		struct bdev_nvme_route *route =
			channel->order[at < channel->route_count ? at : at - channel->route_count];

		if (route->reach != best)
			continue;
		if (!least_busy)
			return route;
		if (!found || route->in_flight < found->in_flight)
			found = route;
	}
	return found;
}

struct bdev_nvme_route *bdev_nvme_choose(struct bdev_nvme_channel *channel, enum nvme_reach best)
{
	struct bdev_nvme_route *current = channel->current;
	bool can_stay = current && current->reach == best;

	switch (channel->multipath.selector) {
	case BDEV_NVME_ROUND_ROBIN:
		if (can_stay && ++channel->turn < channel->multipath.min_io)
			return current;
		channel->turn = 0;
		return channel->current = search(channel, best, current, false);
	case BDEV_NVME_QUEUE_DEPTH:
		return channel->current = search(channel, best, current, true);
	default:
		if (can_stay && channel->no_failback)
			return current;
		return channel->current = search(channel, best, NULL, false);
	}
}
