/* Loans: another thread takes a reactor's turns, and the reactor's own thread stands by. */
#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>
#include <time.h>

#include "core/reactor.h"

/* How long the borrower may stay away. Each look takes a few microseconds from some core. */
#define STAND_BY_NS (5 * CORE_MSEC)

struct core_loan {
	/* Whoever sets it is the reactor, and sees all that the last one wrote. */
	atomic_bool taken;
	bool visited; /* under `taken`: the borrower took a turn since the last look */
	struct core_reactor *reactor;
	sem_t lent, ended;
};

static bool take(struct core_loan *loan)
{
	return !atomic_exchange_explicit(&loan->taken, true, memory_order_acquire);
}

static void release(struct core_loan *loan)
{
	atomic_store_explicit(&loan->taken, false, memory_order_release);
}

static bool ends_soon(struct core_loan *loan)
{
	struct timespec until;

	clock_gettime(CLOCK_REALTIME, &until);
	until.tv_nsec += STAND_BY_NS;
	until.tv_sec += until.tv_nsec / (long)CORE_SEC;
	until.tv_nsec %= (long)CORE_SEC;
	return sem_timedwait(&loan->ended, &until) == 0;
}

/* A message that keeps the reactor's own thread for as long as the loan lasts. */
static void stand_by(void *arg)
{
	struct core_loan *loan = arg;
	struct core_reactor *reactor = loan->reactor;

	reactor->lent = true;
	sem_post(&loan->lent);
	while (!ends_soon(loan)) {
		if (!take(loan))
			continue;
		if (!loan->visited) {
			core_reactor_become(reactor);
			core_reactor_step(reactor, false);
		}
		loan->visited = false;
		release(loan);
	}
	core_reactor_become(reactor);
	reactor->lent = false;
	sem_destroy(&loan->lent);
	sem_destroy(&loan->ended);
	free(loan);
}

int core_loan_begin(struct core_reactor *reactor, struct core_loan **begun)
{
	struct core_loan *loan = core_alloc_lines(sizeof *loan);

	if (!loan)
		return core_fail(-ENOMEM, "out of memory for the loan of a reactor");
	loan->reactor = reactor;
	sem_init(&loan->lent, 0, 0);
	sem_init(&loan->ended, 0, 0);
	core_messages_post(reactor, stand_by, loan);
	while (sem_wait(&loan->lent) < 0) {
	}
	*begun = loan;
	return 0;
}

void core_loan_end(struct core_loan *loan)
{
	if (loan)
		sem_post(&loan->ended);
}

void core_loan_enter(struct core_loan *loan)
{
	while (CORE_UNLIKELY(!take(loan)))
		sched_yield();
	core_reactor_become(loan->reactor);
}

void core_loan_poll(struct core_loan *loan, bool may_sleep)
{
	loan->visited = true;
	core_reactor_step(loan->reactor, may_sleep);
}

void core_loan_settle(struct core_loan *loan)
{
	core_reactor_settle(loan->reactor);
}

void core_loan_leave(struct core_loan *loan)
{
	core_reactor_become(NULL);
	release(loan);
}
