/*
 * Lets answers gather in the socket while the reactor sleeps. A wake-up and the system calls that
 * follow it cost as much as dozens of requests, so large batches save much CPU time.
 *
 * That is free if the target has a backlog: a command then waits here instead of there. Otherwise
 * it adds latency. Nothing tells which, so the mean latency is measured without gathering and with
 * it. Gathering that raises it ends at once, and is tried less and less often.
 */
#include "nvmf_initiator/tcp_wakeup.h"

#define WINDOW_NS (8 * CORE_MSEC)
#define SPELL_NS (250 * CORE_MSEC)
#define BACKOFF_MAX_NS CORE_SEC
/* Lighter loads have too few wake-ups to save. */
#define DEEP_COMMANDS 16
#define FAST_BYTES_PER_USEC 400
/* The rest of the answers keep the target busy while the reactor wakes and works. */
#define MARK_PERCENT 40
#define MARK_MAX (512 * CORE_KIB)
/* The rise in latency that is put down to chance. */
#define TOLERANCE_PERCENT 5

static void begin_spell(struct tcp_wakeup *wakeup, uint64_t plain_latency_ns)
{
	wakeup->gathers = true;
	wakeup->until_ns = wakeup->noted_ns + SPELL_NS;
	wakeup->plain_latency_ns = plain_latency_ns;
	wakeup->spell_waited_ns = wakeup->spell_completions = 0;
}

static void end_spell(struct tcp_wakeup *wakeup, uint64_t pause_ns)
{
	wakeup->gathers = false;
	wakeup->until_ns = wakeup->noted_ns + pause_ns;
}

/* By Little's law, the mean latency is the time that all commands waited, over their number. */
static bool has_raised_latency(const struct tcp_wakeup *wakeup)
{
	return wakeup->spell_waited_ns / wakeup->spell_completions >
	       wakeup->plain_latency_ns * (100 + TOLERANCE_PERCENT) / 100;
}

static void judge_spell(struct tcp_wakeup *wakeup, uint64_t completions, bool is_heavy)
{
	wakeup->spell_waited_ns += wakeup->waited_ns;
	wakeup->spell_completions += completions;
	/* Gathering may be what has made the load light. */
	if (!is_heavy || has_raised_latency(wakeup)) {
		end_spell(wakeup, wakeup->backoff_ns);
		wakeup->backoff_ns = CORE_MIN(2 * wakeup->backoff_ns + WINDOW_NS, BACKOFF_MAX_NS);
		return;
	}
	wakeup->backoff_ns /= 2;
	if (wakeup->noted_ns >= wakeup->until_ns)
		end_spell(wakeup, 0);
}

static void end_window(struct tcp_wakeup *wakeup, const struct tcp_load *load)
{
	uint64_t elapsed_ns = wakeup->noted_ns - wakeup->start_ns;
	uint64_t completions = load->completions - wakeup->start.completions;
	bool is_heavy =
		wakeup->waited_ns >= DEEP_COMMANDS * elapsed_ns &&
		load->bytes - wakeup->start.bytes >= FAST_BYTES_PER_USEC * (elapsed_ns / CORE_USEC);

	if (wakeup->gathers)
		judge_spell(wakeup, completions, is_heavy);
	else if (is_heavy && wakeup->noted_ns >= wakeup->until_ns)
		begin_spell(wakeup, wakeup->waited_ns / completions);
	wakeup->start_ns = wakeup->noted_ns;
	wakeup->start = *load;
	wakeup->waited_ns = 0;
}

void tcp_wakeup_note(struct tcp_wakeup *wakeup, const struct tcp_load *load, uint64_t now_ns)
{
	wakeup->waited_ns += wakeup->in_flight * (now_ns - wakeup->noted_ns);
	wakeup->noted_ns = now_ns;
	wakeup->in_flight = load->in_flight;
	if (CORE_UNLIKELY(now_ns - wakeup->start_ns >= WINDOW_NS))
		end_window(wakeup, load);
}

int tcp_wakeup_mark(const struct tcp_wakeup *wakeup, const struct tcp_load *load)
{
	if (!wakeup->gathers || load->in_flight < DEEP_COMMANDS)
		return 1;
	return (int)CORE_MIN(load->awaited * MARK_PERCENT / 100, MARK_MAX);
}
