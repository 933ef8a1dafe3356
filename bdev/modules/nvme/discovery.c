/* A discovery service's thread, which reads its log and those that its referrals lead to. */
#include "bdev/modules/nvme/discovery.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define POLL_SEC 30 /* for a service that raises no events */

pthread_mutex_t discovery_lock = PTHREAD_MUTEX_INITIALIZER;
struct discovery_list discovery_services = TAILQ_HEAD_INITIALIZER(discovery_services);

/* ---- Sources ---- */

static void hear(void *arg, enum nvme_event event)
{
	CORE_LOCK_SCOPE(&discovery_lock);
	struct discovery_source *source = arg;

	source->news = source->service->news = true;
	pthread_cond_signal(&source->service->wake);
}

/* Under `discovery_lock`, for which the driver's thread waits before it brings its first news. */
static int source_open(struct discovery_service *service, struct discovery_source *source,
		       const struct nvme_options *options)
{
	*source = (struct discovery_source){ .service = service, .trid = options->trid };
	return nvme_ctrlr_attach(options, hear, source, &source->ctrlr);
}

static void source_close(struct discovery_source *source)
{
	struct nvme_ctrlr *ctrlr = source->ctrlr;

	pthread_mutex_lock(&discovery_lock);
	source->ctrlr = NULL;
	free(source->log);
	source->log = NULL;
	pthread_mutex_unlock(&discovery_lock);
	if (ctrlr)
		nvme_ctrlr_detach(ctrlr);
}

/* Returns the source that a referral leads to, which may be new, or NULL with a message. */
static struct discovery_source *reach_referral(const struct discovery_source *from,
					       const struct nvme_transport_id *listed)
{
	struct discovery_service *service = from->service;
	struct nvme_options options = service->options;
	struct discovery_source *unused = NULL;

	if (discovery_take_address(from, listed, &options) < 0)
		return NULL;
	for (struct discovery_source *source = service->sources;
	     source < service->sources + DISCOVERY_SOURCES_MAX; source++) {
		if (source->ctrlr && discovery_same_path(&source->trid, &options.trid))
			return source;
		unused = unused ?: source->ctrlr ? NULL : source;
	}
	if (!unused) {
		core_error_set("%d services are read already, which is the limit",
			       DISCOVERY_SOURCES_MAX);
		return NULL;
	}

	CORE_LOCK_SCOPE(&discovery_lock);
	return source_open(service, unused, &options) == 0 ? unused : NULL;
}

/* Returns a mask of the sources that this one leads to. Referrals may form loops. */
static unsigned walk_referrals(const struct discovery_source *from)
{
	unsigned reached = discovery_source_bit(from);
	const struct discovery_source *queue[DISCOVERY_SOURCES_MAX] = { from };

	for (size_t at = 0, count = 1; at < count; at++) {
		const struct nvmf_discovery *log = queue[at]->log;

		for (size_t i = 0; log && i < log->count; i++) {
			const struct nvmf_discovery_entry *entry = &log->entries[i];
			const struct discovery_source *next;

			if (entry->refusal || entry->subtype != NVME_NQN_DISC)
				continue;
			if (!(next = reach_referral(queue[at], &entry->trid))) {
				core_log(
					CORE_LOG_WARNING,
					"discovery %s: left out the referral to '%s' port '%s': %s",
					from->service->name, entry->trid.traddr,
					entry->trid.trsvcid, core_error());
			} else if (!(reached & discovery_source_bit(next))) {
				reached |= discovery_source_bit(next);
				queue[count++] = next;
			}
		}
	}
	return reached;
}

/* Returns whether it has closed a source, which makes room for another. */
static bool follow_referrals(struct discovery_service *service)
{
	unsigned reached = walk_referrals(service->sources);
	bool closed = false;

	for (struct discovery_source *source = service->sources;
	     source < service->sources + DISCOVERY_SOURCES_MAX; source++) {
		if (source->ctrlr && !(reached & discovery_source_bit(source))) {
			discovery_unlist_paths(source);
			source_close(source);
			closed = true;
		}
	}
	return closed;
}

/* ---- The service's thread ---- */

/* Sleeps for at most a second. Returns false once the service is to stop. */
static bool await_news(struct discovery_service *service)
{
	CORE_LOCK_SCOPE(&discovery_lock);
	struct timespec until = core_time_in(CORE_SEC);

	if (!service->news && !service->stopping)
		pthread_cond_clockwait(&service->wake, &discovery_lock, CLOCK_MONOTONIC, &until);
	service->news = false;
	return !service->stopping;
}

static bool take_news(struct discovery_source *source)
{
	CORE_LOCK_SCOPE(&discovery_lock);
	bool news = source->news;

	source->news = false;
	return news;
}

static void report(struct discovery_source *source, const char *error)
{
	CORE_LOCK_SCOPE(&discovery_lock);

	if (*error && strncmp(error, source->error, sizeof(source->error) - 1) != 0)
		core_log(CORE_LOG_WARNING, "discovery %s: %s; trying again", source->service->name,
			 error);
	snprintf(source->error, sizeof(source->error), "%s", error);
}

/* Returns when to read it again, if no event comes first. */
static uint64_t read_log(struct discovery_source *source)
{
	struct nvmf_discovery *log;
	struct nvme_ctrlr_info info;
	int rc = nvmf_discovery_read(source->ctrlr, &log);

	/* While it is down, the driver has said why, and its paths stay as they are. */
	report(source, rc < 0 && rc != -ENOLINK ? core_error() : "");
	if (rc < 0)
		return 0;
	discovery_follow_log(source, log);
	if (!source->service->persistent)
		nvme_ctrlr_stop(source->ctrlr);
	nvme_ctrlr_get_info(source->ctrlr, &info);
	return info.id.oaes & NVME_CTRL_OAES_DL ? NVME_FOREVER : core_clock() + POLL_SEC * CORE_SEC;
}

static void read_logs(struct discovery_service *service)
{
	for (struct discovery_source *source = service->sources;
	     source < service->sources + DISCOVERY_SOURCES_MAX; source++) {
		if (source->ctrlr && (service->persistent || !source->log) &&
		    (take_news(source) || core_clock() >= source->due_ns))
			source->due_ns = read_log(source);
	}
	while (service->is_changing && service->follows_referrals && follow_referrals(service)) {
	}

	CORE_LOCK_SCOPE(&discovery_lock);
	service->is_changing = false;
}

static void *run(void *arg)
{
	struct discovery_service *service = arg;

	while (await_news(service)) {
		if (service->must_wait()) {
			usleep(DISCOVERY_WAIT_STEP_US);
			hear(service->sources, NVME_EVENT_STATE);
			continue;
		}
		read_logs(service);
		discovery_remove_unlisted(service);
	}
	discovery_remove_paths(service);
	return NULL;
}

/* ---- Starting and stopping ---- */

struct discovery_service *discovery_find(const char *name)
{
	struct discovery_service *service;

	TAILQ_FOREACH(service, &discovery_services, link)
		if (strcmp(service->name, name) == 0)
			return service;
	core_error_set("discovery %s does not exist; `ferrulectl rpc bdev_nvme_get_discovery_info` "
		       "shows those that do",
		       name);
	return NULL;
}

void discovery_free(struct discovery_service *service)
{
	for (size_t i = 0; i < DISCOVERY_SOURCES_MAX; i++)
		source_close(&service->sources[i]);
	for (size_t i = 0; i < service->subnqn_count; i++)
		free(service->subnqns[i]);
	free(service);
}

int discovery_open(struct discovery_service *service)
{
	CORE_LOCK_SCOPE(&discovery_lock);
	const struct discovery_service *other;
	int rc;

	TAILQ_FOREACH(other, &discovery_services, link)
		if (!strcmp(other->name, service->name) ||
		    discovery_same_path(&other->trid, &service->trid))
			return core_fail(-EEXIST,
					 "discovery %s has this name or address; stop it first",
					 other->name);
	if ((rc = source_open(service, service->sources, &service->options)) < 0 ||
	    (rc = core_thread_start(&service->thread, "discovery", run, service)) < 0)
		return rc;
	TAILQ_INSERT_TAIL(&discovery_services, service, link);
	return 0;
}

void discovery_stop(struct discovery_service *service)
{
	pthread_mutex_lock(&discovery_lock);
	service->stopping = true;
	pthread_mutex_unlock(&discovery_lock);
	hear(service->sources, NVME_EVENT_STATE);
	nvme_ctrlr_stop(service->sources->ctrlr);
	pthread_join(service->thread, NULL);
	pthread_mutex_lock(&discovery_lock);
	TAILQ_REMOVE(&discovery_services, service, link);
	pthread_mutex_unlock(&discovery_lock);
	discovery_free(service);
}

int discovery_check_settled(const char *name)
{
	CORE_LOCK_SCOPE(&discovery_lock);
	const struct discovery_service *service = discovery_find(name);
	struct bdev_nvme_path_status status;
	struct nvme_ctrlr_info info;
	const struct discovery_path *path;

	if (!service)
		return -ENOENT;
	for (const struct discovery_source *source = service->sources;
	     source < service->sources + DISCOVERY_SOURCES_MAX; source++) {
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
