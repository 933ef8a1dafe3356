/* Subsystems, and the hosts that they admit. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nvmf_target/target.h"

struct nvmf_subsystems nvmf_subsystems = TAILQ_HEAD_INITIALIZER(nvmf_subsystems);
uint8_t nvmf_dhchap_digests = 0x0e, nvmf_dhchap_dhgroups = 0x3f; /* all that there are */

static struct nvmf_subsystem *find_listed(const char *nqn)
{
	struct nvmf_subsystem *subsystem;

	TAILQ_FOREACH(subsystem, &nvmf_subsystems, link)
		if (strcmp(subsystem->options.nqn, nqn) == 0)
			break;
	return subsystem;
}

struct nvmf_subsystem *nvmf_subsystem_find(const char *nqn)
{
	struct nvmf_subsystem *subsystem = find_listed(nqn);

	if (subsystem && !subsystem->deleted)
		return subsystem;
	core_error_set("there is no subsystem %s; `ferrulectl rpc nvmf_get_subsystems` shows them",
		       nqn);
	return NULL;
}

struct nvmf_subsystem *nvmf_subsystem_get(const char *nqn)
{
	NVMF_LOCK_SCOPE();
	struct nvmf_subsystem *subsystem = nvmf_subsystem_find(nqn);

	if (subsystem)
		subsystem->references++;
	return subsystem;
}

void nvmf_subsystem_put(struct nvmf_subsystem *subsystem)
{
	if (--subsystem->references > 0)
		return;
	for (struct nvmf_host *host = LIST_FIRST(&subsystem->hosts), *next; host; host = next) {
		next = LIST_NEXT(host, link);
		free(host);
	}
	free(subsystem);
}

void nvmf_subsystem_put_at(struct nvmf_subsystem **subsystem)
{
	NVMF_LOCK_SCOPE();

	if (*subsystem)
		nvmf_subsystem_put(*subsystem);
}

int nvmf_subsystem_create(const struct nvmf_subsystem_options *options)
{
	NVMF_LOCK_SCOPE();

	if (find_listed(options->nqn))
		return core_fail(-EEXIST, "subsystem %s: it exists; choose another NQN",
				 options->nqn);

	struct nvmf_subsystem *subsystem = calloc(1, sizeof *subsystem);

	if (!subsystem)
		return core_fail(-ENOMEM, "subsystem %s: out of memory", options->nqn);
	subsystem->options = *options;
	subsystem->is_discovery = strcmp(options->nqn, NVME_DISC_SUBSYS_NAME) == 0;
	subsystem->references = 1;
	TAILQ_INIT(&subsystem->listeners);
	pthread_mutex_init(&subsystem->storage_lock, NULL);
	TAILQ_INSERT_TAIL(&nvmf_subsystems, subsystem, link);
	return 0;
}

static void end_unwelcome_ctrlrs(struct nvmf_subsystem *subsystem)
{
	struct nvmf_ctrlr *ctrlr;

	LIST_FOREACH(ctrlr, &subsystem->ctrlrs, link)
		if (subsystem->deleted || !nvmf_subsystem_admits(subsystem, ctrlr->hostnqn))
			nvmf_ctrlr_end(ctrlr);
}

/* It stays listed until its commands have ended, so that no successor's can overtake them. */
void nvmf_subsystem_delete(const char *nqn)
{
	pthread_mutex_lock(&nvmf_lock);

	struct nvmf_subsystem *subsystem = nvmf_subsystem_find(nqn);

	if (subsystem) {
		subsystem->deleted = true;
		end_unwelcome_ctrlrs(subsystem);
	}
	pthread_mutex_unlock(&nvmf_lock);
	if (!subsystem)
		return;
	nvmf_listeners_remove_all(subsystem);
	for (uint32_t nsid = 1; nsid <= subsystem->options.max_namespaces; nsid++)
		nvmf_ns_delete(subsystem, nsid);

	NVMF_LOCK_SCOPE();
	TAILQ_REMOVE(&nvmf_subsystems, subsystem, link);
	nvmf_subsystem_put(subsystem);
}

/* ---- Hosts ---- */

static struct nvmf_host *find_host(const struct nvmf_subsystem *subsystem, const char *hostnqn)
{
	struct nvmf_host *host;

	LIST_FOREACH(host, &subsystem->hosts, link)
		if (strcmp(host->nqn, hostnqn) == 0)
			break;
	return host;
}

const struct nvmf_host *nvmf_host_find(const struct nvmf_subsystem *subsystem, const char *hostnqn)
{
	return find_host(subsystem, hostnqn);
}

bool nvmf_subsystem_admits(const struct nvmf_subsystem *subsystem, const char *hostnqn)
{
	return subsystem->options.allow_any_host || find_host(subsystem, hostnqn);
}

int nvmf_subsystem_allow_any_host(const char *nqn, bool allow)
{
	NVMF_LOCK_SCOPE();
	struct nvmf_subsystem *subsystem = nvmf_subsystem_find(nqn);

	if (!subsystem)
		return -ENODEV;
	if (subsystem->options.allow_any_host == allow)
		return 0;
	subsystem->options.allow_any_host = allow;
	end_unwelcome_ctrlrs(subsystem);
	nvmf_discovery_changed();
	return 0;
}

int nvmf_host_set(const char *nqn, const char *hostnqn, const struct nvmf_host_keys *keys)
{
	NVMF_LOCK_SCOPE();
	struct nvmf_subsystem *subsystem = nvmf_subsystem_find(nqn);

	if (!subsystem)
		return -ENODEV;

	struct nvmf_host *host = find_host(subsystem, hostnqn);

	if (!host) {
		if (!(host = calloc(1, sizeof *host)))
			return core_fail(-ENOMEM, "subsystem %s: out of memory", nqn);
		snprintf(host->nqn, sizeof host->nqn, "%s", hostnqn);
		LIST_INSERT_HEAD(&subsystem->hosts, host, link);
		nvmf_discovery_changed();
	}
	host->keys = *keys;
	return 0;
}

void nvmf_host_remove(const char *nqn, const char *hostnqn)
{
	NVMF_LOCK_SCOPE();
	struct nvmf_subsystem *subsystem = nvmf_subsystem_find(nqn);
	struct nvmf_host *host = subsystem ? find_host(subsystem, hostnqn) : NULL;

	if (!host)
		return;
	LIST_REMOVE(host, link);
	free(host);
	end_unwelcome_ctrlrs(subsystem);
	nvmf_discovery_changed();
}

void nvmf_target_set_dhchap(uint8_t digests, uint8_t dhgroups)
{
	NVMF_LOCK_SCOPE();

	nvmf_dhchap_digests = digests;
	nvmf_dhchap_dhgroups = dhgroups;
}

int nvmf_port_find_psk(const struct nvmf_port *port, const char *subnqn, const char *hostnqn,
		       struct nvme_key *psk)
{
	NVMF_LOCK_SCOPE();
	const struct nvmf_subsystem *subsystem = nvmf_subsystem_find(subnqn);
	const struct nvmf_host *host = subsystem ? find_host(subsystem, hostnqn) : NULL;

	if (!host || !host->keys.psk.path[0] ||
	    !(subsystem->is_discovery || nvmf_listener_find(subsystem, port)))
		return core_fail(
			-ENOKEY,
			"subsystem %s has no TLS key for host %s here; run `ferrulectl unexport`, "
			"and export it with ,host=HOST,psk=FILE",
			subnqn, hostnqn);
	*psk = host->keys.psk;
	return 0;
}
