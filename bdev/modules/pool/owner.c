/* Whose a pool is: a host, one boot of it, and a process. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/pool/format.h"

/* The text is empty if the file cannot be read. */
static void read_text(const char *path, char *text, size_t size)
{
	CORE_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t length = fd < 0 ? 0 : read(fd, text, size - 1);

	text[CORE_MAX(length, 0)] = '\0';
}

static void read_machine_id(uint8_t machine[16])
{
	char text[33];

	read_text("/etc/machine-id", text, sizeof text);
	for (size_t i = 0; i < strlen(text) / 2; i++)
		machine[i] = strtoul((char[]){ text[2 * i], text[2 * i + 1], '\0' }, NULL, 16);
}

int pool_owner_get(const struct pool_options *options, struct pool_owner *owner)
{
	char boot[UUID_STR_LEN];

	*owner = (struct pool_owner){ .pid = getpid(), .started = core_process_started(getpid()) };
	read_text("/proc/sys/kernel/random/boot_id", boot, sizeof boot);
	if (uuid_parse(boot, owner->boot) < 0)
		return core_fail(-EIO, "a pool needs /proc/sys/kernel/random/boot_id, to tell a "
				       "restart from a power cut; mount /proc");
	if (options && options->host) {
		strncpy(owner->host, options->host, POOL_HOST_MAX);
	} else {
		read_machine_id(owner->machine);
		gethostname(owner->host, POOL_HOST_MAX);
	}
	if (options && options->boot)
		uuid_copy(owner->boot, options->boot);
	return 0;
}

static bool is_same_boot(const struct pool_owner *a, const struct pool_owner *b)
{
	return memcmp(a->boot, b->boot, sizeof a->boot) == 0;
}

/* Hosts that were cloned share a machine id, and those that nobody named share a name. */
static bool is_same_host(const struct pool_owner *a, const struct pool_owner *b)
{
	return is_same_boot(a, b) || (memcmp(a->machine, b->machine, sizeof a->machine) == 0 &&
				      strcmp(a->host, b->host) == 0);
}

int pool_owner_check(const struct pool_root *root, const struct pool_owner *self)
{
	const struct pool_owner *owner = &root->owner;

	if (!is_same_host(owner, self))
		return core_fail(
			-EREMOTE,
			"pool %s belongs to host %s%s; make sure that no server there has it "
			"open, and then take it over",
			root->name, owner->host,
			root->state == POOL_CLOSED ? "" : ", which has not closed it");
	if (root->state != POOL_CLOSED && is_same_boot(owner, self) && owner->pid != self->pid &&
	    owner->started && core_process_started((int)owner->pid) == owner->started)
		return core_fail(-EBUSY, "pool %s is open in process %lu; close it there first",
				 root->name, owner->pid);
	return 0;
}

bool pool_owner_is_trusted(const struct pool_root *root, const struct pool_owner *self)
{
	return root->state == POOL_OPEN && is_same_boot(&root->owner, self);
}
