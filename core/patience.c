/*
 * How long a reactor polls in vain before it sleeps. Polling through a gap saves a wake-up, which
 * delays a request by some microseconds and costs both sides about as much CPU time.
 */
#include "core/reactor.h"

/* From this many requests under way, a wake-up is lost in the time that each spends queueing. */
#define DEEP_QUEUE 16
/* What a deep queue gets: about the cost of a sleep, so that short gaps are not slept through. */
#define DEEP_SPIN_NS (12 * CORE_USEC)

/*
 * A gap that is too long to poll through adds two to a queue's doubt, and any other takes one away.
 * So it polls only while two gaps in three are bridged, and not for requests that come at random.
 */
#define DOUBT_TO_SLEEP 4
#define DOUBT_MAX 8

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
	uint8_t *doubt = &patience->doubt[patience->wait];

	if (gap_ns >= longest_ns) {
		*spin_ns /= 2;
		*doubt = CORE_MIN(*doubt + 2, DOUBT_MAX);
		return;
	}
	*doubt -= *doubt > 0;
	if (2 * gap_ns > *spin_ns)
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
	return patience->doubt[patience->wait] < DOUBT_TO_SLEEP ? patience->spin_ns[patience->wait]
								: 0;
}

void core_patience_renew_as(struct core_patience *patience, unsigned under_way,
			    enum core_poll_mode mode)
{
	struct core_reactor *reactor = core_reactor_self();
	uint64_t now_ns = core_now();

	if (mode != CORE_POLL_ADAPTIVE)
		return;
	/* A queue may shorten its own wait, and never another's. */
	if (reactor->last_patience != patience) {
		reactor->last_patience = patience;
		reactor->others_spin_until_ns = reactor->spin_until_ns;
	}

	uint64_t until_ns = now_ns + core_patience_step(patience, under_way, now_ns);

	reactor->spin_until_ns = CORE_MAX(until_ns, reactor->others_spin_until_ns);
}

void core_patience_renew(struct core_patience *patience, unsigned under_way)
{
	core_patience_renew_as(patience, under_way, core_poll_mode_resolve(CORE_POLL_DEFAULT));
}

void core_patience_forgo(void)
{
	struct core_reactor *reactor = core_reactor_self();

	reactor->spin_until_ns = reactor->others_spin_until_ns;
}
