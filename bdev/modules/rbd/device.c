/* An image's life as a bdev: opening, resizing and closing. */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/rbd/internal.h"

#define OPEN_NS (10 * CORE_SEC)
#define POLL_NS (50 * CORE_MSEC)
#define RECONNECT_NS CORE_SEC
#define MAX_TRANSFER (4 * CORE_MIB)
#define RANGE_OBJECTS 256 /* that one discard or zeroing covers */
/* The library leaves out the parts of a discard that are smaller, by default. */
#define DISCARD_GRANULARITY (64 * CORE_KIB)

/* Those whose keeper may still be in the library. It is taken after a device's lock. */
static pthread_mutex_t devices_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, ceph_device) devices;

const char *bdev_rbd_format(const struct bdev_rbd_address *address, char uri[BDEV_RBD_URI_SIZE])
{
	snprintf(uri, BDEV_RBD_URI_SIZE, "rbd://%s/%s%s%s%s%s", address->pool, address->namespace,
		 address->namespace[0] ? "/" : "", address->image, address->snapshot[0] ? "@" : "",
		 address->snapshot);
	return uri;
}

int ceph_fail(struct ceph_device *device, int rc, const char *action)
{
	if (rc == CEPH_BLOCKLISTED) {
		ceph_note_blocklisted(device);
		return core_fail(-EIO, "%s: cannot %s: the cluster has blocklisted this server",
				 device->uri, action);
	}
	return core_fail(rc, "%s: cannot %s: %s%s", device->uri, action, strerror(-rc),
			 rc == -EPERM || rc == -EACCES
				 ? "; give its user the caps mon 'profile rbd' osd 'profile rbd'"
				 : "");
}

bool ceph_wait(struct ceph_device *device, pthread_cond_t *condition, uint64_t deadline_ns)
{
	struct timespec end = core_time_at(deadline_ns);

	return pthread_cond_clockwait(condition, &device->lock, CLOCK_MONOTONIC, &end) == 0;
}

static int measure(struct ceph_device *device)
{
	uint64_t size;
	int rc = ceph.rbd_get_size(device->image, &size);

	if (rc < 0)
		return ceph_fail(device, rc, "find its size");
	if (size < device->block_size)
		return core_fail(-EINVAL, "%s: it is smaller than one block; run rbd resize",
				 device->uri);
	device->size = size - size % device->block_size;
	return 0;
}

/* ---- On the keeper ---- */

static bool may_reconnect(struct ceph_device *device)
{
	CORE_LOCK_SCOPE(&device->lock);

	if (!device->must_close)
		ceph_wait(device, &device->changed, core_clock() + RECONNECT_NS);
	return !device->must_close;
}

static int open_pool(struct ceph_device *device)
{
	int rc;

	while ((rc = ceph_connection_connect(device->connection)) == -ETIMEDOUT &&
	       may_reconnect(device))
		continue;
	if (rc < 0)
		return core_fail(rc, "%s: %s", device->uri, core_error());
	rc = ceph.rados_ioctx_create(device->connection->rados, device->address.pool,
				     &device->pool);
	if (rc == -ENOENT)
		return core_fail(rc, "%s: there is no such pool; ceph osd pool ls lists them",
				 device->uri);
	if (rc < 0)
		return ceph_fail(device, rc, "open its pool");
	ceph.rados_ioctx_set_namespace(device->pool, device->address.namespace);
	return 0;
}

/* The library's read-only mode hears of no resize, so it is only for a user that may not watch. */
static int open_image(struct ceph_device *device)
{
	const char *snapshot = device->address.snapshot[0] ? device->address.snapshot : NULL;
	rbd_image_t image = NULL;
	int rc = device->is_view ? 0 : ceph_look_up(device, device->id);

	if (rc == -ENOENT)
		return core_fail(rc,
				 "%s: there is no such image of format 2; rbd ls lists them, and "
				 "rbd create makes one",
				 device->uri);
	rc = rc ?: ceph.rbd_open_by_id(device->pool, device->id, &image, snapshot);
	if (rc == -EPERM && device->read_only && device->id[0])
		rc = ceph.rbd_open_by_id_read_only(device->pool, device->id, &image, snapshot);
	if (rc == -ENOENT && snapshot)
		return core_fail(rc, "%s: there is no such snapshot; rbd snap ls lists them",
				 device->uri);
	if (rc < 0)
		return ceph_fail(device, rc, "open it");
	device->image = image;
	snprintf(device->header, sizeof(device->header), "rbd_header.%s", device->id);
	rc = snapshot ? ceph.rbd_snap_get_id(image, snapshot, &device->snapshot_id) : 0;
	return rc < 0 ? ceph_fail(device, rc, "find its snapshot") : 0;
}

static int identify(struct ceph_device *device)
{
	char fsid[UUID_STR_LEN], text[128 + CEPH_ID_SIZE + BDEV_RBD_NAME_MAX];
	int rc = ceph.rados_cluster_fsid(device->connection->rados, fsid, sizeof(fsid));

	if (rc < 0)
		return ceph_fail(device, rc, "identify its cluster");
	snprintf(text, sizeof(text), "%s/%" PRId64 "/%s/%s", fsid,
		 ceph.rados_ioctx_get_id(device->pool), device->address.namespace, device->id);

	CORE_LOCK_SCOPE(&devices_lock);
	uuid_generate_sha1(device->identity, (uuid_t){ 0 }, text, strlen(text));
	return 0;
}

static int find_object_size(struct ceph_device *device)
{
	rbd_image_info_t info;
	int rc = ceph.rbd_stat(device->image, &info, sizeof info);

	if (rc < 0)
		return ceph_fail(device, rc, "find its layout");
	device->object_size = info.obj_size;
	return 0;
}

static int open_device(struct ceph_device *device)
{
	int rc = ceph_writer_get_self(&device->self) ?: open_pool(device) ?: open_image(device)
		?: ceph_check_overrides(device->image, device->uri) ?: identify(device)
		?: find_object_size(device) ?: measure(device);

	return rc < 0 || device->read_only ? rc : ceph_writers_join(device);
}

/* The record goes while the image is still watched, or it could be taken for a dead writer's. */
static void close_device(struct ceph_device *device)
{
	ceph_writers_leave(device);
	if (device->image)
		ceph.rbd_close(device->image);
	if (device->pool)
		ceph.rados_ioctx_destroy(device->pool);
}

static void free_device(struct ceph_device *device)
{
	sem_destroy(&device->has_incoming);
	pthread_cond_destroy(&device->may_submit);
	pthread_cond_destroy(&device->changed);
	pthread_mutex_destroy(&device->lock);
	free(device);
}

static void serve(struct ceph_device *device)
{
	uint64_t handle;
	int rc = ceph.rbd_update_watch(device->image, &handle, ceph_wake_keeper, device);

	pthread_mutex_lock(&device->lock);
	device->state = CEPH_OPEN;
	pthread_cond_broadcast(&device->changed);
	pthread_mutex_unlock(&device->lock);
	ceph_watch(device);
	if (rc == 0)
		ceph.rbd_update_unwatch(device->image, handle);
	ceph_submitter_stop(device);
}

static struct ceph_connection *take_connection(struct ceph_device *device)
{
	CORE_LOCK_SCOPE(&device->lock);
	struct ceph_connection *connection = device->connection;

	connection->overdue_count -= device->is_abandoned;
	device->connection = NULL;
	pthread_cond_broadcast(&device->changed);
	return connection;
}

/* Returns whether the keeper must free the device. */
static bool end_keeper(struct ceph_device *device, int error)
{
	CORE_LOCK_SCOPE(&device->lock);

	pthread_mutex_lock(&devices_lock);
	LIST_REMOVE(device, link);
	pthread_mutex_unlock(&devices_lock);
	device->state = CEPH_CLOSED;
	device->error = error;
	pthread_cond_broadcast(&device->changed);
	return device->is_abandoned;
}

static void *run_keeper(void *arg)
{
	struct ceph_device *device = arg;

	sched_setaffinity(0, sizeof(cpu_set_t), &device->connection->cores);

	int rc = open_device(device) ?: ceph_submitter_start(device);

	if (rc == 0)
		serve(device);
	else
		snprintf(device->cause, sizeof(device->cause), "%s", core_error());
	close_device(device);
	ceph_connection_put(take_connection(device));
	if (end_keeper(device, rc))
		free_device(device);
	return NULL;
}

/* ---- Waiting for the keeper, and giving up on it ---- */

/* The library's destructors would pull its memory from under threads that are still in it. */
static void skip_destructors(int status, void *unused)
{
	CORE_LOCK_SCOPE(&devices_lock);

	if (LIST_EMPTY(&devices))
		return;
	core_log_flush();
	fflush(stdout);
	_exit(status);
}

/* A keeper that takes longer than this ends by itself, once its cluster answers. */
static void release(struct ceph_device *device, uint64_t patience_ns)
{
	pthread_mutex_lock(&device->lock);
	if (device->connection && device->connection->overdue_count)
		patience_ns = 0;

	uint64_t deadline_ns = core_clock() + patience_ns;

	device->must_close = true;
	pthread_cond_broadcast(&device->changed);
	while (device->state != CEPH_CLOSED && ceph_wait(device, &device->changed, deadline_ns))
		continue;

	bool is_abandoned = device->is_abandoned = device->state != CEPH_CLOSED;

	if (device->connection)
		device->connection->overdue_count++;
	pthread_mutex_unlock(&device->lock);
	if (is_abandoned)
		on_exit(skip_destructors, NULL); /* now, so that it comes before them all */
	else
		free_device(device);
}

static void destroy(void *device)
{
	release(device, ceph_is_stalled(device) ? 0 : CEPH_STALLED_NS);
}

/* Returns -EINPROGRESS if the keeper is still at it after a moment. */
static int poll_opening(struct ceph_device *device)
{
	CORE_LOCK_SCOPE(&device->lock);

	if (device->state == CEPH_OPENING)
		ceph_wait(device, &device->changed, core_clock() + POLL_NS);
	if (device->state == CEPH_CLOSED)
		return core_fail(device->error, "%s", device->cause);
	return device->state == CEPH_OPEN ? 0 : -EINPROGRESS;
}

static int await_opening(struct ceph_device *device, const struct bdev_rbd_options *options)
{
	uint64_t deadline_ns = options->waits_for_cluster ? UINT64_MAX : core_clock() + OPEN_NS;
	int rc;

	while ((rc = poll_opening(device)) == -EINPROGRESS) {
		if (options->stopping && options->stopping())
			return core_fail(-ECANCELED, "%s: gave up waiting for its cluster",
					 device->uri);
		if (core_clock() > deadline_ns)
			return core_fail(-ETIMEDOUT,
					 "%s: its cluster has not answered for %llu s; see ceph "
					 "status, and check the monitors' addresses",
					 device->uri, OPEN_NS / CORE_SEC);
	}
	return rc;
}

/* ---- The bdev ---- */

/* Guests' inflight areas and state files keep these digests, so their recipe must not change. */
static struct bdev_image_id make_image_id(const struct ceph_device *device)
{
	struct bdev_image_id id;
	char snapshot[32];
	uuid_t digest;

	uuid_generate_sha1(digest, (uuid_t){ 0 }, device->uri, strlen(device->uri));
	memcpy(&id.path, digest, sizeof id.path);
	snprintf(snapshot, sizeof(snapshot), "%" PRIu64, device->snapshot_id);
	uuid_generate_sha1(digest, device->identity, snapshot, strlen(snapshot));
	memcpy(&id.identity, digest, sizeof id.identity);
	id.path |= 1;
	id.identity |= 1;
	return id;
}

static int publish(struct ceph_device *device, const struct bdev_rbd_options *options)
{
	struct bdev_definition definition = {
		.module = &ceph_module,
		.device = device,
		.info = { .name = device->name,
			  .size = device->size,
			  .block_size = device->block_size,
			  .discard_granularity = DISCARD_GRANULARITY,
			  .numa_node = -1,
			  .read_only = device->read_only },
		.limits = { .max_transfer = MAX_TRANSFER,
			    .max_discard = RANGE_OBJECTS * device->object_size,
			    .max_zeroes = RANGE_OBJECTS * device->object_size,
			    .native_fua = true },
		.monitor = &device->monitor,
		.image_id = make_image_id(device),
		.reopen = options->reopen,
		.was_fenced = device->has_mark,
	};

	uuid_copy(definition.info.uuid, options->uuid);
	return bdev_register(&definition);
}

static int start_keeper(struct ceph_device *device)
{
	CORE_LOCK_SCOPE(&devices_lock);
	pthread_t keeper;
	int rc = core_thread_start(&keeper, "rbd-keeper", run_keeper, device);

	if (rc < 0)
		return rc;
	pthread_detach(keeper);
	LIST_INSERT_HEAD(&devices, device, link);
	return 0;
}

int ceph_device_create(struct ceph_connection *connection, const struct bdev_rbd_options *options,
		       const char *id)
{
	struct ceph_device *device = malloc(sizeof *device);
	int rc;

	if (!device) {
		ceph_connection_put(connection);
		return core_fail(-ENOMEM, "bdev %s: out of memory", options->name);
	}
	*device = (struct ceph_device){
		.address = options->address,
		.block_size = options->block_size ?: BDEV_SECTOR_SIZE,
		.read_only = options->read_only || options->address.snapshot[0],
		.allow_shared = options->allow_shared,
		.predecessor = options->predecessor,
		.awaits_predecessor = options->predecessor != 0,
		.is_retry = options->is_retry,
		.is_view = id != NULL,
		.connection = connection,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.sole_lock = PTHREAD_MUTEX_INITIALIZER,
		.may_submit = PTHREAD_COND_INITIALIZER,
		.changed = PTHREAD_COND_INITIALIZER,
		.in_flight = TAILQ_HEAD_INITIALIZER(device->in_flight),
	};
	snprintf(device->name, sizeof(device->name), "%s", options->name);
	snprintf(device->id, sizeof(device->id), "%s", id ?: "");
	bdev_rbd_format(&device->address, device->uri);
	sem_init(&device->has_incoming, 0, 0);
	if ((rc = start_keeper(device)) < 0) {
		ceph_connection_put(connection);
		free_device(device);
	} else if ((rc = await_opening(device, options)) < 0) {
		release(device, 0);
	} else if ((rc = publish(device, options)) < 0) {
		destroy(device);
	}
	return rc;
}

int bdev_rbd_create(const struct bdev_rbd_cluster *cluster, const struct bdev_rbd_options *options)
{
	struct ceph_connection *connection;
	int rc = ceph_connection_find(cluster, &connection);

	return rc < 0 ? rc : ceph_device_create(connection, options, NULL);
}

bool ceph_snapshot_is_open(const struct ceph_device *device, const char *name)
{
	CORE_LOCK_SCOPE(&devices_lock);
	const struct ceph_device *other;

	LIST_FOREACH(other, &devices, link)
		if (uuid_compare(other->identity, device->identity) == 0 &&
		    strcmp(other->address.snapshot, name) == 0)
			return true;
	return false;
}

/* ---- Resizing ---- */

int ceph_take_up_size(struct bdev *bdev, struct ceph_device *device)
{
	struct bdev_info info;
	int rc = measure(device);

	bdev_get_info(bdev, &info);
	if (rc == 0 && device->size != info.size)
		bdev_resize(bdev, device->size);
	return rc;
}

static int ignore_progress(uint64_t done, uint64_t total, void *arg)
{
	return 0;
}

static int resize(struct bdev *bdev, void *context, void *arg)
{
	struct ceph_device *device = context;
	uint64_t size = *(const uint64_t *)arg;
	int rc = ceph_check_usable(device) ?: ceph_take_up_size(bdev, device);

	if (rc < 0 || size == 0)
		return rc;
	if (device->read_only)
		return core_fail(-EROFS, "%s: it is served read-only; run rbd resize", device->uri);
	if (size < device->size)
		return core_fail(-EINVAL,
				 "%s: it has %" PRIu64 " bytes, and shrinking would lose data; "
				 "give more",
				 device->uri, (uint64_t)device->size);
	if ((rc = ceph.rbd_resize2(device->image, size, false, ignore_progress, NULL)) < 0)
		return ceph_fail(device, rc, "grow it");
	return ceph_take_up_size(bdev, device);
}

int bdev_rbd_resize(const char *name, uint64_t size)
{
	return bdev_control(name, &ceph_module, resize, &size);
}

static void list_marks(void *context, void (*add)(void *arg, const char *mark), void *arg)
{
	const struct ceph_device *device = context;
	char identity[UUID_STR_LEN], mark[80];

	uuid_unparse_lower(device->identity, identity);
	snprintf(mark, sizeof(mark), "rbd %s %lx", identity, device->snapshot_id);
	add(arg, mark);
}

const struct bdev_module ceph_module = {
	.name = "rbd",
	.product = "Ceph Rbd Disk",
	.is_device = true,
	.submit = ceph_submit,
	.commit = ceph_commit,
	.check = ceph_check,
	.get_extent = ceph_get_extent,
	.list_marks = list_marks,
	.snapshots = &ceph_snapshot_ops,
	.exclude = ceph_writers_exclude,
	.open_channel = ceph_channel_open,
	.close_channel = ceph_channel_close,
	.destroy = destroy,
};
