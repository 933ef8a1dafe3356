/*
 * Keeps two writers off one image, and a dead server's writes off a new one's.
 *
 * RBD's own lock passes to whoever asks, so it keeps nobody out. Each writer therefore leaves a
 * *record* on the image's header: a share in a RADOS lock of another name, whose cookie names the
 * process. docs/ceph.md gives the format, which every version must keep.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "bdev/modules/rbd/internal.h"

#define RECORDS "ferrule.writers"
#define RBD_LOCK "rbd_lock"
#define AUTOMATIC_COOKIE "auto " /* of RBD's lock, unless an operator has added that */
#define COOKIE_VERSION "1"
/* It ends the cookie of a second record, which keeps even `shared` writers out. */
#define SOLE " sole"
#define HOLDERS_MAX 64

/* What a dead process sent is soon gone. A silent one may come back with its writes much later. */
#define DEAD_SECONDS 3600
#define SILENT_SECONDS (30 * 86400)

struct holder {
	char *client, *cookie, *address;
};

/* Those who hold one lock. */
struct holders {
	size_t count;
	struct holder list[HOLDERS_MAX];
	char clients[HOLDERS_MAX * 32], cookies[HOLDERS_MAX * 128];
	char addresses[HOLDERS_MAX * CEPH_ADDRESS_SIZE];
};

#define FOREACH_HOLDER(it, holders)                                                                \
	for (const struct holder *it = (holders)->list; (it) < (holders)->list + (holders)->count; \
	     (it)++)

static int list_holders(struct ceph_device *device, const char *lock, struct holders *holders)
{
	char tag[256];
	size_t sizes[] = { sizeof(tag), sizeof(holders->clients), sizeof(holders->cookies),
			   sizeof(holders->addresses) };
	struct holder next = { holders->clients, holders->cookies, holders->addresses };
	int is_exclusive;
	ssize_t count = ceph.rados_list_lockers(device->pool, device->header, lock, &is_exclusive,
						tag, &sizes[0], next.client, &sizes[1], next.cookie,
						&sizes[2], next.address, &sizes[3]);

	holders->count = 0;
	if (count < 0 || count > HOLDERS_MAX)
		return ceph_fail(device, count < 0 ? (int)count : -EUSERS, "list its writers");
	while (holders->count < (size_t)count) {
		holders->list[holders->count++] = next;
		next.client += strlen(next.client) + 1;
		next.cookie += strlen(next.cookie) + 1;
		next.address += strlen(next.address) + 1;
	}
	return 0;
}

static uint64_t client_number(const struct holder *holder)
{
	return strtoull(holder->client + strcspn(holder->client, "0123456789"), NULL, 10);
}

static bool is_on_our_connection(const struct ceph_device *device, const struct holder *holder)
{
	return client_number(holder) == ceph.rados_get_instance_id(device->connection->rados);
}

static bool is_own(const struct ceph_device *device, const struct holder *record)
{
	size_t length = strlen(device->cookie);

	return length && strncmp(record->cookie, device->cookie, length) == 0 &&
	       (!record->cookie[length] || strcmp(record->cookie + length, SOLE) == 0) &&
	       is_on_our_connection(device, record);
}

/* ---- Who is dead ---- */

static int make_cookie(struct ceph_device *device)
{
	static atomic_uint count;
	CORE_AUTO_CLOSE int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
	char boot[UUID_STR_LEN] = "";
	struct stat namespace;

	if (fd < 0 || read(fd, boot, sizeof(boot) - 1) < 0 ||
	    stat("/proc/self/ns/pid", &namespace) < 0)
		return core_fail(-errno, "%s: cannot identify this process: %m; mount /proc",
				 device->uri);
	snprintf(device->cookie, sizeof(device->cookie), COOKIE_VERSION " %s %ju/%d %u", boot,
		 (uintmax_t) namespace.st_ino, getpid(), count++);
	return 0;
}

/* Returns 0 unless the writer ran on this host, since it booted, and in our PID namespace. */
static int local_pid(const struct ceph_device *device, const struct holder *record)
{
	size_t prefix = strcspn(device->cookie, "/") + 1;

	return strncmp(record->cookie, device->cookie, prefix) == 0
		       ? (int)strtol(record->cookie + prefix, NULL, 10)
		       : 0;
}

static bool has_died(const struct ceph_device *device, const struct holder *record)
{
	int pid = local_pid(device, record);

	return pid > 0 && ((kill(pid, 0) < 0 && errno == ESRCH) || core_process_is_dying(pid));
}

/* Ceph drops the watch of a client that has been silent for 30 s. Returns 1 if it has one. */
static int has_watch(struct ceph_device *device, const struct holder *holder)
{
	CORE_AUTO_FREE rbd_image_watcher_t *watchers = NULL;
	size_t count = 0;
	int rc;

	while ((rc = ceph.rbd_watchers_list(device->image, watchers, &count)) == -ERANGE) {
		free(watchers);
		if (!(watchers = calloc(count, sizeof *watchers)))
			return ceph_fail(device, -ENOMEM, "list its watchers");
	}
	if (rc < 0)
		return ceph_fail(device, rc, "list its watchers");
	for (size_t i = 0; watchers && i < count; i++)
		rc |= (uint64_t)watchers[i].id == client_number(holder);
	ceph.rbd_watchers_list_cleanup(watchers, count);
	return rc;
}

/* ---- Fencing ---- */

static int break_lock(struct ceph_device *device, const char *lock, const struct holder *holder)
{
	int rc = ceph.rados_break_lock(device->pool, device->header, lock, holder->client,
				       holder->cookie);

	return rc < 0 && rc != -ENOENT ? ceph_fail(device, rc, "break a dead writer's lock") : 0;
}

/* The record goes last, so that after a crash here the next server does it all again. */
static int fence(struct ceph_device *device, const struct holder *record, bool is_dead)
{
	struct holders owners;
	int rc = ceph_connection_fence(device->connection, record->address,
				       is_dead ? DEAD_SECONDS : SILENT_SECONDS);

	if (rc < 0)
		return ceph_fail(device, rc, "blocklist its dead writer");
	core_log(CORE_LOG_NOTICE, "%s: fenced %s at %s, %s", device->uri, record->client,
		 record->address, is_dead ? "whose process has died" : "which has fallen silent");
	rc = list_holders(device, RBD_LOCK, &owners);
	FOREACH_HOLDER(owner, &owners)
	if (rc == 0 && strcmp(owner->client, record->client) == 0)
		rc = break_lock(device, RBD_LOCK, owner);
	return rc ?: break_lock(device, RECORDS, record);
}

static int refuse(const struct ceph_device *device, const struct holder *holder, const char *remedy)
{
	int pid = local_pid(device, holder);
	char process[64] = "";

	if (pid)
		snprintf(process, sizeof(process), ", process %d of this host", pid);
	return core_fail(-EBUSY, "%s: another writer has it (%s at %s%s); %s", device->uri,
			 holder->client, holder->address, process, remedy);
}

#define OR_SHARE "stop that, or set allow_shared for a migration"

/* One that has closed the image since it was listed has no watch either. */
static int fence_if_listed(struct ceph_device *device, const struct holder *record)
{
	struct holders records;
	int rc = list_holders(device, RECORDS, &records);

	FOREACH_HOLDER(it, &records)
	if (strcmp(it->client, record->client) == 0 && strcmp(it->cookie, record->cookie) == 0)
		return fence(device, record, false);
	return rc;
}

static int settle_with(struct ceph_device *device, const struct holder *record)
{
	if (has_died(device, record))
		return fence(device, record, true);

	int lives = is_on_our_connection(device, record) ? 1 : has_watch(device, record);

	if (lives <= 0)
		return lives ?: fence_if_listed(device, record);
	if (strstr(record->cookie, SOLE))
		return refuse(device, record, "it is moving the disk, so wait for that to end");
	return device->allow_shared ? 0 : refuse(device, record, OR_SHARE);
}

/* Other programs leave no record. The library itself breaks the lock of one that has no watch. */
static int check_owner(struct ceph_device *device, const char *remedy)
{
	struct holders owners;
	int rc = list_holders(device, RBD_LOCK, &owners);

	FOREACH_HOLDER(owner, &owners)
	{
		if (strncmp(owner->cookie, AUTOMATIC_COOKIE, strlen(AUTOMATIC_COOKIE)) != 0)
			return refuse(device, owner, "see rbd lock ls, and rbd lock rm");
		if (!is_on_our_connection(device, owner) && (rc = has_watch(device, owner)))
			return rc < 0 ? rc : refuse(device, owner, remedy);
	}
	return rc;
}

/* ---- Our own records ---- */

static int add_record(struct ceph_device *device, const char *cookie)
{
	int rc = ceph.rados_lock_shared(device->pool, device->header, RECORDS, cookie, "", "", NULL,
					0);

	return rc < 0 ? ceph_fail(device, rc, "record this server as its writer") : 0;
}

/* Adds or removes the second record, as the count of exclusions asks. */
static int update_sole_record(struct ceph_device *device)
{
	CORE_LOCK_SCOPE(&device->sole_lock);
	char cookie[sizeof(device->cookie) + sizeof(SOLE)];
	bool is_wanted = device->exclusions > 0;

	if (is_wanted == device->has_sole_record)
		return 0;
	snprintf(cookie, sizeof(cookie), "%s" SOLE, device->cookie);

	int rc = is_wanted ? add_record(device, cookie)
			   : ceph.rados_unlock(device->pool, device->header, RECORDS, cookie);

	device->has_sole_record = is_wanted && rc == 0;
	return rc;
}

/* Record first and look second, so that of two servers that start at once, one sees the other. */
int ceph_writers_join(struct ceph_device *device)
{
	struct holders records;
	int rc = make_cookie(device) ?: add_record(device, device->cookie);

	if (rc < 0)
		return rc;
	rc = list_holders(device, RECORDS, &records);
	FOREACH_HOLDER(record, &records)
	if (rc == 0 && !is_own(device, record))
		rc = settle_with(device, record);
	if (rc < 0)
		return rc;
	/* Somebody else may just have fenced a writer, in a map that we have yet to see. */
	if ((rc = ceph.rados_wait_for_latest_osdmap(device->connection->rados)) < 0)
		return ceph_fail(device, rc, "get its cluster's map");
	return device->allow_shared ? 0 : check_owner(device, OR_SHARE);
}

void ceph_writers_leave(struct ceph_device *device)
{
	if (!device->cookie[0])
		return;
	device->exclusions = 0;
	update_sole_record(device);
	ceph.rados_unlock(device->pool, device->header, RECORDS, device->cookie);
}

int ceph_writers_review(struct ceph_device *device)
{
	struct holders records;
	bool is_listed = false;

	if (device->read_only || list_holders(device, RECORDS, &records) < 0)
		return 0;
	update_sole_record(device);
	FOREACH_HOLDER(record, &records)
	{
		is_listed |= is_own(device, record);
		if (has_died(device, record))
			fence(device, record, true);
	}
	return is_listed ? 0 : CEPH_BLOCKLISTED;
}

int ceph_writers_check_sole(struct ceph_device *device)
{
	struct holders records;
	int rc = list_holders(device, RECORDS, &records);

	FOREACH_HOLDER(record, &records)
	if (!is_own(device, record))
		return refuse(device, record, "stop that first");
	return rc ?: check_owner(device, "stop that first");
}

/* The keeper removes the record, so that a move can give up on a cluster that is down. */
int ceph_writers_exclude(void *context, bool on)
{
	struct ceph_device *device = context;
	int rc = 0;

	if (device->address.snapshot[0])
		return 0;
	if (device->read_only)
		return on ? ceph_check_usable(device) ?: ceph_writers_check_sole(device) : 0;
	if (on) {
		device->exclusions++;
		rc = ceph_check_usable(device) ?: update_sole_record(device) ?: ceph_writers_check_sole(device);
	}
	if (!on || rc < 0) {
		device->exclusions--;
		ceph_wake_keeper(device);
	}
	return rc;
}
