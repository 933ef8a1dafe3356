/* Ties: requests that cannot end while the reactor's thread is blocked. */
#include "core/reactor.h"

void core_tie_set(struct core_tie *tie, const void *storage)
{
	struct core_reactor *reactor = core_reactor_self();

	if (tie->era == reactor->era)
		return;
	tie->era = reactor->era;
	reactor->tied_to =
		reactor->tie_count++ == 0 || reactor->tied_to == storage ? storage : NULL;
}

void core_tie_clear(struct core_tie *tie)
{
	struct core_reactor *reactor = core_reactor_self();

	reactor->tie_count -= tie->era == reactor->era;
	tie->era = 0;
}

bool core_tie_is_elsewhere(const void *storage)
{
	const struct core_reactor *reactor = core_reactor_self();

	return reactor->tie_count && reactor->tied_to != storage && !reactor->lent;
}
