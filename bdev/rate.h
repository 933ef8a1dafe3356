/*
 * The arithmetic of one rate limit. Its time is sold in slices, each worth what the rate allows in
 * that time. All its users share one word, the *clock*, which is the end of the last slice sold.
 * A user in debt books the next free slice, and books another only when that one has begun. So
 * users take turns, get equal shares whatever the size of their requests, and touch shared memory
 * once a slice at most. Time that nobody bought stays on sale for a *window*: a long one is the
 * credit that a burst spends.
 */
#pragma once

#include "core/core.h"

#define BDEV_RATE_SLICES 1000 /* in a second */
#define BDEV_RATE_SLICE_NS (CORE_SEC / BDEV_RATE_SLICES)
/* The least window is such that a late timer or a short lull loses nothing. */
#define BDEV_RATE_WINDOW_NS (20 * CORE_MSEC)
#define BDEV_RATE_WINDOW_MAX_NS (1ULL << 60)
/* A clock is ahead of the time by this, so that a window can reach back before the host's boot. */
#define BDEV_RATE_EPOCH_NS BDEV_RATE_WINDOW_MAX_NS

/* One user's standing with one limit. Zero it to start. */
struct bdev_rate_account {
	uint64_t rate; /* units a second, below 2^53; 0: no limit */
	uint64_t window_ns;
	uint64_t *clock;
	int64_t balance;    /* a unit costs BDEV_RATE_SLICES, and so a slice brings `rate` */
	uint64_t booked_ns; /* the start of the slice that it waits for, or 0 */
};

/* The window in which a limit of `rate` earns enough for `seconds` at the higher rate of `peak`. */
static inline uint64_t bdev_rate_burst_window(uint64_t rate, uint64_t peak, uint32_t seconds)
{
	unsigned __int128 window_ns =
		(unsigned __int128)(peak - rate) * (seconds * CORE_SEC) / rate;

	return CORE_MIN(window_ns, BDEV_RATE_WINDOW_MAX_NS);
}

/* How much of a window is on sale. */
static inline uint64_t bdev_rate_unsold(const uint64_t *clock, uint64_t window_ns, uint64_t now_ns)
{
	uint64_t sold = __atomic_load_n(clock, __ATOMIC_RELAXED), now = now_ns + BDEV_RATE_EPOCH_NS;

	return sold < now ? CORE_MIN(now - sold, window_ns) : 0;
}

/* A debt stays, so that changes starve no long request. Credit of another rate does not. */
static inline void bdev_rate_set(struct bdev_rate_account *account, uint64_t rate,
				 uint64_t window_ns, uint64_t *clock)
{
	if (rate != account->rate || window_ns != account->window_ns || clock != account->clock)
		*account = (struct bdev_rate_account){
			.rate = rate,
			.window_ns = window_ns,
			.clock = clock,
			.balance = rate ? CORE_MIN(account->balance, 0) : 0,
		};
}

/* For an account that is not in debt. */
static inline void bdev_rate_charge(struct bdev_rate_account *account, uint64_t units)
{
	if (account->rate)
		account->balance -=
			(int64_t)CORE_MIN(units, (uint64_t)INT64_MAX / BDEV_RATE_SLICES) *
			BDEV_RATE_SLICES;
}

/* Clears the account's debt, and returns it in units. */
static inline uint64_t bdev_rate_take_debt(struct bdev_rate_account *account)
{
	uint64_t owed = -CORE_MIN(account->balance, 0);

	account->balance += (int64_t)owed;
	return (owed + BDEV_RATE_SLICES - 1) / BDEV_RATE_SLICES;
}

/* Relaxed: the clock guards no other memory. */
static inline uint64_t bdev_rate_book(const struct bdev_rate_account *account, uint64_t now_ns)
{
	uint64_t oldest = now_ns + BDEV_RATE_EPOCH_NS - account->window_ns;
	uint64_t sold = __atomic_load_n(account->clock, __ATOMIC_RELAXED), start;

	do
		start = CORE_MAX(sold, oldest);
	while (!__atomic_compare_exchange_n(account->clock, &sold, start + BDEV_RATE_SLICE_NS, true,
					    __ATOMIC_RELAXED, __ATOMIC_RELAXED));
	return CORE_MAX(start, BDEV_RATE_EPOCH_NS + 1) - BDEV_RATE_EPOCH_NS;
}

/* Pays at one go from what nobody bought of the last `span_ns`. */
static inline void bdev_rate_catch_up(struct bdev_rate_account *account, uint64_t span_ns,
				      uint64_t now_ns)
{
	if (account->balance >= 0)
		return;

	uint64_t wanted = -account->balance / account->rate, now = now_ns + BDEV_RATE_EPOCH_NS;
	uint64_t sold = __atomic_load_n(account->clock, __ATOMIC_RELAXED), start, slices;

	do {
		start = CORE_MAX(sold, now - span_ns);
		if (start >= now)
			return;
		slices = CORE_MIN(wanted, (now - start) / BDEV_RATE_SLICE_NS);
	} while (!__atomic_compare_exchange_n(account->clock, &sold,
					      start + slices * BDEV_RATE_SLICE_NS, true,
					      __ATOMIC_RELAXED, __ATOMIC_RELAXED));
	account->balance += (int64_t)(slices * account->rate);
}

/* Pays what it can. Returns 0 if no debt is left, and otherwise when to call again. */
static inline uint64_t bdev_rate_pay(struct bdev_rate_account *account, uint64_t now_ns)
{
	if (account->window_ns > BDEV_RATE_WINDOW_NS && !account->booked_ns)
		bdev_rate_catch_up(account, account->window_ns, now_ns);
	while (account->balance < 0) {
		if (!account->booked_ns)
			account->booked_ns = bdev_rate_book(account, now_ns);
		if (account->booked_ns > now_ns)
			return account->booked_ns;
		account->booked_ns = 0;
		account->balance += (int64_t)account->rate;
	}
	return 0;
}
