/* Moves of queues, as any thread asks for them and their session's thread carries them out. */
#pragma once

#include "vhost/balance.h"

struct vhost_session;

/* A ring's, under vhost_lock. */
struct vhost_placement {
	enum { VHOST_PLACED, VHOST_MOVE_ASKED, VHOST_MOVE_UNDER_WAY } state;
	int cpu; /* that was asked for */
	/* How the last move ended. */
	int result;
	char error[128];
	unsigned moves;

	/* The balancer's. */
	unsigned completed; /* at its last tick */
	struct vhost_balance_memory memory;
};

/* Under vhost_lock; it does not wait. Returns false if the ring has another move to make. */
bool vhost_placement_ask(struct vhost_session *session, struct vhost_placement *placement, int cpu);
/* On the session's thread: makes one of the moves that are asked for. */
void vhost_placement_carry_out(struct vhost_session *session);
