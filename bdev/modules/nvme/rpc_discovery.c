/* Discovery services. Each has a thread that reads its log, and attaches and detaches paths to
 * match. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "bdev/modules/nvme/rpc.h"
#include "nvmf_initiator/nvmf_initiator.h"

#define NAME_ROOM (BDEV_NAME_MAX - 15) /* leaves room for two numbers */
#define SUBSYSTEMS_MAX NVMF_DISCOVERY_MAX_ENTRIES
#define POLL_SEC 30 /* for a service that raises no events */
#define SOURCES_MAX 16
#define WAIT_STEP_US 10000

struct path {
	struct nvme_transport_id trid; /* normalized */
	char controller[BDEV_NAME_MAX + 1];
	unsigned listed; /* a mask of the sources whose logs have it */
	bool lingering;
	LIST_ENTRY(path) link;
};

/* A discovery controller: the service's own, or one that a referral leads to. */
struct source {
	struct service *service;
	struct nvme_transport_id trid;
	struct nvme_ctrlr *ctrlr; /* NULL: no source here */
	uint64_t due_ns;	  /* when to read its log, if no event comes first */

	/* Under `lock`. Only the service's thread changes `ctrlr` and `log`, and reads them
	 * without. */
	bool news;
	struct nvmf_discovery *log; /* the last one that was followed */
	char error[NVME_MESSAGE_MAX];
};

struct service {
	/* Fixed. */
	char name[NAME_ROOM + 1];
	struct nvme_transport_id trid;
	struct bdev_nvme_options template; /* for its paths */
	struct nvme_options options;	   /* for its sources */
	bool persistent;
	bool follows_referrals;
	pthread_t thread;

	/* Under `lock`. Only its thread changes `paths`, and reads it without. */
	pthread_cond_t wake;
	bool news;
	bool stopping;
	json_object *subnqns; /* by number; it only grows, so that no name changes its meaning */
	LIST_HEAD(, path) paths;
	struct source sources[SOURCES_MAX]; /* its own is the first */
	bool is_changing; /* a log is being followed, and its referrals may not be sources yet */
	TAILQ_ENTRY(service) link;
};

/* The driver takes it to bring news, and it is never held across a wait. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, service) services = TAILQ_HEAD_INITIALIZER(services);

static bool same_path(const struct nvme_transport_id *a, const struct nvme_transport_id *b)
{
	return !strcmp(a->trtype, b->trtype) && !strcmp(a->traddr, b->traddr) &&
	       !strcmp(a->trsvcid, b->trsvcid) && !strcmp(a->subnqn, b->subnqn) &&
	       !strcmp(a->hostnqn, b->hostnqn) && !strcmp(a->hostaddr, b->hostaddr);
}

static struct path *find_path(const struct service *service, const struct nvme_transport_id *trid)
{
	struct path *path;

	LIST_FOREACH(path, &service->paths, link)
		if (same_path(&path->trid, trid))
			break;
	return path;
}

/* ---- Adding paths ---- */

static bool recall_name(const struct service *service, struct path *path)
{
	if (strcmp(service->trid.hostnqn, path->trid.hostnqn) != 0)
		return false;
	for (size_t i = 0; i < control_count(service->subnqns); i++) {
		json_object *nqn = control_item(service->subnqns, i);

		if (strcmp(json_object_get_string(nqn), path->trid.subnqn) == 0)
			return snprintf(path->controller, sizeof(path->controller), "%s%u",
					service->name, (uint16_t)i);
	}
	return false;
}

/* A subsystem that several services list is one controller, with the paths of them all. */
static int name_controller(struct service *service, struct path *path)
{
	CORE_LOCK_SCOPE(&lock);
	struct service *other;

	if (recall_name(service, path))
		return 0;
	TAILQ_FOREACH(other, &services, link)
		if (recall_name(other, path))
			return 0;
	if (control_count(service->subnqns) >= SUBSYSTEMS_MAX)
		return core_fail(-ENOSPC, "the service has named %d subsystems, which is the limit",
				 SUBSYSTEMS_MAX);
	control_append_string(service->subnqns, path->trid.subnqn);
	recall_name(service, path);
	return 0;
}

/* Makes a record into an address to connect to. */
static int take_address(const struct source *source, const struct nvme_transport_id *listed,
			struct nvme_options *options)
{
	struct nvme_transport_id *trid = &options->trid;

	*trid = *listed;
	memcpy(trid->hostnqn, source->trid.hostnqn, sizeof(trid->hostnqn));
	memcpy(trid->hostaddr, source->trid.hostaddr, sizeof(trid->hostaddr));
	/* Some targets list the wildcard that they listen on. */
	if (!strcmp(trid->traddr, "0.0.0.0") || !strcmp(trid->traddr, "::")) {
		memcpy(trid->traddr, source->trid.traddr, sizeof(trid->traddr));
		trid->adrfam[0] = '\0';
	}
	return nvme_options_normalize(options);
}

static unsigned source_bit(const struct source *source)
{
	return 1U << (source - source->service->sources);
}

static int add_path(const struct source *source, const struct nvme_transport_id *listed)
{
	struct service *service = source->service;
	struct bdev_nvme_options options = service->template;
	CORE_AUTO_FREE struct path *fresh = NULL;
	struct nvme_transport_id *trid = &options.path.trid;
	struct path *path;
	int rc;

	if ((rc = take_address(source, listed, &options.path)) < 0)
		return rc;
	if (!(path = find_path(service, trid))) {
		if (!(path = fresh = calloc(1, sizeof(*fresh))))
			return core_fail(-ENOMEM, "out of memory");
		path->trid = *trid;
		if ((rc = name_controller(service, path)) < 0)
			return rc;
	}
	options.name = path->controller;
	if ((rc = bdev_nvme_attach(&options)) < 0 && rc != -EALREADY)
		return rc;
	if (rc == -EALREADY)
		bdev_nvme_revive(options.name, trid);
	else
		core_log(CORE_LOG_NOTICE, "discovery %s: %s at %s port %s is a path of %s",
			 service->name, trid->subnqn, trid->traddr, trid->trsvcid, options.name);

	CORE_LOCK_SCOPE(&lock);
	path->listed |= source_bit(source);
	path->lingering = false;
	if (fresh)
		LIST_INSERT_HEAD(&service->paths, path, link);
	fresh = NULL;
	return 0;
}

static bool was_listed(const struct source *source, const struct nvme_transport_id *trid)
{
	for (size_t i = 0; source->log && i < source->log->count; i++)
		if (same_path(&source->log->entries[i].trid, trid))
			return true;
	return false;
}

static void unlist_paths(const struct source *source)
{
	CORE_LOCK_SCOPE(&lock);
	struct path *path;

	source->service->is_changing = true;
	LIST_FOREACH(path, &source->service->paths, link)
		path->listed &= ~source_bit(source);
}

/* It takes the log over. */
static void follow_log(struct source *source, struct nvmf_discovery *log)
{
	const struct service *service = source->service;

	unlist_paths(source);
	for (size_t i = 0; i < log->count; i++) {
		const struct nvmf_discovery_entry *entry = &log->entries[i];
		const char *why = entry->refusal;

		if (entry->subtype == NVME_NQN_CURR ||
		    (!why && entry->subtype == NVME_NQN_DISC && service->follows_referrals))
			continue;
		if (!why && entry->subtype == NVME_NQN_DISC)
			why = "it is a referral; to follow it, give follow_referrals";
		if (!why && entry->needs_tls && !service->template.path.psk.path[0])
			why = "it requires TLS; give the service a psk";
		if (!why && add_path(source, &entry->trid) < 0)
			why = core_error();
		if (why && !was_listed(source, &entry->trid))
			core_log(CORE_LOG_WARNING,
				 "discovery %s: left out %s at '%s' port '%s': %s", service->name,
				 entry->trid.subnqn, entry->trid.traddr, entry->trid.trsvcid, why);
	}

	CORE_LOCK_SCOPE(&lock);
	free(source->log);
	source->log = log;
}

/* ---- Removing paths ---- */

static void remove_path(struct service *service, struct path *path)
{
	const struct service *other;
	const struct path *twin;
	bool shared = false;

	pthread_mutex_lock(&lock);
	LIST_REMOVE(path, link);
	TAILQ_FOREACH(other, &services, link)
		shared |= (twin = find_path(other, &path->trid)) &&
			  strcmp(twin->controller, path->controller) == 0;
	pthread_mutex_unlock(&lock);
	if (!shared && bdev_nvme_detach_path(path->controller, &path->trid) == 0)
		core_log(CORE_LOG_NOTICE, "discovery %s: %s port %s is no longer a path of %s",
			 service->name, path->trid.traddr, path->trid.trsvcid, path->controller);
	free(path);
}

/*
 * A target that restarts lists its subsystems one by one, and a guest must ride that out. So the
 * last path of a bdev in use stays for as long as it would reconnect.
 */
static void remove_unlisted(struct service *service)
{
	for (struct path *path = LIST_FIRST(&service->paths), *next; path; path = next) {
		struct bdev_nvme_path_status status;

		next = LIST_NEXT(path, link);
		if (path->listed)
			continue;
		if (bdev_nvme_get_path_status(path->controller, &path->trid, &status) < 0 ||
		    !status.needed || status.state == NVME_CTRLR_FAILED) {
			remove_path(service, path);
		} else if (!path->lingering) {
			path->lingering = true;
			core_log(CORE_LOG_WARNING,
				 "discovery %s: the last path of %s is no longer listed, but stays "
				 "while it is in use; detach it to fail its requests",
				 service->name, path->controller);
		}
	}
}

/* ---- Sources ---- */

static void hear(void *arg, enum nvme_event event)
{
	CORE_LOCK_SCOPE(&lock);
	struct source *source = arg;

	source->news = source->service->news = true;
	pthread_cond_signal(&source->service->wake);
}

/* Under `lock`, for which the driver's thread waits before it brings its first news. */
static int source_open(struct service *service, struct source *source,
		       const struct nvme_options *options)
{
	*source = (struct source){ .service = service, .trid = options->trid };
	return nvme_ctrlr_attach(options, hear, source, &source->ctrlr);
}

static void source_close(struct source *source)
{
	struct nvme_ctrlr *ctrlr = source->ctrlr;

	pthread_mutex_lock(&lock);
	source->ctrlr = NULL;
	free(source->log);
	source->log = NULL;
	pthread_mutex_unlock(&lock);
	if (ctrlr)
		nvme_ctrlr_detach(ctrlr);
}

/* Returns the source that a referral leads to, which may be new, or NULL with a message. */
static struct source *reach_referral(const struct source *from,
				     const struct nvme_transport_id *listed)
{
	struct service *service = from->service;
	struct nvme_options options = service->options;
	struct source *unused = NULL;

	if (take_address(from, listed, &options) < 0)
		return NULL;
	for (struct source *source = service->sources; source < service->sources + SOURCES_MAX;
	     source++) {
		if (source->ctrlr && same_path(&source->trid, &options.trid))
			return source;
		unused = unused ?: source->ctrlr ? NULL : source;
	}
	if (!unused) {
		core_error_set("%d services are read already, which is the limit", SOURCES_MAX);
		return NULL;
	}

	CORE_LOCK_SCOPE(&lock);
	return source_open(service, unused, &options) == 0 ? unused : NULL;
}

/* Returns a mask of the sources that this one leads to. Referrals may form loops. */
static unsigned walk_referrals(const struct source *from)
{
	unsigned reached = source_bit(from);
	const struct source *queue[SOURCES_MAX] = { from };

	for (size_t at = 0, count = 1; at < count; at++) {
		const struct nvmf_discovery *log = queue[at]->log;

		for (size_t i = 0; log && i < log->count; i++) {
			const struct nvmf_discovery_entry *entry = &log->entries[i];
			const struct source *next;

			if (entry->refusal || entry->subtype != NVME_NQN_DISC)
				continue;
			if (!(next = reach_referral(queue[at], &entry->trid))) {
				core_log(
					CORE_LOG_WARNING,
					"discovery %s: left out the referral to '%s' port '%s': %s",
					from->service->name, entry->trid.traddr,
					entry->trid.trsvcid, core_error());
			} else if (!(reached & source_bit(next))) {
				reached |= source_bit(next);
				queue[count++] = next;
			}
		}
	}
	return reached;
}

/* Returns whether it has closed a source, which makes room for another. */
static bool follow_referrals(struct service *service)
{
	unsigned reached = walk_referrals(service->sources);
	bool closed = false;

	for (struct source *source = service->sources; source < service->sources + SOURCES_MAX;
	     source++) {
		if (source->ctrlr && !(reached & source_bit(source))) {
			unlist_paths(source);
			source_close(source);
			closed = true;
		}
	}
	return closed;
}

/* ---- The service's thread ---- */

/* Sleeps for at most a second. Returns false once the service is to stop. */
static bool await_news(struct service *service)
{
	CORE_LOCK_SCOPE(&lock);
	struct timespec until = core_time_in(CORE_SEC);

	if (!service->news && !service->stopping)
		pthread_cond_clockwait(&service->wake, &lock, CLOCK_MONOTONIC, &until);
	service->news = false;
	return !service->stopping;
}

static bool take_news(struct source *source)
{
	CORE_LOCK_SCOPE(&lock);
	bool news = source->news;

	source->news = false;
	return news;
}

static void report(struct source *source, const char *error)
{
	CORE_LOCK_SCOPE(&lock);

	if (*error && strncmp(error, source->error, sizeof(source->error) - 1) != 0)
		core_log(CORE_LOG_WARNING, "discovery %s: %s; trying again", source->service->name,
			 error);
	snprintf(source->error, sizeof(source->error), "%s", error);
}

/* Returns when to read it again, if no event comes first. */
static uint64_t read_log(struct source *source)
{
	struct nvmf_discovery *log;
	struct nvme_ctrlr_info info;
	int rc = nvmf_discovery_read(source->ctrlr, &log);

	/* While it is down, the driver has said why, and its paths stay as they are. */
	report(source, rc < 0 && rc != -ENOLINK ? core_error() : "");
	if (rc < 0)
		return 0;
	follow_log(source, log);
	if (!source->service->persistent)
		nvme_ctrlr_stop(source->ctrlr);
	nvme_ctrlr_get_info(source->ctrlr, &info);
	return info.id.oaes & NVME_CTRL_OAES_DL ? NVME_FOREVER : core_clock() + POLL_SEC * CORE_SEC;
}

static void read_logs(struct service *service)
{
	for (struct source *source = service->sources; source < service->sources + SOURCES_MAX;
	     source++) {
		if (source->ctrlr && (service->persistent || !source->log) &&
		    (take_news(source) || core_clock() >= source->due_ns))
			source->due_ns = read_log(source);
	}
	while (service->is_changing && service->follows_referrals && follow_referrals(service)) {
	}

	CORE_LOCK_SCOPE(&lock);
	service->is_changing = false;
}

static void *run(void *arg)
{
	struct service *service = arg;

	while (await_news(service)) {
		/* A later entry of the config may yet say what a subsystem is called. */
		if (control_is_starting()) {
			usleep(WAIT_STEP_US);
			hear(service->sources, NVME_EVENT_STATE);
			continue;
		}
		read_logs(service);
		remove_unlisted(service);
	}
	while (!LIST_EMPTY(&service->paths))
		remove_path(service, LIST_FIRST(&service->paths));
	return NULL;
}

/* ---- Starting and stopping ---- */

/* Under `lock`. */
static struct service *find_service(const char *name)
{
	struct service *service;

	TAILQ_FOREACH(service, &services, link)
		if (strcmp(service->name, name) == 0)
			return service;
	core_error_set("discovery %s does not exist; `ferrulectl rpc bdev_nvme_get_discovery_info` "
		       "shows those that do",
		       name);
	return NULL;
}

static void service_free(struct service *service)
{
	for (size_t i = 0; i < SOURCES_MAX; i++)
		source_close(&service->sources[i]);
	json_object_put(service->subnqns);
	free(service);
}

static int service_open(struct service *service)
{
	CORE_LOCK_SCOPE(&lock);
	const struct service *other;
	int rc;

	TAILQ_FOREACH(other, &services, link)
		if (!strcmp(other->name, service->name) || same_path(&other->trid, &service->trid))
			return core_fail(-EEXIST,
					 "discovery %s has this name or address; stop it first",
					 other->name);
	if ((rc = source_open(service, service->sources, &service->options)) < 0 ||
	    (rc = core_thread_start(&service->thread, "discovery", run, service)) < 0)
		return rc;
	TAILQ_INSERT_TAIL(&services, service, link);
	return 0;
}

static int service_init(struct service *service, const struct control_step *step)
{
	struct nvme_options *options = &service->options;
	json_object *params = step->params;
	json_object *subnqns = json_object_object_get(params, "subnqns");
	json_object *persistent = json_object_object_get(params, "persistent");
	const char *name = control_get_string(params, "name");
	int rc;

	if (!*name || strlen(name) > NAME_ROOM)
		return core_fail(-EINVAL, "discovery '%.40s': give a name of 1 to %d bytes", name,
				 NAME_ROOM);
	if (subnqns && control_count(subnqns) > SUBSYSTEMS_MAX)
		return core_fail(-E2BIG, "discovery %s: subnqns has more than %d entries", name,
				 SUBSYSTEMS_MAX);
	snprintf(service->name, sizeof(service->name), "%s", name);
	pthread_cond_init(&service->wake, NULL);
	service->persistent = !persistent || json_object_get_boolean(persistent);
	service->follows_referrals = control_get_bool(params, "follow_referrals");
	if (!(service->subnqns = subnqns ? control_copy(subnqns) : control_new_array()))
		return control_fail_memory();
	if ((rc = nvme_rpc_read_options(params, step->from_startup, &service->template.path)) < 0 ||
	    (rc = nvme_rpc_read_multipath(params, &service->template)) < 0)
		return rc;
	service->template.path.keep_trying = true;
	/* The time-outs are for the paths: the service itself is never given up on. */
	*options = service->template.path;
	options->admin_only = true;
	options->policy.ctrlr_loss_ns = NVME_FOREVER;
	options->policy.fast_io_fail_ns = 0;
	options->policy.reconnect_delay_ns = CORE_MAX(options->policy.reconnect_delay_ns, CORE_SEC);
	rc = nvme_options_normalize(options);
	service->trid = options->trid;
	return rc;
}

/* Detaches the service's paths too. */
static void stop(struct service *service)
{
	pthread_mutex_lock(&lock);
	service->stopping = true;
	pthread_mutex_unlock(&lock);
	hear(service->sources, NVME_EVENT_STATE);
	nvme_ctrlr_stop(service->sources->ctrlr);
	pthread_join(service->thread, NULL);
	pthread_mutex_lock(&lock);
	TAILQ_REMOVE(&services, service, link);
	pthread_mutex_unlock(&lock);
	service_free(service);
}

static int stop_service(const struct control_step *step)
{
	pthread_mutex_lock(&lock);
	struct service *service = find_service(step->name);

	pthread_mutex_unlock(&lock);
	stop(service);
	return 0;
}

void nvme_discovery_stop_all(void)
{
	while (!TAILQ_EMPTY(&services))
		stop(TAILQ_FIRST(&services));
}

static int wait_until_settled(const char *name, uint64_t timeout_ns);

/* Only a server's start does not wait for the network. */
static int start_service(const struct control_step *step)
{
	int64_t timeout_ms = control_get_int(step->params, "attach_timeout_ms", 0);
	struct service *service = calloc(1, sizeof(*service));
	char why[CONTROL_CAUSE_MAX];
	int rc;

	if (!service)
		return control_fail_memory();
	if ((rc = service_init(service, step)) < 0 || (rc = service_open(service)) < 0) {
		service_free(service);
		return rc;
	}
	if (step->from_startup ||
	    !(timeout_ms || control_get_bool(step->params, "wait_for_attach")) ||
	    (rc = wait_until_settled(step->name, timeout_ms * CORE_MSEC)) == 0)
		return 0;
	snprintf(why, sizeof(why), "%s", core_error());
	stop(service);
	return core_fail(rc, "%s", why);
}

/* ---- Asking ---- */

/* Fails with -ETIMEDOUT, and what it is that takes the time, until the service is settled. */
static int check_settled(const char *name)
{
	CORE_LOCK_SCOPE(&lock);
	const struct service *service = find_service(name);
	struct bdev_nvme_path_status status;
	struct nvme_ctrlr_info info;
	const struct path *path;

	if (!service)
		return -ENOENT;
	for (const struct source *source = service->sources;
	     source < service->sources + SOURCES_MAX; source++) {
		if (!source->ctrlr || (source->log && !service->is_changing))
			continue;
		nvme_ctrlr_get_info(source->ctrlr, &info);

		const char *error = *source->error ? source->error : info.error;

		/* A referral gets one attempt, as a path does. */
		if (source == service->sources || !*error)
			return core_fail(-ETIMEDOUT,
					 "discovery %s: no log in time from %s port %s: %s", name,
					 source->trid.traddr, source->trid.trsvcid,
					 *error ? error : "no answer; check the address");
	}
	LIST_FOREACH(path, &service->paths, link)
		if (bdev_nvme_get_path_status(path->controller, &path->trid, &status) == 0 &&
		    !status.settled)
			return core_fail(
				-ETIMEDOUT,
				"discovery %s: it lists %s port %s, which has not answered "
				"in time; check the route to it",
				name, path->trid.traddr, path->trid.trsvcid);
	return 0;
}

/* Until the log is read and each of its paths has had one attempt. 0 ns: no limit. */
static int wait_until_settled(const char *name, uint64_t timeout_ns)
{
	uint64_t start_ns = core_clock();
	int rc;

	while ((rc = check_settled(name)) == -ETIMEDOUT && !control_step_is_cancelled() &&
	       (!timeout_ns || core_clock() - start_ns < timeout_ns))
		usleep(WAIT_STEP_US);
	return rc;
}

static void describe(json_object *item, const struct service *service)
{
	const struct source *own = service->sources;
	const struct nvmf_discovery *log = own->log;
	struct nvme_ctrlr_info info;
	const struct path *path;

	nvme_ctrlr_get_info(own->ctrlr, &info);
	control_set_string(item, "name", service->name);
	nvme_rpc_describe_trid(control_set_object(item, "trid"), &service->trid);
	control_set_string(item, "state",
			   log && !service->persistent ? "done"
						       : nvme_ctrlr_state_name(info.state));
	if (*own->error || *info.error)
		control_set_string(item, "last_error", *own->error ? own->error : info.error);

	json_object *referrals = control_set_array(item, "referrals");
	json_object *paths = control_set_array(item, "paths");

	for (size_t i = 0; log && i < log->count; i++)
		if (!log->entries[i].refusal && log->entries[i].subtype != NVME_NQN_NVME)
			nvme_rpc_describe_trid(
				control_set_object(control_append_object(referrals), "trid"),
				&log->entries[i].trid);
	LIST_FOREACH(path, &service->paths, link) {
		json_object *member = control_append_object(paths);

		control_set_string(member, "name", path->controller);
		nvme_rpc_describe_trid(control_set_object(member, "trid"), &path->trid);
		control_set_bool(member, "listed", path->listed);
	}
}

json_object *nvme_discovery_describe(void)
{
	CORE_LOCK_SCOPE(&lock);
	json_object *list = control_new_array();
	const struct service *service;

	TAILQ_FOREACH(service, &services, link)
		describe(control_append_object(list), service);
	return list;
}

/* ---- The object ---- */

/* So that a restart gives each subsystem the same number. */
static void pin_names(const struct control_object *object, json_object *calls)
{
	CORE_LOCK_SCOPE(&lock);
	const struct service *service = find_service(object->name);

	if (service)
		control_set(json_object_object_get(control_item(calls, 0), "params"), "subnqns",
			    control_copy(service->subnqns));
}

static bool offers_namespace(const struct control_object *object, const char *name)
{
	size_t length = strlen(object->name);

	if (strncmp(name, object->name, length) != 0)
		return false;

	size_t digits = strspn(name + length, "0123456789");

	return digits && (digits == 1 || name[length] != '0') &&
	       strtoul(name + length, NULL, 10) < SUBSYSTEMS_MAX &&
	       nvme_rpc_is_namespace_suffix(name + length + digits);
}

static bool expects_namespace(const struct control_object *object, const char *name)
{
	CORE_LOCK_SCOPE(&lock);
	const struct service *service = find_service(object->name);

	for (size_t i = 0; service && i < SOURCES_MAX; i++)
		if (service->sources[i].ctrlr && !service->sources[i].log)
			return true;
	return !service || service->persistent || service->is_changing;
}

const struct bdev_kind nvme_discovery_kind = {
	.kind = {
		.noun = "discovery",
		.type = "nvme",
		.subsystem = "bdev",
		.can_stand_by = control_always,
		.start = start_service,
		.stop = stop_service,
		.offers = offers_namespace,
		.expects = expects_namespace,
		.print = pin_names,
	},
	.describe = nvme_rpc_describe_bdev,
};
