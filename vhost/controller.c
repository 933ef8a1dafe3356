/* The controllers of the process: the sockets that offer disks. */
#include "vhost/controller.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "vhost/adopted.h"
#include "vhost/balancer.h"
#include "vhost/notify.h"

/* How long a deletion waits for a front end that has hung up to drain. */
#define DRAIN_GRACE_SECONDS 2
/* What SPDK reports until coalescing is set. */
#define DEFAULT_IOPS_THRESHOLD 60000

pthread_mutex_t vhost_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t vhost_controller_changed = PTHREAD_COND_INITIALIZER;

struct vhost_controllers vhost_controllers = TAILQ_HEAD_INITIALIZER(vhost_controllers);

static unsigned controller_count;
static bool started;

/* By name or by socket path, whichever is not NULL. The caller holds the lock. */
static struct vhost_controller *find(const char *name, const char *path)
{
	struct vhost_controller *controller;

	TAILQ_FOREACH(controller, &vhost_controllers, link)
		if ((name && strcmp(controller->info.name, name) == 0) ||
		    (path && strcmp(controller->info.socket_path, path) == 0))
			break;
	return controller;
}

static void *connected(const char *path, int socket, int vid)
{
	CORE_LOCK_SCOPE(&vhost_lock);
	struct vhost_controller *controller = find(NULL, path);

	if (controller && controller->state != VHOST_CLOSING &&
	    !vhost_store_awaits(controller->info.name))
		return vhost_session_start(controller, socket, vid);
	if (controller)
		vhost_drop_log_write(
			&controller->drops, controller->info.name, VHOST_REFUSED,
			controller->state == VHOST_CLOSING
				? "the disk is being removed, or the server is stopping"
				: "another front end has the disk");
	core_close(&socket);
	return NULL;
}

static void dropped(const char *path, const char *what, const char *why)
{
	CORE_LOCK_SCOPE(&vhost_lock);
	struct vhost_controller *controller = find(NULL, path);

	if (controller)
		vhost_drop_log_write(&controller->drops, controller->info.name, what, why);
}

static void bdev_changed(struct bdev_listener *listener, const char *name, enum bdev_event event)
{
	CORE_LOCK_SCOPE(&vhost_lock);
	struct vhost_controller *controller;

	TAILQ_FOREACH(controller, &vhost_controllers, link)
		if (event != BDEV_EVENT_ADDED && event != BDEV_EVENT_DELETED)
			vhost_sessions_refresh(controller);
}

static struct bdev_listener listener = { .notify = bdev_changed };

const struct vhost_transport_ops vhost_connection_ops = {
	.connected = connected,
	.begins = vhost_store_begin_message,
	.received = vhost_session_receive,
	.disconnected = vhost_session_disconnect,
	.dropped = dropped,
};

int vhost_start(void)
{
	int rc;

	if ((rc = vhost_transport_start(&vhost_connection_ops)) < 0 ||
	    (rc = vhost_notify_start()) < 0 || (rc = vhost_balancer_start()) < 0)
		return rc;
	bdev_listener_add(&listener);
	started = true;
	return 0;
}

static int choose_cores(const struct vhost_controller_options *options, cpu_set_t *cores)
{
	char text[CORE_CPUSET_TEXT_MAX];
	cpu_set_t all;

	CPU_ZERO(&all);
	for (unsigned i = 0; i < core_reactor_count(); i++)
		CPU_SET(core_reactor_cpu(core_reactor_at(i)), &all);
	CPU_AND(cores, &all, options->cpumask ?: &all);
	if (options->cpumask && (!CPU_COUNT(cores) || !CPU_EQUAL(cores, options->cpumask)))
		return core_fail(
			-EINVAL,
			"disk %s: its cpumask has a core with no reactor; choose from 0x%s, or "
			"widen -m",
			options->name, core_cpuset_format(&all, text));
	return 0;
}

static int describe(struct vhost_controller *controller,
		    const struct vhost_controller_options *options)
{
	struct vhost_controller_info *info = &controller->info;
	struct bdev_info bdev = { .name = "" };

	if (!options->name[0] || strlen(options->name) > VHOST_NAME_MAX)
		return core_fail(-EINVAL, "disk '%.40s': give a name of 1 to %d bytes",
				 options->name, VHOST_NAME_MAX);
	if (strlen(options->socket_path) > VHOST_PATH_MAX)
		return core_socket_claim(options->socket_path); /* which says why not */
	if (options->serial && strlen(options->serial) > VHOST_SERIAL_MAX)
		return core_fail(-EINVAL,
				 "disk %s: the serial number is too long; give at most %d bytes",
				 options->name, VHOST_SERIAL_MAX);
	if (options->bdev)
		bdev_get_info(options->bdev, &bdev);
	snprintf(info->name, sizeof info->name, "%s", options->name);
	snprintf(info->socket_path, sizeof info->socket_path, "%s", options->socket_path);
	snprintf(info->serial, sizeof info->serial, "%.*s", VHOST_SERIAL_MAX,
		 options->serial ?: bdev.name);
	info->read_only = options->read_only;
	info->copy = options->copy;
	info->emulate_512 = options->emulate_512;
	return choose_cores(options, &info->cpumask);
}

int vhost_controller_check(const struct vhost_controller_options *options)
{
	return describe(&(struct vhost_controller){ 0 }, options)
		       ?: core_socket_check(options->socket_path);
}

static int add(struct vhost_controller *controller)
{
	const struct vhost_controller_info *info = &controller->info;
	CORE_LOCK_SCOPE(&vhost_lock);

	if (find(info->name, info->socket_path))
		return core_fail(-EEXIST, "disk %s exists already; choose another name",
				 info->name);
	if (controller_count == VHOST_MAX_CONTROLLERS)
		return core_fail(-ENOSPC,
				 "disk %s: a server has at most %d disks; start another server",
				 info->name, VHOST_MAX_CONTROLLERS);
	TAILQ_INSERT_TAIL(&vhost_controllers, controller, link);
	controller_count++;
	return 0;
}

static void destroy(struct vhost_controller *controller)
{
	bdev_handle_close(controller->handle);
	free(controller);
}

static void remove_and_destroy(struct vhost_controller *controller)
{
	pthread_mutex_lock(&vhost_lock);
	TAILQ_REMOVE(&vhost_controllers, controller, link);
	controller_count--;
	pthread_mutex_unlock(&vhost_lock);
	destroy(controller);
}

int vhost_controller_create(const struct vhost_controller_options *options)
{
	struct vhost_controller *controller = calloc(1, sizeof *controller);
	int rc;

	if (!controller)
		return core_fail(-ENOMEM, "disk %s: out of memory", options->name);
	TAILQ_INIT(&controller->sessions);
	controller->guest_changed = options->guest_changed;
	controller->last_image =
		(struct vhost_last_image){ options->last_image, options->image_changed };
	controller->poll_mode = options->poll_mode;
	controller->coalescing =
		(struct vhost_coalescing){ .iops_threshold = DEFAULT_IOPS_THRESHOLD };
	if ((rc = describe(controller, options)) < 0 ||
	    (rc = bdev_handle_open_export(options->bdev, "disk", options->name,
					  &controller->handle)) < 0 ||
	    (rc = add(controller)) < 0) {
		destroy(controller);
		return rc;
	}
	if ((rc = vhost_transport_listen(options->socket_path, options->access)) < 0) {
		remove_and_destroy(controller);
		return rc;
	}
	vhost_store_resume(controller);

	CORE_LOCK_SCOPE(&vhost_lock);
	controller->state = VHOST_OPEN;
	return 0;
}

struct vhost_controller *vhost_controller_find(const char *name)
{
	struct vhost_controller *controller = find(name, NULL);

	if (controller && controller->state == VHOST_OPEN)
		return controller;
	core_error_set("disk %s does not exist; `ferrulectl list` shows those that do", name);
	return NULL;
}

int vhost_coalescing_check(const char *name, struct vhost_coalescing coalescing)
{
	if (coalescing.delay_base_us > VHOST_COALESCING_MAX_US)
		return core_fail(-EINVAL,
				 "disk %s: delay_base_us is over a second; give at most %d", name,
				 VHOST_COALESCING_MAX_US);
	if (coalescing.delay_base_us && coalescing.iops_threshold < VHOST_COALESCING_MIN_IOPS)
		return core_fail(-EINVAL,
				 "disk %s: iops_threshold is too low to measure; give at least %d",
				 name, VHOST_COALESCING_MIN_IOPS);
	return 0;
}

int vhost_controller_set_coalescing(const char *name, struct vhost_coalescing coalescing)
{
	CORE_LOCK_SCOPE(&vhost_lock);
	struct vhost_controller *controller = vhost_controller_find(name);

	if (!controller)
		return -ENODEV;
	if (vhost_coalescing_check(name, coalescing) < 0)
		return -EINVAL;
	controller->coalescing = coalescing;
	return 0;
}

int vhost_controller_set_poll_mode(const char *name, enum core_poll_mode mode)
{
	pthread_mutex_lock(&vhost_lock);

	struct vhost_controller *controller = vhost_controller_find(name);

	if (controller)
		controller->poll_mode = mode;
	pthread_mutex_unlock(&vhost_lock);
	core_poll_modes_refresh();
	return controller ? 0 : -ENODEV;
}

int vhost_controller_accept_image(const char *name)
{
	CORE_LOCK_SCOPE(&vhost_lock);
	struct vhost_controller *controller = vhost_controller_find(name);

	if (!controller)
		return -ENODEV;
	if (!vhost_sessions_accept_image(controller))
		return core_fail(-EINVAL, "disk %s: no guest waits for its image; connect it first",
				 name);
	return 0;
}

/* A guest reads the block size and whether it may write only when it starts. */
static int check_guest_can_follow(struct vhost_controller *controller, struct bdev *bdev)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *present = bdev_handle_get_bdev(controller->handle);
	const struct vhost_controller_info *disk = &controller->info;
	struct bdev_info from, to;

	if (!present || TAILQ_EMPTY(&controller->sessions))
		return 0;
	bdev_get_info(present, &from);
	bdev_get_info(bdev, &to);
	if (!disk->emulate_512 && from.block_size != to.block_size)
		return core_fail(
			-EBUSY,
			"disk %s: its guest uses blocks of %u bytes, and bdev %s has blocks "
			"of %u; unplug the disk there first",
			disk->name, from.block_size, to.name, to.block_size);
	if (!disk->read_only && !from.read_only && to.read_only)
		return core_fail(
			-EBUSY,
			"disk %s: its guest may write, and bdev %s is read-only; unplug the "
			"disk there first",
			disk->name, to.name);
	return 0;
}

static int begin_switch(const char *name, struct bdev *bdev, struct vhost_controller **switching)
{
	CORE_LOCK_SCOPE(&vhost_lock);
	struct vhost_controller *controller;

	while ((controller = *switching = vhost_controller_find(name)) && controller->switching)
		pthread_cond_wait(&vhost_controller_changed, &vhost_lock);

	int rc = controller ? check_guest_can_follow(controller, bdev) : -ENODEV;

	if (rc == 0)
		controller->switching = true;
	return rc;
}

static int finish_switch(struct vhost_controller *controller, struct bdev *bdev)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *present = bdev_handle_get_bdev(controller->handle);
	int rc = 0;

	if (bdev != present)
		rc = bdev_handle_set_bdev(controller->handle, bdev, VHOST_SWITCH_TIMEOUT_NS);

	CORE_LOCK_SCOPE(&vhost_lock);
	if (!bdev)
		controller->last_image.id = (struct bdev_image_id){ 0 };
	controller->switching = false;
	vhost_sessions_refresh(controller);
	pthread_cond_broadcast(&vhost_controller_changed);
	return rc;
}

int vhost_controller_set_bdev(const char *name, struct bdev *bdev)
{
	struct vhost_controller *controller;
	int rc = begin_switch(name, bdev, &controller);

	return rc < 0 ? rc : finish_switch(controller, bdev);
}

static bool is_unused(const struct vhost_controller *controller)
{
	return TAILQ_EMPTY(&controller->sessions) && !controller->switching;
}

/* Finds a controller, once it has no session. The caller holds the lock. */
static int find_unused(const char *name, struct vhost_controller **found)
{
	struct timespec deadline;

	clock_gettime(CLOCK_REALTIME, &deadline);
	deadline.tv_sec += DRAIN_GRACE_SECONDS;
	for (;;) {
		struct vhost_controller *controller = *found = vhost_controller_find(name);

		if (!controller)
			return -ENODEV;
		if (is_unused(controller))
			return 0;
		if (vhost_sessions_are_live(controller))
			return core_fail(-EBUSY,
					 "disk %s has a guest connected; unplug it there first",
					 name);
		if (pthread_cond_timedwait(&vhost_controller_changed, &vhost_lock, &deadline) != 0)
			return core_fail(
				-EBUSY,
				"disk %s: its storage still holds requests of the last guest; try "
				"again when they end",
				name);
	}
}

int vhost_controller_release_bdev(const char *name)
{
	struct vhost_controller *controller;

	pthread_mutex_lock(&vhost_lock);

	int rc = find_unused(name, &controller);

	if (rc == 0)
		controller->switching = true;
	pthread_mutex_unlock(&vhost_lock);
	return rc < 0 ? rc : finish_switch(controller, NULL);
}

/* Stops the controller from taking connections. */
static int begin_closing(const char *name, struct vhost_controller **closing)
{
	CORE_LOCK_SCOPE(&vhost_lock);
	int rc = find_unused(name, closing);

	if (rc == 0)
		(*closing)->state = VHOST_CLOSING;
	return rc;
}

static void finish_closing(struct vhost_controller *controller)
{
	vhost_transport_unlisten(controller->info.socket_path);
	remove_and_destroy(controller);
}

int vhost_controller_delete(const char *name)
{
	struct vhost_controller *controller;
	int rc = begin_closing(name, &controller);

	if (rc == 0)
		finish_closing(controller);
	return rc;
}

int vhost_controller_abort(const char *name)
{
	pthread_mutex_lock(&vhost_lock);

	struct vhost_controller *controller = vhost_controller_find(name);

	if (controller) {
		controller->state = VHOST_CLOSING;
		vhost_sessions_end(controller);
		while (!is_unused(controller))
			pthread_cond_wait(&vhost_controller_changed, &vhost_lock);
	}
	pthread_mutex_unlock(&vhost_lock);
	if (controller)
		finish_closing(controller);
	return controller ? 0 : -ENODEV;
}

static void end_all_sessions(void (*end)(struct vhost_controller *controller))
{
	CORE_LOCK_SCOPE(&vhost_lock);
	struct vhost_controller *controller;

	TAILQ_FOREACH(controller, &vhost_controllers, link) {
		controller->state = VHOST_CLOSING;
		end(controller);
	}
	TAILQ_FOREACH(controller, &vhost_controllers, link)
		while (!is_unused(controller))
			pthread_cond_wait(&vhost_controller_changed, &vhost_lock);
}

void vhost_stop(void)
{
	if (!started)
		return;
	started = false;
	vhost_balancer_stop();
	bdev_listener_remove(&listener);
	/* For good: what a front end sends from now on is for the next server to read. */
	if (vhost_store_is_on()) {
		vhost_transport_pause();
		vhost_adopted_pause();
	}
	end_all_sessions(vhost_store_is_on() ? vhost_sessions_leave_in_store : vhost_sessions_end);
	while (!TAILQ_EMPTY(&vhost_controllers))
		finish_closing(TAILQ_FIRST(&vhost_controllers));
	if (!vhost_store_is_on())
		vhost_adopted_stop();
	vhost_notify_stop();
}

int vhost_controller_list(struct vhost_controller_info **created)
{
	struct vhost_controller_info *list = *created =
		malloc(VHOST_MAX_CONTROLLERS * sizeof *list);

	if (!list)
		return core_fail(-ENOMEM, "out of memory");

	CORE_LOCK_SCOPE(&vhost_lock);
	struct vhost_controller *controller;
	int count = 0;

	TAILQ_FOREACH(controller, &vhost_controllers, link) {
		CORE_CLEANUP(bdev_put_at)
		struct bdev *bdev = bdev_handle_get_bdev(controller->handle);
		struct bdev_info info;

		if (controller->state != VHOST_OPEN)
			continue;
		list[count] = controller->info;
		if (bdev) {
			bdev_get_info(bdev, &info);
			snprintf(list[count].bdev_name, sizeof list->bdev_name, "%s", info.name);
		}
		list[count].coalescing = controller->coalescing;
		list[count].poll_mode = controller->poll_mode;
		list[count].queue_moves = controller->queue_moves;
		list[count].bdev_present = bdev && !info.deleted;
		list[count].connected = vhost_sessions_get_info(controller, &list[count].session);
		count++;
	}
	return count;
}
