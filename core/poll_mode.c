/* The choice between polling and sleeping: the process's, each queue's, and so each reactor's. */
#include "core/reactor.h"

const char *const core_poll_mode_names[] = {
	[CORE_POLL_DEFAULT] = "default",
	[CORE_POLL_NEVER] = "never",
	[CORE_POLL_ADAPTIVE] = "adaptive",
	[CORE_POLL_ALWAYS] = "always",
	NULL,
};

static _Atomic enum core_poll_mode process_mode = CORE_POLL_ADAPTIVE;

enum core_poll_mode core_poll_mode_resolve(enum core_poll_mode mode)
{
	return mode ?: atomic_load_explicit(&process_mode, memory_order_relaxed);
}

static void read_choices(struct core_reactor *reactor, struct core_poller_list *list)
{
	for (struct core_poller *poller = TAILQ_FIRST(list), *next; poller; poller = next) {
		next = TAILQ_NEXT(poller, link);
		if (!poller->choice)
			continue;
		poller->mode = core_poll_mode_resolve(*poller->choice);
		reactor->chosen_mode = CORE_MAX(reactor->chosen_mode, poller->mode);
		reactor->choice_count++;
		if (poller->mode == CORE_POLL_ALWAYS)
			core_poller_wake(poller);
	}
}

void core_reactor_choose_mode(struct core_reactor *reactor)
{
	reactor->chosen_mode = CORE_POLL_DEFAULT;
	reactor->choice_count = 0;
	/* In this order, since a poller that is woken joins the first list. */
	read_choices(reactor, &reactor->awake);
	read_choices(reactor, &reactor->parked);
}

/* Claims beyond the guests' queues, such as NVMe-oF and NBD connections, follow the process. */
enum core_poll_mode core_reactor_mode(const struct core_reactor *reactor)
{
	unsigned claims = atomic_load_explicit(&reactor->claims, memory_order_relaxed);
	enum core_poll_mode usual = core_poll_mode_resolve(CORE_POLL_DEFAULT);

	if (reactor->choice_count && claims <= reactor->choice_count)
		return reactor->chosen_mode;
	return CORE_MAX(reactor->chosen_mode, usual);
}

static void choose_own_mode(void *unused)
{
	core_reactor_choose_mode(core_reactor_self());
}

void core_poll_modes_refresh(void)
{
	core_reactors_call(choose_own_mode, NULL);
}

void core_poll_mode_set(enum core_poll_mode mode)
{
	process_mode = mode;
	core_poll_modes_refresh();
}
