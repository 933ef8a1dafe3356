/*
 * How long a reactor polls in vain before it sleeps. Polling through a gap saves a wake-up, which
 * delays a request by some microseconds and costs both sides about as much CPU time.
 */
#include "core/reactor.h"

/* From this many requests under way, a wake-up is lost in the time that each spends queueing. */
#define DEEP_QUEUE 16
/* What a deep queue gets: about the cost of a sleep, so that short gaps are not slept through. */
#define DEEP_SPIN_NS (12 * CORE_USEC)

enum wait { WAIT_FOR_REQUEST, WAIT_FOR_STORAGE, WAIT_DEEP };

/* A guest's turn from a completion to its next request, and a flash read; each with a wake-up. */
static const uint64_t longest_gap_ns[] = {
	[WAIT_FOR_REQUEST] = 64 * CORE_USEC,
	[WAIT_FOR_STORAGE] = 128 * CORE_USEC,
};

/* Polls for longer next time if that would have bridged this gap, and for less if nothing would. */
static void learn(struct core_patience *patience, uint64_t gap_ns)
{
	uint64_t *spin_ns = &patience->spin_ns[patience->wait];
	uint64_t longest_ns = longest_gap_ns[patience->wait];

	if (gap_ns >= longest_ns)
		*spin_ns /= 2;
	else if (2 * gap_ns > *spin_ns)
		*spin_ns = CORE_MIN(2 * gap_ns, longest_ns);
}

uint64_t core_patience_step(struct core_patience *patience, unsigned under_way, uint64_t now_ns)
{
	if (patience->wait != WAIT_DEEP)
		learn(patience, now_ns - patience->since_ns);
	patience->since_ns = now_ns;
	if (under_way >= DEEP_QUEUE) {
		patience->wait = WAIT_DEEP;
		return DEEP_SPIN_NS;
	}
	patience->wait = under_way ? WAIT_FOR_STORAGE : WAIT_FOR_REQUEST;
	return patience->spin_ns[patience->wait];
}

void core_patience_renew(struct core_patience *patience, unsigned under_way)
{
	struct core_reactor *reactor = core_reactor_self();
	uint64_t now_ns = core_now();

	/* A queue may shorten its own wait, and never another's. */
	if (reactor->last_patience != patience) {
		reactor->last_patience = patience;
		reactor->others_spin_until_ns = reactor->spin_until_ns;
	}

	uint64_t until_ns = now_ns + core_patience_step(patience, under_way, now_ns);

	reactor->spin_until_ns = CORE_MAX(until_ns, reactor->others_spin_until_ns);
}

void core_patience_forgo(void)
{
	struct core_reactor *reactor = core_reactor_self();

	reactor->spin_until_ns = reactor->others_spin_until_ns;
}
