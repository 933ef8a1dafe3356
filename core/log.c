/*
 * The log. Callers fill a slot and move on; one thread writes the slots out, and is the only one
 * that a blocked standard error can hold up. The slots are not an rte_ring, whose senders wait for
 * each other: a reactor must not spin behind a control thread that was preempted in mid-line.
 */
#include <errno.h>
#include <poll.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "core/core.h"

#define SLOT_COUNT 512
#define TEXT_MAX 1020
#define FLUSH_WAIT_NS CORE_SEC

static struct slot {
	atomic_bool full;
	uint8_t level;
	char text[TEXT_MAX];
} slots[SLOT_COUNT];

static atomic_ulong claimed, written, dropped;
static atomic_int max_level = CORE_LOG_NOTICE;
static sem_t filled;

static void write_all(const char *bytes, size_t size)
{
	while (size > 0) {
		ssize_t n = write(STDERR_FILENO, bytes, size);

		if (n > 0) {
			bytes += n;
			size -= n;
		} else if (errno == EAGAIN) {
			poll(&(struct pollfd){ STDERR_FILENO, POLLOUT, 0 }, 1, -1);
		} else if (errno != EINTR) {
			return;
		}
	}
}

static void write_line(enum core_log_level level, const char *text)
{
	static const char *const labels[] = { "error: ", "warning: ", "", "", "debug: " };
	char line[64 + 4 * TEXT_MAX];
	int length = sprintf(line, "%.32s: %s", program_invocation_short_name, labels[level]);

	for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
		if (*c < ' ' || *c == 0x7f)
			length += sprintf(line + length, "\\x%02x", *c);
		else
			line[length++] = (char)*c;
	}
	line[length++] = '\n';
	write_all(line, length);
}

static void *write_slots(void *unused)
{
	for (;;) {
		struct slot *slot = &slots[written % SLOT_COUNT];

		while (!slot->full)
			sem_wait(&filled);
		write_line(slot->level, slot->text);

		unsigned long lost = written + 1 == claimed ? atomic_exchange(&dropped, 0) : 0;

		if (lost) {
			snprintf(slot->text, TEXT_MAX,
				 "%lu lines were dropped because the log was not read in time",
				 lost);
			write_line(CORE_LOG_WARNING, slot->text);
		}
		slot->full = false;
		written++;
	}
	return NULL;
}

__attribute__((constructor)) static void start_log(void)
{
	pthread_t writer;

	sem_init(&filled, 0, 0);
	if (core_thread_start(&writer, "log", write_slots, NULL) < 0) {
		write_line(CORE_LOG_ERROR, core_error());
		_exit(EXIT_FAILURE);
	}
	pthread_detach(writer);
	atexit(core_log_flush);
}

void core_log(enum core_log_level level, const char *format, ...)
{
	if ((int)level > max_level)
		return;

	unsigned long turn;

	do {
		unsigned long done = written; /* first, so that it cannot be ahead of `turn` */

		turn = claimed;
		if (turn - done >= SLOT_COUNT) {
			dropped++;
			return;
		}
	} while (!atomic_compare_exchange_weak(&claimed, &turn, turn + 1));

	struct slot *slot = &slots[turn % SLOT_COUNT];
	va_list args;

	va_start(args, format);
	vsnprintf(slot->text, TEXT_MAX, format, args);
	va_end(args);
	slot->level = level;
	slot->full = true;
	sem_post(&filled);
}

void core_log_set_level(enum core_log_level level)
{
	max_level = level;
}

enum core_log_level core_log_get_level(void)
{
	return max_level;
}

void core_log_flush(void)
{
	uint64_t deadline = core_clock() + FLUSH_WAIT_NS;
	unsigned long goal = claimed;

	while (written < goal && core_clock() < deadline)
		usleep(200);
}

bool core_ratelimit_pass(struct core_ratelimit *limit)
{
	uint64_t now = core_clock(), next = __atomic_load_n(&limit->next_ns, __ATOMIC_RELAXED);

	return now >= next &&
	       __atomic_compare_exchange_n(&limit->next_ns, &next, now + CORE_SEC, false,
					   __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}
