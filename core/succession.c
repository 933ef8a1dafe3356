#include "core/succession.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KEY_MAX 512

struct entry {
	int fd;
	TAILQ_ENTRY(entry) link;
	char key[];
};

TAILQ_HEAD(entries, entry);

static _Atomic pid_t predecessor;
static _Atomic uint64_t fresh_start_ns;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct entries offered = TAILQ_HEAD_INITIALIZER(offered);
static struct entries inherited = TAILQ_HEAD_INITIALIZER(inherited);
static bool offer_was_lost;

void core_standby_set(pid_t pid)
{
	predecessor = pid;
}

pid_t core_standby_for(void)
{
	return predecessor;
}

uint64_t core_fresh_start(void)
{
	return fresh_start_ns ?: core_clock();
}

void core_fresh_start_set(uint64_t start_ns)
{
	fresh_start_ns = start_ns;
}

static bool add(struct entries *entries, const char *key, int fd)
{
	size_t size = strlen(key) + 1;
	struct entry *entry = malloc(sizeof *entry + size);

	if (!entry)
		return false;
	entry->fd = fd;
	memcpy(entry->key, key, size);
	TAILQ_INSERT_TAIL(entries, entry, link);
	return true;
}

static int take(struct entries *entries, struct entry *entry)
{
	int fd = entry->fd;

	TAILQ_REMOVE(entries, entry, link);
	free(entry);
	return fd;
}

void core_offer(int fd, const char *key_format, ...)
{
	CORE_LOCK_SCOPE(&lock);
	char key[KEY_MAX];
	va_list arguments;

	va_start(arguments, key_format);
	vsnprintf(key, sizeof key, key_format, arguments);
	va_end(arguments);
	offer_was_lost |= !add(&offered, key, fd);
}

void core_withdraw(int fd)
{
	CORE_LOCK_SCOPE(&lock);
	struct entry *entry;

	TAILQ_FOREACH(entry, &offered, link)
		if (entry->fd == fd)
			break;
	if (entry)
		take(&offered, entry);
}

int core_offers_visit(int (*visit)(const char *key, int fd))
{
	CORE_LOCK_SCOPE(&lock);
	const struct entry *entry;
	int rc = 0;

	if (offer_was_lost)
		return core_fail(-ENOMEM, "the server once ran out of memory; restart it instead");
	TAILQ_FOREACH(entry, &offered, link)
		rc = rc ?: visit(entry->key, entry->fd);
	return rc;
}

int core_inherit(const char *key, int fd)
{
	CORE_LOCK_SCOPE(&lock);

	if (add(&inherited, key, fd))
		return 0;
	close(fd);
	return core_fail(-ENOMEM, "out of memory");
}

int core_inherited(const char *key_format, ...)
{
	CORE_LOCK_SCOPE(&lock);
	struct entry *entry;
	char key[KEY_MAX];
	va_list arguments;

	va_start(arguments, key_format);
	vsnprintf(key, sizeof key, key_format, arguments);
	va_end(arguments);
	TAILQ_FOREACH(entry, &inherited, link)
		if (strcmp(entry->key, key) == 0)
			break;
	return entry ? take(&inherited, entry) : -1;
}

void core_inherited_close_rest(void)
{
	CORE_LOCK_SCOPE(&lock);

	for (struct entry *entry = TAILQ_FIRST(&inherited), *next; entry; entry = next) {
		next = TAILQ_NEXT(entry, link);
		close(take(&inherited, entry));
	}
}

static const char *name_port(const struct sockaddr *address, char key[KEY_MAX])
{
	char host[INET6_ADDRSTRLEN + 32] = "", port[8] = "";
	socklen_t length = address->sa_family == AF_INET ? sizeof(struct sockaddr_in)
							 : sizeof(struct sockaddr_in6);

	getnameinfo(address, length, host, sizeof host, port, sizeof port,
		    NI_NUMERICHOST | NI_NUMERICSERV);
	snprintf(key, KEY_MAX, "port %s %s", host, port);
	return key;
}

void core_offer_port(int fd)
{
	struct sockaddr_storage address = { 0 };
	char key[KEY_MAX];

	getsockname(fd, (struct sockaddr *)&address, &(socklen_t){ sizeof address });
	core_offer(fd, "%s", name_port((struct sockaddr *)&address, key));
}

int core_inherited_port(const struct sockaddr *address)
{
	char key[KEY_MAX];

	return core_inherited("%s", name_port(address, key));
}
