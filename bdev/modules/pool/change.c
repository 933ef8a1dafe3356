/*
 * A change's way to the home reactor and back, and its turn there.
 *
 * A change of a cluster is admitted only when its record is sure to fit in the journal. So whoever
 * has blocks to itself never waits for a checkpoint. It keeps them until the map shows its record.
 */
#include "bdev/modules/pool/internal.h"

/* ---- Between reactors ---- */

static void arrive(void *arg)
{
	struct pool_change *change = arg;
	struct pool_changes *changes = &change->pool->changes;

	/* These do not queue behind changes that wait for the journal. */
	if (change->kind >= POOL_RECORDS)
		STAILQ_INSERT_TAIL(&changes->ready, change, link);
	else
		STAILQ_INSERT_TAIL(&changes->arrived, change, link);
	core_task_defer(&changes->task);
}

static void come_back(void *arg)
{
	struct pool_change *change = arg;

	change->done(change);
}

static bool try_to_send(struct pool_change *change)
{
	if (core_reactor_self() == change->origin)
		return core_reactor_send(change->pool->home, arrive, change) == 0;
	return core_reactor_send(change->origin, come_back, change) == 0;
}

static void send_change(struct pool_change *change)
{
	struct pool_port *port = &change->pool->ports[core_reactor_index(core_reactor_self())];

	if (try_to_send(change))
		return;
	STAILQ_INSERT_TAIL(&port->unsent, change, link);
	core_task_defer(&port->resend);
}

static void resend(struct core_task *task)
{
	struct pool_port *port = CORE_CONTAINER_OF(task, struct pool_port, resend);
	struct pool_change_queue unsent = STAILQ_HEAD_INITIALIZER(unsent);
	struct pool_change *change;

	STAILQ_CONCAT(&unsent, &port->unsent);
	while ((change = pool_change_pop(&unsent)))
		send_change(change);
}

void pool_change_submit(struct pool_change *change)
{
	if (core_reactor_self() == change->pool->home) {
		change->origin = NULL;
		arrive(change);
	} else {
		change->origin = core_reactor_self();
		send_change(change);
	}
}

void pool_change_end(struct pool_change *change, int status)
{
	change->status = status;
	if (change->origin)
		send_change(change);
	else
		change->done(change);
}

/* ---- From control threads ---- */

struct party {
	struct pool_change *changes;
	size_t count;
	sem_t done;
};

static void tell_party(struct pool_change *change)
{
	sem_post(change->waiter);
}

static void submit_party(void *arg)
{
	struct party *party = arg;

	for (size_t i = 0; i < party->count; i++) {
		party->changes[i].done = tell_party;
		party->changes[i].waiter = &party->done;
		pool_change_submit(&party->changes[i]);
	}
}

int pool_changes_run(struct pool_change *changes, size_t count)
{
	struct party party = { .changes = changes, .count = count };
	int rc = 0;

	sem_init(&party.done, 0, 0);
	core_reactor_call(changes->pool->home, submit_party, &party);
	for (size_t done = 0; done < count;)
		done += sem_wait(&party.done) == 0;
	sem_destroy(&party.done);
	for (size_t i = 0; i < count; i++)
		rc = rc ?: changes[i].status;
	return rc;
}

/* ---- Turns ---- */

static struct pool_turn *find_turn(struct pool_changes *changes, struct pool_layer *layer,
				   uint32_t index)
{
	size_t bucket = (index + layer->spec.id * 617) % CORE_ARRAY_SIZE(changes->buckets);
	struct pool_turn *turn;

	LIST_FOREACH(turn, &changes->buckets[bucket], link)
		if (turn->layer == layer && turn->index == index)
			return turn;
	if ((turn = LIST_FIRST(&changes->free_turns)))
		LIST_REMOVE(turn, link);
	else
		turn = &changes->turns[changes->fresh_turns++];
	*turn = (struct pool_turn){ .layer = layer, .index = index };
	turn->entry = pool_map_get(layer, index);
	turn->cluster = turn->entry.cluster;
	STAILQ_INIT(&turn->waiting);
	LIST_INSERT_HEAD(&changes->buckets[bucket], turn, link);
	return turn;
}

static void line_up(struct pool_change *change)
{
	struct pool_turn *turn = change->turn;

	if (change->mask & (turn->taken | turn->wanted)) {
		turn->wanted |= change->mask;
		STAILQ_INSERT_TAIL(&turn->waiting, change, link);
	} else {
		turn->taken |= change->mask;
		STAILQ_INSERT_TAIL(&change->pool->changes.ready, change, link);
	}
}

static void admit(struct pool_change *change)
{
	struct pool_changes *changes = &change->pool->changes;
	uint64_t start = change->offset % POOL_CLUSTER_SIZE;
	unsigned first = start / POOL_BLOCK_SIZE;

	change->index = change->offset / POOL_CLUSTER_SIZE;
	change->mask = pool_mask(first, pool_blocks_in(start + change->length) - first);
	change->turn = find_turn(changes, change->layer, change->index);
	changes->count++;
	line_up(change);
}

void pool_change_finish(struct pool_change *change, int status)
{
	struct pool_changes *changes = &change->pool->changes;
	struct pool_change_queue waiting = STAILQ_HEAD_INITIALIZER(waiting);
	struct pool_turn *turn = change->turn;
	struct pool_change *other;

	turn->taken &= ~change->mask;
	turn->wanted = 0;
	STAILQ_CONCAT(&waiting, &turn->waiting);
	while ((other = pool_change_pop(&waiting)))
		line_up(other);
	if (!turn->taken) {
		LIST_REMOVE(turn, link);
		LIST_INSERT_HEAD(&changes->free_turns, turn, link);
	}
	changes->count--;
	if (!STAILQ_EMPTY(&changes->ready) || !STAILQ_EMPTY(&changes->arrived))
		core_task_defer(&changes->task);
	pool_change_end(change, status);
}

static void admit_arrivals(struct pool *pool)
{
	struct pool_changes *changes = &pool->changes;

	while (!STAILQ_EMPTY(&changes->arrived) && changes->count < POOL_CHANGES_MAX) {
		if (pool->failure)
			pool_change_end(pool_change_pop(&changes->arrived), pool->failure);
		else if (pool_journal_admits(pool))
			admit(pool_change_pop(&changes->arrived));
		else if (changes->count == 0 && pool->checkpoint_fails)
			pool_change_end(pool_change_pop(&changes->arrived), -ENOSPC);
		else
			return; /* the end of a change or of a checkpoint brings us back */
	}
}

static void serve(struct core_task *task)
{
	struct pool *pool = CORE_CONTAINER_OF(task, struct pool, changes.task);
	struct pool_change *change;

	admit_arrivals(pool);
	while ((change = pool_change_pop(&pool->changes.ready))) {
		if (change->kind == POOL_COMMIT)
			pool_commit_add(change);
		else if (change->kind == POOL_RECORDS)
			pool_journal_add_transaction(change);
		else
			pool_transfer_begin(change);
	}
}

void pool_changes_init(struct pool *pool)
{
	pool->changes.task.run = serve;
	STAILQ_INIT(&pool->changes.arrived);
	STAILQ_INIT(&pool->changes.ready);
	for (unsigned i = 0; i < core_reactor_count(); i++) {
		STAILQ_INIT(&pool->ports[i].unsent);
		pool->ports[i].resend.run = resend;
	}
}
