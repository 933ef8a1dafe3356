/* Named NVMe controllers: attaching, resetting and detaching them and their paths. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "bdev/modules/nvme/internal.h"

#define NAME_ROOM (BDEV_NAME_MAX - 11) /* leaves room for "n" and any namespace id */
#define WAIT_STEP_NS (20 * CORE_MSEC)

pthread_mutex_t bdev_nvme_lock = PTHREAD_MUTEX_INITIALIZER;
struct bdev_nvme_ctrlr_list bdev_nvme_controllers = TAILQ_HEAD_INITIALIZER(bdev_nvme_controllers);
static struct nvme_policy chosen_policy;
static const struct nvme_policy *policy = &nvme_default_policy;

void bdev_nvme_get_policy(struct nvme_policy *copy)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);

	*copy = *policy;
}

int bdev_nvme_set_policy(const struct nvme_policy *wanted)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	int rc = nvme_policy_check(wanted);

	if (rc < 0)
		return rc;
	if (!TAILQ_EMPTY(&bdev_nvme_controllers))
		return core_fail(-EPERM, "nvme: options cannot change while a controller is "
					 "attached; set them first");
	chosen_policy = *wanted;
	policy = &chosen_policy;
	return 0;
}

/* ---- Paths ---- */

static void hear(void *path, enum nvme_event event)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	struct bdev_nvme_ctrlr *controller;

	TAILQ_FOREACH(controller, &bdev_nvme_controllers, link) {
		BDEV_NVME_FOREACH_PATH(i, controller) {
			if (controller->paths[i] == path) {
				controller->stale = true;
				pthread_cond_signal(&controller->wake);
			}
		}
	}
}

static bool field_matches(const char *wanted, const char *actual)
{
	return !*wanted || strcasecmp(wanted, actual) == 0;
}

bool bdev_nvme_trid_matches(const struct nvme_transport_id *trid,
			    const struct nvme_transport_id *match)
{
	return field_matches(match->trtype, trid->trtype) &&
	       field_matches(match->adrfam, trid->adrfam) &&
	       field_matches(match->traddr, trid->traddr) &&
	       field_matches(match->trsvcid, trid->trsvcid) &&
	       field_matches(match->subnqn, trid->subnqn) &&
	       field_matches(match->hostaddr, trid->hostaddr) &&
	       field_matches(match->hostsvcid, trid->hostsvcid);
}

static void path_put(struct bdev_nvme_path *path)
{
	bool last;

	pthread_mutex_lock(&bdev_nvme_lock);
	last = --path->references == 0;
	pthread_mutex_unlock(&bdev_nvme_lock);
	if (last) {
		nvme_ctrlr_detach(path->ctrlr);
		free(path);
	}
}

/* Returns whether that has stopped it. */
static bool path_stop_using(struct bdev_nvme_path *path)
{
	bool last;

	pthread_mutex_lock(&bdev_nvme_lock);
	last = --path->users == 0;
	pthread_mutex_unlock(&bdev_nvme_lock);
	if (last)
		nvme_ctrlr_stop(path->ctrlr);
	return last;
}

/* A local drive can be opened only once, so the disks that each take a namespace share it. */
static struct bdev_nvme_path *path_share(const struct nvme_transport_id *trid)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	struct bdev_nvme_ctrlr *controller;

	TAILQ_FOREACH(controller, &bdev_nvme_controllers, link) {
		BDEV_NVME_FOREACH_PATH(i, controller) {
			struct bdev_nvme_path *path = controller->paths[i];

			if (controller->single && path->users && !*trid->subnqn &&
			    bdev_nvme_trid_matches(&path->trid, trid)) {
				path->users++;
				path->references++;
				return path;
			}
		}
	}
	return NULL;
}

static int path_await(const struct bdev_nvme_options *options, struct bdev_nvme_path *path)
{
	int rc;

	if (options->path.keep_trying) {
		nvme_ctrlr_wait(path->ctrlr, options->wait_ns);
		return 0;
	}
	while ((rc = nvme_ctrlr_wait(path->ctrlr, WAIT_STEP_NS)) == -EINPROGRESS) {
		if (options->stopping && options->stopping())
			return core_fail(
				-ECANCELED,
				"nvme controller %s: not attached, as the server is stopping",
				options->name);
	}
	return rc;
}

static int path_open(const struct bdev_nvme_options *options, struct bdev_nvme_path **opened)
{
	struct bdev_nvme_path *path = options->single ? path_share(&options->path.trid) : NULL;
	int rc;

	if (!path) {
		if (!(path = malloc(sizeof(*path))))
			return core_fail(-ENOMEM, "nvme %s: out of memory", options->name);
		*path = (struct bdev_nvme_path){ .trid = options->path.trid,
						 .users = 1,
						 .references = 1 };
		if ((rc = nvme_ctrlr_attach(&options->path, hear, path, &path->ctrlr)) < 0) {
			free(path);
			return rc;
		}
	}
	if ((rc = path_await(options, path)) < 0) {
		path_stop_using(path);
		path_put(path);
		return rc;
	}
	*opened = path;
	return 0;
}

/* ---- Controllers ---- */

struct bdev_nvme_ctrlr *bdev_nvme_find(const char *name)
{
	struct bdev_nvme_ctrlr *controller;

	TAILQ_FOREACH(controller, &bdev_nvme_controllers, link)
		if (strcmp(controller->name, name) == 0)
			return controller;
	core_error_set("nvme controller %s does not exist; `ferrulectl paths` shows those that do",
		       name);
	return NULL;
}

static struct bdev_nvme_ctrlr *controller_find(const char *name)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	struct bdev_nvme_ctrlr *controller = bdev_nvme_find(name);

	if (controller)
		controller->references++;
	return controller;
}

static int controller_find_or_create(const struct bdev_nvme_options *options,
				     struct bdev_nvme_ctrlr **found)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	struct bdev_nvme_ctrlr *controller = bdev_nvme_find(options->name);
	int rc;

	if (!controller) {
		if (!(controller = calloc(1, sizeof(*controller))))
			return core_fail(-ENOMEM, "nvme %s: out of memory", options->name);
		snprintf(controller->name, sizeof(controller->name), "%s", options->name);
		controller->single = options->single;
		controller->nsid = options->nsid;
		controller->mode = options->mode;
		controller->multipath = options->multipath;
		controller->no_failback =
			options->no_failback || options->mode == BDEV_NVME_FAILOVER;
		pthread_cond_init(&controller->wake, NULL);
		pthread_mutex_init(&controller->change_lock, NULL);
		TAILQ_INIT(&controller->disks);
		if ((rc = core_thread_start(&controller->thread, "nvme-bdevs", bdev_nvme_follow,
					    controller)) < 0) {
			free(controller);
			return rc;
		}
		TAILQ_INSERT_TAIL(&bdev_nvme_controllers, controller, link);
	}
	controller->references++;
	*found = controller;
	return 0;
}

/* A controller lasts while it has a path, or a call is at work on it. */
static void controller_put_at(struct bdev_nvme_ctrlr **reference)
{
	struct bdev_nvme_ctrlr *controller = *reference;
	bool gone;

	if (!controller)
		return;
	pthread_mutex_lock(&bdev_nvme_lock);
	gone = --controller->references == 0;
	BDEV_NVME_FOREACH_PATH(i, controller)
		gone = false;
	if (gone) {
		controller->gone = true;
		TAILQ_REMOVE(&bdev_nvme_controllers, controller, link);
		pthread_cond_signal(&controller->wake);
	}
	pthread_mutex_unlock(&bdev_nvme_lock);
	if (gone) {
		pthread_join(controller->thread, NULL);
		free(controller);
	}
}

/* Returns the index that the new path can have. */
static int check_new_path(struct bdev_nvme_ctrlr *controller,
			  const struct bdev_nvme_options *options)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	const struct nvme_transport_id *trid = &options->path.trid;

	if (controller->single != options->single ||
	    (options->nsid && options->nsid != controller->nsid))
		return core_fail(-EEXIST, "nvme controller %s exists; choose another name",
				 controller->name);
	BDEV_NVME_FOREACH_PATH(i, controller) {
		const struct bdev_nvme_path *path = controller->paths[i];

		if (options->mode == BDEV_NVME_DISABLE)
			return core_fail(-EALREADY,
					 "nvme controller %s exists, and multipath is disabled; "
					 "choose another name",
					 controller->name);
		if (strcmp(path->trid.subnqn, trid->subnqn) != 0 ||
		    strcmp(path->trid.hostnqn, trid->hostnqn) != 0)
			return core_fail(-EINVAL,
					 "nvme controller %s has another subnqn or hostnqn; "
					 "choose another name",
					 controller->name);
		if (bdev_nvme_trid_matches(&path->trid, trid) &&
		    strcmp(path->trid.hostaddr, trid->hostaddr) == 0)
			return core_fail(-EALREADY, "nvme controller %s already has this path",
					 controller->name);
	}
	if ((controller->mode == BDEV_NVME_MULTIPATH) != (options->mode == BDEV_NVME_MULTIPATH) ||
	    memcmp(&controller->multipath, &options->multipath, sizeof(options->multipath)) != 0)
		return core_fail(-EINVAL,
				 "nvme controller %s was attached with another multipath mode or "
				 "other multipath_opts; give all its paths the same",
				 controller->name);
	for (int i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		if (!controller->paths[i])
			return i;
	}
	return core_fail(-ENOSPC, "nvme controller %s has %d paths, which is the limit",
			 controller->name, BDEV_NVME_MAX_PATHS);
}

static void admit_path(struct bdev_nvme_ctrlr *controller, unsigned index)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);

	controller->claimed &= ~(1U << index);
}

/* A new path stays claimed, by the call that adds it, until it is admitted. */
static void set_path(struct bdev_nvme_ctrlr *controller, unsigned index,
		     struct bdev_nvme_path *path)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);

	controller->paths[index] = path;
	controller->ranks[index] = ++controller->last_rank;
	controller->settled &= ~(1U << index);
	controller->claimed |= 1U << index;
}

/* Under the change lock, once the path is no longer used. */
static void remove_path(struct bdev_nvme_ctrlr *controller, unsigned index)
{
	struct bdev_nvme_path *path = controller->paths[index];

	bdev_nvme_drop_routes(controller, index, true);
	set_path(controller, index, NULL);
	path_put(path);
}

static int add_path(struct bdev_nvme_ctrlr *controller, const struct bdev_nvme_options *options,
		    struct bdev_nvme_path *path)
{
	CORE_LOCK_SCOPE(&controller->change_lock);
	int index = check_new_path(controller, options), rc = index;

	if (index >= 0) {
		set_path(controller, index, path);
		rc = bdev_nvme_follow_path(controller, index);
		/* However quick the target was, its namespace may yet come. The thread says so. */
		if (rc == -ENOENT && options->path.keep_trying) {
			hear(path, NVME_EVENT_NAMESPACES);
			rc = 0;
		}
		if (rc == 0) {
			admit_path(controller, index);
			return 0;
		}
	}
	path_stop_using(path);
	if (index >= 0)
		remove_path(controller, index);
	else
		path_put(path);
	return rc;
}

/* Disks that each take a namespace of one drive attach in turn, or none would find a path to share.
 */
struct turn {
	const char *drive; /* NULL for a remote target */
	LIST_ENTRY(turn) link;
};

static LIST_HEAD(, turn) turns;
static pthread_cond_t turn_ended = PTHREAD_COND_INITIALIZER;

static void turn_take(struct turn *turn, const struct nvme_transport_id *trid)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);

	if (*trid->subnqn)
		return;
	for (struct turn *other = LIST_FIRST(&turns); other;) {
		bool is_ahead = strcmp(other->drive, trid->traddr) == 0;

		if (is_ahead)
			pthread_cond_wait(&turn_ended, &bdev_nvme_lock);
		other = is_ahead ? LIST_FIRST(&turns) : LIST_NEXT(other, link);
	}
	turn->drive = trid->traddr;
	LIST_INSERT_HEAD(&turns, turn, link);
}

static void turn_end(struct turn *turn)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);

	if (turn->drive)
		LIST_REMOVE(turn, link);
	pthread_cond_broadcast(&turn_ended);
}

int bdev_nvme_attach(const struct bdev_nvme_options *given)
{
	CORE_CLEANUP(controller_put_at) struct bdev_nvme_ctrlr *controller = NULL;
	struct bdev_nvme_options options = *given;
	CORE_CLEANUP(turn_end) struct turn turn = { 0 };
	struct bdev_nvme_path *path;
	int rc;

	if (!*options.name || strlen(options.name) > NAME_ROOM)
		return core_fail(-EINVAL, "nvme controller '%.40s': give a name of 1 to %d bytes",
				 options.name, NAME_ROOM);
	if (options.mode != BDEV_NVME_MULTIPATH)
		options.multipath = (struct bdev_nvme_multipath){ 0 };
	if ((rc = nvme_options_normalize(&options.path)) < 0)
		return rc;
	turn_take(&turn, &options.path.trid);
	/* Checked before connecting, and again after, as nothing is locked meanwhile. */
	if ((rc = controller_find_or_create(&options, &controller)) < 0 ||
	    (rc = check_new_path(controller, &options)) < 0 ||
	    (rc = path_open(&options, &path)) < 0)
		return rc;
	return add_path(controller, &options, path);
}

/* Returns a mask of the paths that this call is now the one to remove. */
static unsigned claim_paths(struct bdev_nvme_ctrlr *controller,
			    const struct nvme_transport_id *match, bool exact)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	unsigned claimed = 0;

	BDEV_NVME_FOREACH_PATH(i, controller) {
		const struct nvme_transport_id *trid = &controller->paths[i]->trid;

		if (!match || (bdev_nvme_trid_matches(trid, match) &&
			       (!exact || bdev_nvme_trid_matches(match, trid))))
			claimed |= 1U << i & ~controller->claimed;
	}
	controller->claimed |= claimed;
	return claimed;
}

static int detach(const char *name, const struct nvme_transport_id *match, bool exact)
{
	CORE_CLEANUP(controller_put_at) struct bdev_nvme_ctrlr *controller = controller_find(name);
	unsigned claimed = controller ? claim_paths(controller, match, exact) : 0, stopped = 0;

	if (!controller)
		return -ENODEV;
	if (!claimed)
		return core_fail(-ENXIO, "nvme controller %s has no such path", name);
	/* First, and unlocked: it ends the requests that a holder of the lock may be waiting for.
	 */
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		if (claimed & 1U << i && path_stop_using(controller->paths[i]))
			stopped |= 1U << i;
	}
	/* Fences run out unlocked too, so that other paths come and go meanwhile. */
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		if (stopped & 1U << i)
			nvme_ctrlr_drain(controller->paths[i]->ctrlr);
	}

	CORE_LOCK_SCOPE(&controller->change_lock);
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		if (claimed & 1U << i)
			remove_path(controller, i);
	}
	return 0;
}

int bdev_nvme_detach(const char *name, const struct nvme_transport_id *match)
{
	return detach(name, match, false);
}

int bdev_nvme_detach_path(const char *name, const struct nvme_transport_id *trid)
{
	return detach(name, trid, true);
}

/* All at once, or a drive that does not answer would keep the next from writing out its cache. */
static void begin_stopping_all(void)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	struct bdev_nvme_ctrlr *controller;

	TAILQ_FOREACH(controller, &bdev_nvme_controllers, link) {
		BDEV_NVME_FOREACH_PATH(i, controller)
			nvme_ctrlr_begin_stop(controller->paths[i]->ctrlr);
	}
}

void bdev_nvme_detach_all(void)
{
	struct bdev_nvme_ctrlr_info *list = NULL;

	begin_stopping_all();
	bdev_nvme_list(NULL, &list);
	for (const struct bdev_nvme_ctrlr_info *info = list; info; info = info->next)
		bdev_nvme_detach(info->name, NULL);
	bdev_nvme_list_free(list);
}

/* ---- Asking the paths ---- */

struct path_set {
	unsigned count;
	struct bdev_nvme_path *paths[BDEV_NVME_MAX_PATHS];
};

static int path_set_get(struct path_set *set, const char *name)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	struct bdev_nvme_ctrlr *controller = bdev_nvme_find(name);

	if (!controller)
		return -ENODEV;
	BDEV_NVME_FOREACH_PATH(i, controller)
		(set->paths[set->count++] = controller->paths[i])->references++;
	return 0;
}

static void path_set_put(struct path_set *set)
{
	for (unsigned i = 0; i < set->count; i++)
		path_put(set->paths[i]);
}

int bdev_nvme_reset(const char *name, uint16_t cntlid)
{
	CORE_CLEANUP(path_set_put) struct path_set set = { 0 };
	int rc = path_set_get(&set, name);
	bool found = rc < 0;

	for (unsigned i = 0; i < set.count; i++) {
		struct nvme_ctrlr_info info;

		nvme_ctrlr_get_info(set.paths[i]->ctrlr, &info);
		if (cntlid && info.id.cntlid != cntlid)
			continue;
		found = true;
		rc = nvme_ctrlr_reset(set.paths[i]->ctrlr) ?: rc;
	}
	return found ? rc : core_fail(-ENODEV, "nvme controller %s has no cntlid %u", name, cntlid);
}

void bdev_nvme_revive(const char *name, const struct nvme_transport_id *match)
{
	CORE_CLEANUP(path_set_put) struct path_set set = { 0 };

	path_set_get(&set, name);
	for (unsigned i = 0; i < set.count; i++) {
		if (bdev_nvme_trid_matches(&set.paths[i]->trid, match))
			nvme_ctrlr_revive(set.paths[i]->ctrlr);
	}
}

int bdev_nvme_get_health(const char *name, struct nvme_ctrlr_info *info,
			 struct nvme_smart_log *health)
{
	CORE_CLEANUP(path_set_put) struct path_set set = { 0 };
	int rc = path_set_get(&set, name)
			 ?: core_fail(-ENOLINK, "nvme controller %s is still connecting", name);

	for (unsigned i = 0; i < set.count && rc == -ENOLINK; i++) {
		nvme_ctrlr_get_info(set.paths[i]->ctrlr, info);
		rc = nvme_ctrlr_get_health(set.paths[i]->ctrlr, health);
	}
	return rc;
}
