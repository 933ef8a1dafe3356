/* Attaches and detaches paths to match the logs of a discovery service. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/nvme/discovery.h"

bool discovery_same_path(const struct nvme_transport_id *a, const struct nvme_transport_id *b)
{
	return !strcmp(a->trtype, b->trtype) && !strcmp(a->traddr, b->traddr) &&
	       !strcmp(a->trsvcid, b->trsvcid) && !strcmp(a->subnqn, b->subnqn) &&
	       !strcmp(a->hostnqn, b->hostnqn) && !strcmp(a->hostaddr, b->hostaddr);
}

static struct discovery_path *find_path(const struct discovery_service *service,
					const struct nvme_transport_id *trid)
{
	struct discovery_path *path;

	LIST_FOREACH(path, &service->paths, link)
		if (discovery_same_path(&path->trid, trid))
			break;
	return path;
}

/* ---- Adding paths ---- */

static bool recall_name(const struct discovery_service *service, struct discovery_path *path)
{
	if (strcmp(service->trid.hostnqn, path->trid.hostnqn) != 0)
		return false;
	for (size_t i = 0; i < service->subnqn_count; i++) {
		if (strcmp(service->subnqns[i], path->trid.subnqn) == 0)
			return snprintf(path->controller, sizeof(path->controller), "%s%u",
					service->name, (uint16_t)i);
	}
	return false;
}

int discovery_number_subsystem(struct discovery_service *service, const char *subnqn)
{
	if (service->subnqn_count == DISCOVERY_SUBSYSTEMS_MAX)
		return core_fail(-ENOSPC, "the service has named %d subsystems, which is the limit",
				 DISCOVERY_SUBSYSTEMS_MAX);
	if (!(service->subnqns[service->subnqn_count] = strdup(subnqn)))
		return core_fail(-ENOMEM, "out of memory");
	service->subnqn_count++;
	return 0;
}

/* A subsystem that several services list is one controller, with the paths of them all. */
static int name_controller(struct discovery_service *service, struct discovery_path *path)
{
	CORE_LOCK_SCOPE(&discovery_lock);
	struct discovery_service *other;
	int rc;

	if (recall_name(service, path))
		return 0;
	TAILQ_FOREACH(other, &discovery_services, link)
		if (recall_name(other, path))
			return 0;
	if ((rc = discovery_number_subsystem(service, path->trid.subnqn)) == 0)
		recall_name(service, path);
	return rc;
}

int discovery_take_address(const struct discovery_source *source,
			   const struct nvme_transport_id *listed, struct nvme_options *options)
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

static int add_path(const struct discovery_source *source, const struct nvme_transport_id *listed)
{
	struct discovery_service *service = source->service;
	struct bdev_nvme_options options = service->template;
	CORE_AUTO_FREE struct discovery_path *fresh = NULL;
	struct nvme_transport_id *trid = &options.path.trid;
	struct discovery_path *path;
	int rc;

	if ((rc = discovery_take_address(source, listed, &options.path)) < 0)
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

	CORE_LOCK_SCOPE(&discovery_lock);
	path->listed |= discovery_source_bit(source);
	path->lingering = false;
	if (fresh)
		LIST_INSERT_HEAD(&service->paths, path, link);
	fresh = NULL;
	return 0;
}

static bool was_listed(const struct discovery_source *source, const struct nvme_transport_id *trid)
{
	for (size_t i = 0; source->log && i < source->log->count; i++)
		if (discovery_same_path(&source->log->entries[i].trid, trid))
			return true;
	return false;
}

void discovery_unlist_paths(const struct discovery_source *source)
{
	CORE_LOCK_SCOPE(&discovery_lock);
	struct discovery_path *path;

	source->service->is_changing = true;
	LIST_FOREACH(path, &source->service->paths, link)
		path->listed &= ~discovery_source_bit(source);
}

void discovery_follow_log(struct discovery_source *source, struct nvmf_discovery *log)
{
	const struct discovery_service *service = source->service;

	discovery_unlist_paths(source);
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

	CORE_LOCK_SCOPE(&discovery_lock);
	free(source->log);
	source->log = log;
}

/* ---- Removing paths ---- */

static void remove_path(struct discovery_service *service, struct discovery_path *path)
{
	const struct discovery_service *other;
	const struct discovery_path *twin;
	bool shared = false;

	pthread_mutex_lock(&discovery_lock);
	LIST_REMOVE(path, link);
	TAILQ_FOREACH(other, &discovery_services, link)
		shared |= (twin = find_path(other, &path->trid)) &&
			  strcmp(twin->controller, path->controller) == 0;
	pthread_mutex_unlock(&discovery_lock);
	if (!shared && bdev_nvme_detach_path(path->controller, &path->trid) == 0)
		core_log(CORE_LOG_NOTICE, "discovery %s: %s port %s is no longer a path of %s",
			 service->name, path->trid.traddr, path->trid.trsvcid, path->controller);
	free(path);
}

/*
 * A target that restarts lists its subsystems one by one, and a guest must ride that out. So the
 * last path of a bdev in use stays for as long as it would reconnect.
 */
void discovery_remove_unlisted(struct discovery_service *service)
{
	for (struct discovery_path *path = LIST_FIRST(&service->paths), *next; path; path = next) {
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

void discovery_remove_paths(struct discovery_service *service)
{
	while (!LIST_EMPTY(&service->paths))
		remove_path(service, LIST_FIRST(&service->paths));
}
