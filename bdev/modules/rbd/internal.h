/*
 * Any call of librbd may sleep, for as long as its cluster is down. So reactors make none, and each
 * image has two threads: the *submitter* passes requests on, and the *keeper* opens the image,
 * watches it and closes it. Nobody waits for a keeper without a limit.
 */
#pragma once

#include <limits.h>
#include <rbd/librbd.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "bdev/module.h"
#include "bdev/modules/rbd/rbd.h"
#include "core/library.h"

/* clang-format off */
#define CEPH_FUNCTIONS(X)                                                                          \
	X(rados_blocklist_add) X(rados_break_lock) X(rados_cluster_fsid) X(rados_conf_read_file)   \
	X(rados_conf_set) X(rados_connect) X(rados_create) X(rados_get_instance_id)                \
	X(rados_getxattr) X(rados_ioctx_create) X(rados_ioctx_destroy) X(rados_ioctx_get_id)       \
	X(rados_ioctx_set_namespace) X(rados_list_lockers) X(rados_lock_shared) X(rados_read)      \
	X(rados_rmxattr) X(rados_setxattr) X(rados_shutdown) X(rados_unlock)                       \
	X(rados_wait_for_latest_osdmap) X(rbd_aio_create_completion) X(rbd_aio_discard)            \
	X(rbd_aio_get_return_value) X(rbd_aio_readv) X(rbd_aio_release) X(rbd_aio_write_zeroes)    \
	X(rbd_aio_writev) X(rbd_close) X(rbd_config_image_list) X(rbd_config_image_list_cleanup)   \
	X(rbd_diff_iterate2) X(rbd_get_size) X(rbd_get_stripe_count) X(rbd_lock_release)           \
	X(rbd_open_by_id) X(rbd_open_by_id_read_only) X(rbd_resize2) X(rbd_snap_create)            \
	X(rbd_snap_get_id) X(rbd_snap_get_timestamp) X(rbd_snap_list) X(rbd_snap_list_end)         \
	X(rbd_snap_remove) X(rbd_snap_rollback) X(rbd_stat) X(rbd_update_unwatch)                  \
	X(rbd_update_watch) X(rbd_watchers_list) X(rbd_watchers_list_cleanup)
/* clang-format on */
CORE_LIBRARY_DECLARE(ceph, CEPH_FUNCTIONS);

#define CEPH_BLOCKLISTED (-ESHUTDOWN) /* what the cluster answers to a client that is */
#define CEPH_STALLED_NS (3 * CORE_SEC)
#define CEPH_ID_SIZE 64
#define CEPH_ADDRESS_SIZE 128

/* ---- connection.c ---- */

struct ceph_connection {
	/* Held while connecting or blocklisting, which take as long as the monitors like. */
	pthread_mutex_t lock;
	rados_t rados; /* NULL until it has connected */
	char last_fenced[CEPH_ADDRESS_SIZE];
	uint64_t last_fenced_ns;

	/* It stays set, although the cluster's entry expires. No new image uses the connection. */
	atomic_bool is_blocklisted;
	atomic_uint overdue_count; /* of keepers that nobody waits for any more */

	cpu_set_t cores;
	char *description; /* the fields of a struct bdev_rbd_cluster, as an argz vector */
	size_t description_size;
	unsigned references; /* under the list's lock */
	LIST_ENTRY(ceph_connection) link;
};

/* These two never wait. The first gives a reference. */
int ceph_connection_find(const struct bdev_rbd_cluster *cluster, struct ceph_connection **found);
struct ceph_connection *ceph_connection_get(struct ceph_connection *connection);
void ceph_connection_put(struct ceph_connection *connection);
/* Does nothing if it is connected. The library's threads get the caller's cores. */
int ceph_connection_connect(struct ceph_connection *connection);
/* Returns once nothing from that client can land after what this one sends next. */
int ceph_connection_fence(struct ceph_connection *connection, char *address, uint32_t seconds);
/* Refuses an image or pool whose own configuration undoes what connections insist on. */
int ceph_check_overrides(rbd_image_t image, const char *uri);

/* ---- cookie.c ---- */

#define CEPH_COOKIE_SIZE 192
/* The last word in the cookie of a second record, which keeps even `shared` writers out. */
#define CEPH_SOLE "sole"

/* A server's process. */
struct ceph_writer {
	char boot[UUID_STR_LEN];
	char host[HOST_NAME_MAX + 1];
	uint64_t namespace; /* of `pid` */
	int pid;
	uint64_t started;
	bool is_sole;
};

int ceph_writer_get_self(struct ceph_writer *self);
/* No two are alike. */
void ceph_cookie_make(const struct ceph_writer *self, char cookie[CEPH_COOKIE_SIZE]);
/* All is zero for a cookie of another format. */
struct ceph_writer ceph_cookie_read(const char *cookie);
bool ceph_writer_shares_boot(const struct ceph_writer *writer, const struct ceph_writer *self);
bool ceph_writer_shares_host(const struct ceph_writer *writer, const struct ceph_writer *self);
/* Whether its pid means the same here. Only of such a one is it known if it has died. */
bool ceph_writer_is_visible(const struct ceph_writer *writer, const struct ceph_writer *self);
bool ceph_writer_has_died(const struct ceph_writer *writer, const struct ceph_writer *self);

/* ---- device.c ---- */

struct ceph_device {
	/* Fixed once it is open. */
	char name[BDEV_NAME_MAX + 1];
	char uri[BDEV_RBD_URI_SIZE];
	struct bdev_rbd_address address;
	uint32_t block_size;
	bool read_only;
	bool allow_shared;
	bool is_retry;
	uint64_t predecessor;
	bool is_view; /* of another bdev's snapshot: it goes by `id`, and not by name */
	struct ceph_connection *connection; /* NULL again once the image is closed */
	rados_ioctx_t pool;
	rbd_image_t image;
	char id[CEPH_ID_SIZE];
	uint64_t snapshot_id;
	uint64_t object_size;
	uuid_t identity; /* a digest of the cluster, the pool and `id` */
	struct ceph_writer self;
	char cookie[CEPH_COOKIE_SIZE]; /* of its record as a writer; empty if it has none */
	char header[sizeof("rbd_header.") + CEPH_ID_SIZE]; /* the object that has the records */

	/* Another host has fenced an earlier server of this boot, and left a *mark* to say so. */
	bool has_mark;		    /* the keeper's, once it is open */
	atomic_bool mark_is_heeded; /* a guest has been let in since */

	/* While anything excludes other writers, a second record says so. */
	atomic_uint exclusions;
	pthread_mutex_t sole_lock; /* held across the library */
	bool has_sole_record;

	_Atomic uint64_t size;
	struct bdev_monitor monitor;
	struct core_ratelimit log_limit;

	/* Reactors push requests here, newest first. */
	_Atomic(struct bdev_io *) incoming;
	sem_t has_incoming;
	pthread_t submitter;
	bool awaits_predecessor; /* the submitter's: it sends no change until that has left */

	/* The rest is under this lock, which no reactor takes and nobody holds across librbd. */
	pthread_mutex_t lock;
	pthread_cond_t may_submit;
	TAILQ_HEAD(, ceph_request) in_flight; /* oldest first */
	uint64_t in_flight_bytes;
	unsigned pause_count;
	uint64_t pause_end_ns;

	pthread_cond_t changed;
	enum { CEPH_OPENING, CEPH_OPEN, CEPH_CLOSED } state;
	int error; /* why it did not open */
	char cause[1024];
	bool must_close;
	bool is_abandoned; /* so the keeper frees it */
	bool must_look;
	uint64_t look_start_ns; /* 0: the keeper is not looking */

	LIST_ENTRY(ceph_device) link; /* under the list's lock */
};

extern const struct bdev_module ceph_module;

/* Takes over the reference. With `id`, it makes a view. */
int ceph_device_create(struct ceph_connection *connection, const struct bdev_rbd_options *options,
		       const char *id);
/* Whether a bdev shows this snapshot of the device's image. */
bool ceph_snapshot_is_open(const struct ceph_device *device, const char *name);
/* Inside bdev_control(). */
int ceph_take_up_size(struct bdev *bdev, struct ceph_device *device);
/* Explains a failure of the library's, in trying to do `action`. */
int ceph_fail(struct ceph_device *device, int rc, const char *action);
/* Under the device's lock. Returns false once the deadline has passed. */
bool ceph_wait(struct ceph_device *device, pthread_cond_t *condition, uint64_t deadline_ns);

/* ---- io.c ---- */

int ceph_submitter_start(struct ceph_device *device);
void ceph_submitter_stop(struct ceph_device *device);
/* Holds new requests back until it is resumed, or at most until `end_ns`. Pauses may overlap. */
void ceph_submitter_pause(struct ceph_device *device, uint64_t end_ns);
void ceph_submitter_resume(struct ceph_device *device);
/* Under the device's lock: when the oldest request in flight was sent, or 0. */
uint64_t ceph_oldest_request_ns(const struct ceph_device *device);
int ceph_channel_open(void *device, struct core_reactor *reactor, void **channel);
void ceph_channel_close(void *device, void *channel);
void ceph_submit(void *channel, struct bdev_io *io);
void ceph_commit(void *channel);

/* ---- writers.c ---- */

/* Records the device as a writer, fences those that are dead, and refuses any that lives. */
int ceph_writers_join(struct ceph_device *device);
/* Waits for the predecessor to leave, and fences one that does not. */
int ceph_writers_succeed(struct ceph_device *device);
void ceph_writers_leave(struct ceph_device *device);
/* Fences any that has died on this host. CEPH_BLOCKLISTED if the device's own record is gone. */
int ceph_writers_review(struct ceph_device *device);
/* Keeps others out, as the module's `exclude` does, while `work` runs. */
int ceph_writers_run_alone(struct ceph_device *device,
			   int (*work)(struct ceph_device *, const char *), const char *arg);
int ceph_writers_exclude(void *device, bool on);

/* ---- watch.c ---- */

/* Finds the id of the image that now has the device's name. */
int ceph_look_up(struct ceph_device *device, char id[CEPH_ID_SIZE]);
/* The keeper's work from when the image is open until it must close. */
void ceph_watch(struct ceph_device *device);
/* Has the keeper look soon. The library calls it when the image's header has changed. */
void ceph_wake_keeper(void *device);
void ceph_check(void *device);
bool ceph_is_stalled(struct ceph_device *device);
/* Fails if the device is stalled or fenced, so that a call need not find that out by hanging. */
int ceph_check_usable(struct ceph_device *device);
void ceph_note_blocklisted(struct ceph_device *device);

static inline bool ceph_is_fenced(const struct ceph_device *device)
{
	return device->connection->is_blocklisted;
}

/* ---- extent.c and snapshot.c ---- */

int ceph_get_extent(void *device, const char *since, uint64_t offset, struct bdev_extent *extent);
extern const struct bdev_snapshot_ops ceph_snapshot_ops;
