/*
 * Keeps two writers off one image, and a dead server's writes off a new one's.
 *
 * RBD's own lock passes to whoever asks, so it keeps nobody out. Each writer therefore leaves a
 * *record* on the image's header: a share in a RADOS lock of another name, whose cookie names the
 * process.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/rbd/internal.h"

#define RECORDS "ferrule.writers"
#define RBD_LOCK "rbd_lock"
#define AUTOMATIC_COOKIE "auto " /* of RBD's lock, unless an operator has added that */
#define MARK "ferrule.fenced."	 /* and a boot id: the name of an attribute of the header */
#define MARK_SIZE (sizeof(MARK) + UUID_STR_LEN)
#define HOLDERS_MAX 64
#define SUCCESSION_NS CORE_SEC
#define SUCCESSION_POLL_US 500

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
	char clients[HOLDERS_MAX * 32], cookies[HOLDERS_MAX * CEPH_COOKIE_SIZE];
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

static bool is_predecessor(const struct ceph_device *device, const struct holder *holder)
{
	return device->predecessor && client_number(holder) == device->predecessor;
}

static bool is_own(const struct ceph_device *device, const struct holder *record)
{
	size_t length = strlen(device->cookie);

	return length && strncmp(record->cookie, device->cookie, length) == 0 &&
	       (!record->cookie[length] || strcmp(record->cookie + length, " " CEPH_SOLE) == 0) &&
	       is_on_our_connection(device, record);
}

/* ---- Who is dead ---- */

static bool has_died(const struct ceph_device *device, const struct holder *record)
{
	struct ceph_writer writer = ceph_cookie_read(record->cookie);

	return ceph_writer_has_died(&writer, &device->self);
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

static const char *name_mark(const struct ceph_writer *writer, char name[MARK_SIZE])
{
	snprintf(name, MARK_SIZE, MARK "%s", writer->boot);
	return name;
}

/* That server may end before it learns of the fence, and the next would let its guest go on. */
static int leave_mark(struct ceph_device *device, const struct holder *record)
{
	struct ceph_writer writer = ceph_cookie_read(record->cookie);
	char name[MARK_SIZE];

	if (ceph_writer_shares_boot(&writer, &device->self))
		return 0;

	int rc =
		ceph.rados_setxattr(device->pool, device->header, name_mark(&writer, name), "1", 1);

	return rc < 0 ? ceph_fail(device, rc, "note that its writer is fenced") : 0;
}

static int find_mark(struct ceph_device *device)
{
	char name[MARK_SIZE], value;
	int rc = ceph.rados_getxattr(device->pool, device->header, name_mark(&device->self, name),
				     &value, 1);

	device->has_mark = rc >= 0;
	return rc < 0 && rc != -ENODATA ? ceph_fail(device, rc, "read its attributes") : 0;
}

static void remove_mark(struct ceph_device *device)
{
	char name[MARK_SIZE];
	int rc = ceph.rados_rmxattr(device->pool, device->header, name_mark(&device->self, name));

	device->has_mark = rc < 0 && rc != -ENODATA;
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
	rc = list_holders(device, RBD_LOCK, &owners) ?: leave_mark(device, record);
	FOREACH_HOLDER(owner, &owners)
		if (rc == 0 && strcmp(owner->client, record->client) == 0)
			rc = break_lock(device, RBD_LOCK, owner);
	return rc ?: break_lock(device, RECORDS, record);
}

static int refuse(const struct ceph_device *device, const struct holder *holder, const char *remedy)
{
	struct ceph_writer writer = ceph_cookie_read(holder->cookie);
	char process[32 + sizeof(writer.host)] = "";

	if (ceph_writer_is_visible(&writer, &device->self))
		snprintf(process, sizeof(process), ", process %d of this host", writer.pid);
	else if (writer.host[0])
		snprintf(process, sizeof(process), ", on host %s", writer.host);
	return core_fail(-EBUSY, "%s: another writer has it (%s at %s%s); %s", device->uri,
			 holder->client, holder->address, process, remedy);
}

#define OR_SHARE "stop that, or set allow_shared for a migration"

/*
 * Returns 1 if the record is still there. A writer that has left since it was listed may also look
 * dead or silent.
 */
static int is_listed(struct ceph_device *device, const struct holder *record)
{
	struct holders records;
	int rc = list_holders(device, RECORDS, &records);

	FOREACH_HOLDER(it, &records)
		rc |= strcmp(it->client, record->client) == 0 &&
		      strcmp(it->cookie, record->cookie) == 0;
	return rc;
}

static int fence_dead(struct ceph_device *device, const struct holder *record)
{
	int rc = is_listed(device, record);

	return rc > 0 ? fence(device, record, true) : rc;
}

/*
 * Returns 1 if the writer lives, and 0 once it can write no more. Another host that is silent may
 * only be cut off for a moment, and a fence would end all its guests. So that takes a command.
 */
static int fence_unless_alive(struct ceph_device *device, const struct holder *record,
			      bool is_commanded)
{
	struct ceph_writer writer = ceph_cookie_read(record->cookie);

	if (ceph_writer_has_died(&writer, &device->self))
		return fence_dead(device, record);

	int rc = is_on_our_connection(device, record) ? 1 : has_watch(device, record);

	if (rc != 0 || (rc = is_listed(device, record)) <= 0)
		return rc;
	if (!is_commanded && !ceph_writer_shares_host(&writer, &device->self))
		return refuse(
			device, record,
			"it has fallen silent; to fence it, remove this disk and add it again");
	return fence(device, record, false);
}

static int settle_with(struct ceph_device *device, const struct holder *record)
{
	int lives = fence_unless_alive(device, record, !device->is_retry);

	if (lives <= 0)
		return lives;
	if (ceph_cookie_read(record->cookie).is_sole)
		return refuse(device, record,
			      "it is moving the disk or rolling it back, so wait for that to end");
	return device->allow_shared ? 0 : refuse(device, record, OR_SHARE);
}

/* Other programs leave no record. The library itself breaks the lock of one that has no watch. */
static int check_owner(struct ceph_device *device, const char *remedy)
{
	struct holders owners;
	int rc = list_holders(device, RBD_LOCK, &owners);

	FOREACH_HOLDER(owner, &owners) {
		if (strncmp(owner->cookie, AUTOMATIC_COOKIE, strlen(AUTOMATIC_COOKIE)) != 0)
			return refuse(device, owner, "see rbd lock ls, and rbd lock rm");
		if (!is_on_our_connection(device, owner) && !is_predecessor(device, owner) &&
		    (rc = has_watch(device, owner)))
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
	char cookie[sizeof(device->cookie) + sizeof(CEPH_SOLE)];
	bool is_wanted = device->exclusions > 0;

	if (is_wanted == device->has_sole_record)
		return 0;
	snprintf(cookie, sizeof(cookie), "%s " CEPH_SOLE, device->cookie);

	int rc = is_wanted ? add_record(device, cookie)
			   : ceph.rados_unlock(device->pool, device->header, RECORDS, cookie);

	device->has_sole_record = is_wanted && rc == 0;
	return rc;
}

/* Record first and look second, so that of two servers that start at once, one sees the other. */
int ceph_writers_join(struct ceph_device *device)
{
	struct holders records;
	int rc;

	ceph_cookie_make(&device->self, device->cookie);
	if ((rc = add_record(device, device->cookie)) < 0)
		return rc;
	if (device->predecessor) /* which has settled with all others */
		return find_mark(device);
	rc = list_holders(device, RECORDS, &records);
	FOREACH_HOLDER(record, &records)
		if (rc == 0 && !is_own(device, record))
			rc = settle_with(device, record);
	if (rc < 0)
		return rc;
	/* Somebody else may just have fenced a writer, in a map that we have yet to see. */
	if ((rc = ceph.rados_wait_for_latest_osdmap(device->connection->rados)) < 0)
		return ceph_fail(device, rc, "get its cluster's map");
	return find_mark(device) ?: device->allow_shared ? 0 : check_owner(device, OR_SHARE);
}

/* It has committed itself to write no more, so it is as good as dead. */
int ceph_writers_succeed(struct ceph_device *device)
{
	uint64_t deadline_ns = core_clock() + SUCCESSION_NS;

	for (;; usleep(SUCCESSION_POLL_US)) {
		const struct holder *left = NULL;
		struct holders records;
		int rc = list_holders(device, RECORDS, &records);

		FOREACH_HOLDER(record, &records)
			if (is_predecessor(device, record))
				left = record;
		if (left && (has_died(device, left) || core_clock() > deadline_ns))
			rc = fence_dead(device, left);
		if (rc < 0)
			return rc;
		if (!left)
			break;
	}
	device->awaits_predecessor = false;
	return 0;
}

/* RBD's lock goes first, so that whoever finds no record can have that at once. */
void ceph_writers_leave(struct ceph_device *device)
{
	if (!device->cookie[0])
		return;
	ceph.rbd_lock_release(device->image);
	device->exclusions = 0;
	update_sole_record(device);
	ceph.rados_unlock(device->pool, device->header, RECORDS, device->cookie);
}

int ceph_writers_review(struct ceph_device *device)
{
	struct holders records;
	bool has_record = false;

	if (device->read_only || list_holders(device, RECORDS, &records) < 0)
		return 0;
	update_sole_record(device);
	if (device->has_mark && device->mark_is_heeded)
		remove_mark(device);
	FOREACH_HOLDER(record, &records) {
		has_record |= is_own(device, record);
		if (has_died(device, record))
			fence_dead(device, record);
	}
	return has_record ? 0 : CEPH_BLOCKLISTED;
}

/* ---- Being the only one ---- */

/* A device that is read-only may lack the right to fence, and only passes over the silent. */
static int check_sole(struct ceph_device *device)
{
	struct holders records;
	int rc = list_holders(device, RECORDS, &records);

	FOREACH_HOLDER(record, &records) {
		if (is_own(device, record) || is_predecessor(device, record))
			continue;
		rc = device->read_only ? has_watch(device, record)
				       : fence_unless_alive(device, record, true);
		if (rc != 0)
			return rc < 0 ? rc : refuse(device, record, "stop that first");
	}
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
		return on ? ceph_check_usable(device) ?: check_sole(device) : 0;
	if (on) {
		device->exclusions++;
		rc = ceph_check_usable(device) ?: update_sole_record(device) ?: check_sole(device);
	}
	if (!on || rc < 0) {
		device->exclusions--;
		ceph_wake_keeper(device);
	}
	return rc;
}

int ceph_writers_run_alone(struct ceph_device *device,
			   int (*work)(struct ceph_device *, const char *), const char *arg)
{
	int rc = ceph_writers_exclude(device, true);

	if (rc == 0) {
		rc = work(device, arg);
		ceph_writers_exclude(device, false);
	}
	if (!ceph_is_stalled(device))
		update_sole_record(
			device); /* so that others may come as soon as the caller knows */
	return rc;
}
