/* How much input a connection's sleeping reactor is woken for. It makes no system call. */
#pragma once

#include "core/core.h"

/* The longest that input below the mark is left unread. */
#define TCP_WAKEUP_WAIT_NS (500 * CORE_USEC)

/* What a connection has under way, and has done since it opened. */
struct tcp_load {
	unsigned in_flight;
	uint64_t awaited; /* bytes of their answers, if all succeed */
	uint64_t completions;
	uint64_t bytes; /* of those commands' data, either way */
};

/* Zero it to start. */
struct tcp_wakeup {
	uint64_t noted_ns;
	unsigned in_flight; /* as then */

	/* The present window. */
	uint64_t start_ns;
	struct tcp_load start;
	uint64_t waited_ns; /* by all commands together */

	bool gathers;
	uint64_t until_ns; /* the end of this spell, of gathering or not */
	uint64_t backoff_ns;
	/* While it gathers. */
	uint64_t plain_latency_ns;
	uint64_t spell_waited_ns, spell_completions;
};

/* After each batch of commands or completions. */
void tcp_wakeup_note(struct tcp_wakeup *wakeup, const struct tcp_load *load, uint64_t now_ns);
/* The socket's low-water mark for a sleep: 1, unless answers are to gather. */
int tcp_wakeup_mark(const struct tcp_wakeup *wakeup, const struct tcp_load *load);
