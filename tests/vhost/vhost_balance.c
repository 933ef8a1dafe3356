/* The policy that moves queues, on a simulated host whose requests differ in cost a thousandfold.
 */
#include "tests/harness/unit.h"
#include "vhost/balance.h"

#define MOST_REACTORS 8
#define MOST_GUESTS 24
#define SECOND (CORE_SEC / VHOST_BALANCE_TICK_NS)
#define HOSTS 150

struct guest {
	unsigned demand;   /* the percentage of a reactor that it would use alone */
	unsigned requests; /* for each percent, in a tick */
	unsigned reactor;
	cpu_set_t allowed;
	int numa_node;
	bool is_stuck; /* its moves fail */
	unsigned moves;
	uint64_t moved_tick;
	struct vhost_balance_memory memory;
};

struct host {
	uint64_t tick;
	unsigned noise; /* of each load, in percent either way */
	unsigned moves;
	unsigned reactor_count, guest_count;
	struct vhost_balance_reactor reactors[MOST_REACTORS];
	struct guest guests[MOST_GUESTS];
};

static const struct guest *guests_end(const struct host *host)
{
	return host->guests + host->guest_count;
}

/* Cores are not numbered as reactors are. */
static void start_host(struct host *host, unsigned reactor_count, unsigned node_count)
{
	*host = (struct host){ .reactor_count = reactor_count };
	for (unsigned i = 0; i < reactor_count; i++) {
		host->reactors[i].cpu = (int)(3 * i + 1);
		host->reactors[i].numa_node = (int)(i % node_count);
	}
}

static struct guest *add_guest(struct host *host, unsigned reactor, unsigned demand)
{
	struct guest *guest = &host->guests[host->guest_count++];

	*guest = (struct guest){ demand, 1U << unit_random(11), reactor, .numa_node = -1 };
	for (unsigned i = 0; i < host->reactor_count; i++)
		CPU_SET(host->reactors[i].cpu, &guest->allowed);
	return guest;
}

static unsigned demand_on(struct host *host, unsigned reactor)
{
	unsigned demand = 0;

	for (struct guest *guest = host->guests; guest < guests_end(host); guest++)
		demand += guest->reactor == reactor ? guest->demand : 0;
	return demand;
}

static unsigned throughput(struct host *host)
{
	unsigned total = 0;

	for (unsigned i = 0; i < host->reactor_count; i++)
		total += CORE_MIN(demand_on(host, i), 100);
	return total;
}

static bool may_be_home(const struct host *host, const struct guest *guest)
{
	for (unsigned i = 0; i < host->reactor_count; i++)
		if (host->reactors[i].numa_node == guest->numa_node &&
		    CPU_ISSET(host->reactors[i].cpu, &guest->allowed))
			return true;
	return false;
}

/* What must hold for every move of every test. */
static void move_guest(struct host *host, struct guest *guest, unsigned to)
{
	CU_ASSERT_FATAL(to < host->reactor_count && to != guest->reactor);
	CU_ASSERT_FATAL(CPU_ISSET(host->reactors[to].cpu, &guest->allowed));
	CU_ASSERT_FATAL(host->reactors[to].numa_node == guest->numa_node ||
			!may_be_home(host, guest));
	CU_ASSERT_FATAL(!guest->moves || host->tick >= guest->moved_tick + VHOST_BALANCE_REST_MIN);
	if (!guest->is_stuck)
		guest->reactor = to;
	guest->moved_tick = host->tick;
	guest->moves++;
	host->moves++;
}

static void run_tick(struct host *host)
{
	struct vhost_balance_queue queues[MOST_GUESTS];
	size_t count = 0;

	for (unsigned i = 0; i < host->reactor_count; i++) {
		unsigned load =
			CORE_MIN(demand_on(host, i), 100) + unit_random(2 * host->noise + 1);

		host->reactors[i].load = load > host->noise ? load - host->noise : 0;
	}
	for (struct guest *guest = host->guests; guest < guests_end(host); guest++) {
		unsigned demand = demand_on(host, guest->reactor), wanted = CORE_MAX(demand, 100);

		if (guest->demand)
			queues[count++] = (struct vhost_balance_queue){
				.allowed = &guest->allowed,
				.numa_node = guest->numa_node,
				.reactor = guest->reactor,
				.requests = guest->demand * guest->requests * 100 / wanted ?: 1,
				.memory = &guest->memory,
				.owner = guest,
			};
	}

	bool is_needed =
		vhost_balance_is_needed(host->reactors, host->reactor_count, queues, count);

	vhost_balance(++host->tick, host->reactors, host->reactor_count, queues, count);
	for (size_t i = 0; i < count; i++) {
		if (queues[i].destination == VHOST_BALANCE_STAY)
			continue;
		CU_ASSERT_FATAL(is_needed);
		move_guest(host, queues[i].owner, queues[i].destination);
	}
}

/* Returns the number of moves. */
static unsigned run(struct host *host, uint64_t ticks)
{
	unsigned before = host->moves;

	while (ticks-- > 0)
		run_tick(host);
	return host->moves - before;
}

UNIT_TEST(test_two_busy_queues_part_in_half_a_second_and_stay_apart)
{
	struct host host;

	for (int i = 0; i < HOSTS; i++) {
		start_host(&host, 2 + unit_random(MOST_REACTORS - 1), 1);
		host.noise = 3;

		unsigned shared = unit_random(host.reactor_count);
		struct guest *one = add_guest(&host, shared, 35 + unit_random(66));
		struct guest *other = add_guest(&host, shared, 35 + unit_random(66));

		CU_ASSERT_EQUAL_FATAL(run(&host, SECOND / 2), 1);
		CU_ASSERT_FATAL(one->reactor != other->reactor);
		CU_ASSERT_EQUAL_FATAL(run(&host, 30 * SECOND), 0);
	}
}

UNIT_TEST(test_a_crowd_spreads_over_all_reactors)
{
	struct host host;

	for (int i = 0; i < HOSTS; i++) {
		start_host(&host, 2 + unit_random(MOST_REACTORS - 1), 1);
		host.noise = 3;
		while (host.guest_count < host.reactor_count)
			add_guest(&host, 0, 100);
		run(&host, 2 * SECOND);
		CU_ASSERT_EQUAL_FATAL(throughput(&host), 100 * host.reactor_count);
		CU_ASSERT_EQUAL_FATAL(host.moves, host.reactor_count - 1);
	}
}

UNIT_TEST(test_nothing_moves_that_would_gain_nothing)
{
	struct host host;

	start_host(&host, 2, 1);
	add_guest(&host, 0, 100);
	CU_ASSERT_EQUAL(run(&host, 60 * SECOND), 0);
	add_guest(&host, 0, 100);
	add_guest(&host, 1, 100);
	CU_ASSERT_EQUAL(run(&host, 60 * SECOND), 0);

	start_host(&host, 2, 1);
	for (int i = 0; i < 4; i++)
		add_guest(&host, 0, 10);
	CU_ASSERT_EQUAL(run(&host, 60 * SECOND), 0);
}

UNIT_TEST(test_short_bursts_move_nothing)
{
	struct host host;

	start_host(&host, 2, 1);
	add_guest(&host, 0, 100);

	struct guest *bursty = add_guest(&host, 0, 0);

	for (int i = 0; i < 100; i++) {
		bursty->demand = 100;
		run(&host, VHOST_BALANCE_WINDOW - 1);
		bursty->demand = 0;
		run(&host, 1 + unit_random(3));
	}
	CU_ASSERT_EQUAL(host.moves, 0);
}

static unsigned random_demand(void)
{
	return unit_random(3) ? 1 + unit_random(15) : 30 + unit_random(71);
}

static void start_random_host(struct host *host)
{
	unsigned node_count = 1 + unit_random(3);

	start_host(host, 2 + unit_random(MOST_REACTORS - 1), node_count);
	host->noise = unit_random(6);
	for (unsigned left = 2 + unit_random(3ULL * host->reactor_count - 1); left > 0; left--) {
		struct guest *guest =
			add_guest(host, unit_random(host->reactor_count), random_demand());

		guest->numa_node = (int)unit_random(node_count + 2) - 1;
		for (unsigned i = 0; i < host->reactor_count; i++)
			if (i != guest->reactor && unit_random(4) == 0)
				CPU_CLR(host->reactors[i].cpu, &guest->allowed);
	}
}

UNIT_TEST(test_any_steady_load_comes_to_rest_within_masks_and_on_its_nodes)
{
	struct host host;
	unsigned late_moves = 0, guest_count = 0;

	for (int i = 0; i < HOSTS; i++) {
		start_random_host(&host);
		run(&host, 120 * SECOND);
		late_moves += run(&host, 120 * SECOND);
		guest_count += host.guest_count;
		for (struct guest *guest = host.guests; guest < guests_end(&host); guest++) {
			CU_ASSERT_FATAL(host.reactors[guest->reactor].numa_node ==
						guest->numa_node ||
					!may_be_home(&host, guest));
			CU_ASSERT_FATAL(guest->moves <= 5);
		}
	}
	/* Noise may yet tip a case that is on the margin. */
	CU_ASSERT(late_moves <= guest_count / 50);
}

UNIT_TEST(test_no_reactor_stays_idle_beside_an_overloaded_one)
{
	struct host host;

	for (int i = 0; i < HOSTS; i++) {
		start_host(&host, 2 + unit_random(MOST_REACTORS - 1), 1);
		for (unsigned left = 2 + unit_random(MOST_GUESTS - 1); left > 0; left--)
			add_guest(&host, unit_random(2), random_demand());

		unsigned before = throughput(&host), least = 100, most = 0;

		run(&host, 60 * SECOND);
		for (unsigned reactor = 0; reactor < host.reactor_count; reactor++) {
			least = CORE_MIN(least, demand_on(&host, reactor));
			most = CORE_MAX(most, demand_on(&host, reactor));
		}
		CU_ASSERT_FATAL(most <= 100 || least > 0);
		CU_ASSERT_FATAL(throughput(&host) >= before * 9 / 10);
	}
}

/* move_guest() checks each move. */
UNIT_TEST(test_loads_that_keep_changing_break_no_rule)
{
	struct host host;

	for (int i = 0; i < HOSTS / 3; i++) {
		start_random_host(&host);
		for (int change = 0; change < 200; change++) {
			struct guest *guest = &host.guests[unit_random(host.guest_count)];

			guest->demand = unit_random(3) ? random_demand() : 0;
			guest->is_stuck = unit_random(10) == 0;
			if (unit_random(10) == 0)
				guest->numa_node = (int)unit_random(3) - 1;
			run(&host, unit_random(2 * SECOND));
		}
	}
}

UNIT_TEST(test_a_queue_that_cannot_move_is_seldom_tried_and_its_neighbour_goes)
{
	struct host host;

	start_host(&host, 2, 1);
	add_guest(&host, 0, 100)->is_stuck = true;
	add_guest(&host, 0, 100)->is_stuck = true;
	CU_ASSERT(run(&host, 600 * SECOND) <= 2 * 10);

	for (int i = 0; i < HOSTS; i++) {
		start_host(&host, 2, 1);
		add_guest(&host, 0, 100)->is_stuck = true;

		struct guest *other = add_guest(&host, 0, 100);

		run(&host, SECOND);
		CU_ASSERT_EQUAL_FATAL(other->reactor, 1);
	}
}

UNIT_TEST(test_a_queue_follows_its_disk_to_another_node)
{
	struct host host;

	start_host(&host, 4, 2);

	struct guest *guest = add_guest(&host, 0, 5);

	add_guest(&host, 1, 80);
	guest->numa_node = 0;
	CU_ASSERT_EQUAL(run(&host, SECOND), 0);
	guest->numa_node = 1;
	CU_ASSERT_EQUAL(run(&host, SECOND), 1);
	CU_ASSERT_EQUAL(guest->reactor, 3);
}
