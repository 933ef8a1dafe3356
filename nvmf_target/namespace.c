/* Namespaces: their bdevs, their channels on the reactors, and what hosts are told of them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/succession.h"
#include "nvmf_target/target.h"

#define QUIESCE_NS (2 * CORE_SEC)
#define IDLE_POLL_US 1000

#define AUTO_SUBSYSTEM CORE_CLEANUP(nvmf_subsystem_put_at) struct nvmf_subsystem

static void tell_hosts(struct nvmf_subsystem *subsystem, uint32_t nsid)
{
	struct nvmf_ctrlr *ctrlr;

	LIST_FOREACH(ctrlr, &subsystem->ctrlrs, link) {
		ctrlr->changed_namespaces[nsid] = true;
		ctrlr->ana_changes++;
		nvmf_event_raise(ctrlr, NVMF_EVENT_NAMESPACES);
	}
}

void nvmf_ns_refresh(struct nvmf_subsystem *subsystem, struct nvmf_ns *ns)
{
	if (!ns->has_bdev)
		return;

	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_handle_get_bdev(ns->handle);
	uint32_t nsid = ns->options.nsid;
	struct bdev_info before = ns->info;

	bdev_get_info(bdev, &ns->info);
	ns->info.name = ns->info.module = ns->info.product = NULL;

	struct nvmf_ns *shown = ns->removing || ns->info.deleted ? NULL : ns;

	if (subsystem->active[nsid] == shown &&
	    (!shown || (before.size == ns->info.size && before.read_only == ns->info.read_only)))
		return;
	subsystem->active[nsid] = shown;
	tell_hosts(subsystem, nsid);
}

/* ---- The memory of I/O queues ---- */

static void map_qpair(struct nvmf_ns *ns, struct nvmf_qpair *qpair)
{
	if (bdev_handle_map(ns->handle, qpair->memory) == 0)
		return;
	qpair->copy = true;
	nvmf_qpair_log(qpair, "its data is copied, which is slower: %s", core_error());
}

void nvmf_ns_map_all(struct nvmf_subsystem *subsystem, struct nvmf_qpair *qpair)
{
	CORE_LOCK_SCOPE(&subsystem->storage_lock);

	for (uint32_t nsid = 1; nsid <= subsystem->options.max_namespaces; nsid++)
		if (subsystem->namespaces[nsid])
			map_qpair(subsystem->namespaces[nsid], qpair);
	LIST_INSERT_HEAD(&subsystem->mapped, qpair, mapped_link);
	qpair->mapped = true;
}

void nvmf_ns_unmap_all(struct nvmf_subsystem *subsystem, struct nvmf_qpair *qpair)
{
	CORE_LOCK_SCOPE(&subsystem->storage_lock);

	for (uint32_t nsid = 1; nsid <= subsystem->options.max_namespaces; nsid++)
		if (subsystem->namespaces[nsid])
			bdev_handle_unmap(subsystem->namespaces[nsid]->handle, qpair->memory);
	LIST_REMOVE(qpair, mapped_link);
}

/* ---- Adding ---- */

static void close_channels(struct nvmf_ns *ns)
{
	for (unsigned i = 0; ns->channels && i < core_reactor_count(); i++)
		bdev_handle_channel_close(&ns->channels[i].storage);
	free(ns->channels);
	ns->channels = NULL;
}

/* On every reactor, so that a Connect never has to wait for a bdev to open one. */
static int open_channels(struct nvmf_ns *ns)
{
	unsigned count = core_reactor_count();
	int rc = 0;

	if (!(ns->channels = core_alloc_lines(count * sizeof *ns->channels)))
		return core_fail(-ENOMEM, "namespace %u: out of memory", ns->options.nsid);
	for (unsigned i = 0; i < count && rc == 0; i++) {
		nvmf_io_channel_init(&ns->channels[i], ns);
		rc = bdev_handle_channel_open(ns->handle, core_reactor_at(i),
					      &ns->channels[i].storage);
	}
	return rc;
}

static int list_namespace(struct nvmf_subsystem *subsystem, struct nvmf_ns *ns)
{
	NVMF_LOCK_SCOPE();
	uint32_t nsid = ns->options.nsid;

	if (subsystem->deleted || nsid == 0 || nsid > subsystem->options.max_namespaces ||
	    subsystem->namespaces[nsid])
		return core_fail(-EBUSY, "subsystem %s: namespace %u is not free; choose another",
				 subsystem->options.nqn, nsid);
	subsystem->namespaces[nsid] = ns;
	return 0;
}

int nvmf_ns_add(const char *nqn, const struct nvmf_ns_options *options)
{
	AUTO_SUBSYSTEM *subsystem = nvmf_subsystem_get(nqn);

	if (!subsystem)
		return -ENODEV;

	CORE_LOCK_SCOPE(&subsystem->storage_lock);
	struct nvmf_ns *ns = core_alloc_lines(sizeof *ns);
	struct nvmf_qpair *qpair;
	char name[BDEV_NAME_MAX + 1];
	int rc;

	if (!ns)
		return core_fail(-ENOMEM, "subsystem %s: out of memory", nqn);
	ns->options = *options;
	ns->ana_group = options->ana_group;
	snprintf(name, sizeof name, "%u of %s", options->nsid, nqn);
	if ((rc = bdev_handle_open_export(NULL, "namespace", name, &ns->handle)) < 0 ||
	    (rc = list_namespace(subsystem, ns)) < 0) {
		bdev_handle_close(ns->handle);
		free(ns);
		return rc;
	}
	LIST_FOREACH(qpair, &subsystem->mapped, mapped_link)
		map_qpair(ns, qpair);
	return 0;
}

/* Under either lock. */
static struct nvmf_ns *find(const struct nvmf_subsystem *subsystem, uint32_t nsid)
{
	struct nvmf_ns *ns = nsid <= NVMF_NAMESPACES_MAX ? subsystem->namespaces[nsid] : NULL;

	if (ns && !ns->removing)
		return ns;
	core_error_set("subsystem %s has no namespace %u", subsystem->options.nqn, nsid);
	return NULL;
}

static bool share_an_id(const struct nvme_ns_ids *one, const struct nvme_ns_ids *other)
{
	static const uint8_t none[sizeof one->eui64];

	return uuid_compare(one->uuid, other->uuid) == 0 ||
	       uuid_compare(one->nguid, other->nguid) == 0 ||
	       (memcmp(one->eui64, other->eui64, sizeof none) == 0 &&
		memcmp(one->eui64, none, sizeof none) != 0);
}

static int take_identity(const struct nvmf_subsystem *subsystem, struct nvmf_ns *ns,
			 const struct bdev_info *info)
{
	NVMF_LOCK_SCOPE();
	struct nvme_ns_ids *ids = &ns->options.ids;

	if (uuid_is_null(ids->uuid))
		uuid_copy(ids->uuid, info->uuid);
	if (uuid_is_null(ids->nguid))
		uuid_copy(ids->nguid, ids->uuid);
	/* A host would take the two for one. */
	for (uint32_t nsid = 1; nsid <= subsystem->options.max_namespaces; nsid++)
		if (subsystem->active[nsid] &&
		    share_an_id(ids, &subsystem->active[nsid]->options.ids))
			return core_fail(-EEXIST,
					 "namespace %u of %s has an identifier that bdev %s would "
					 "get; give it another uuid, nguid or eui64",
					 nsid, subsystem->options.nqn, info->name);
	ns->block_shift = __builtin_ctz(info->block_size);
	ns->has_bdev = true;
	return 0;
}

static int bind_bdev(const struct nvmf_subsystem *subsystem, struct nvmf_ns *ns, struct bdev *bdev)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *present = bdev_handle_get_bdev(ns->handle);
	struct bdev_info info;
	int rc;

	bdev_get_info(bdev, &info);
	if (ns->has_bdev && info.block_size != 1U << ns->block_shift)
		return core_fail(-EINVAL,
				 "namespace %u has blocks of %u bytes, and bdev %s of %u; remove "
				 "the namespace and add it again",
				 ns->options.nsid, 1U << ns->block_shift, info.name,
				 info.block_size);
	if (present != bdev) {
		/* A target keeps no record of what was in flight when it died. */
		if (!ns->options.read_only)
			bdev_expect_late_blocks(bdev, core_fresh_start());
		if ((rc = bdev_handle_set_bdev(ns->handle, bdev, QUIESCE_NS)) < 0)
			return rc;
	}
	if (ns->has_bdev)
		return 0;
	if ((rc = open_channels(ns) ?: take_identity(subsystem, ns, &info)) < 0)
		close_channels(ns);
	return rc;
}

int nvmf_ns_set_bdev(const char *nqn, uint32_t nsid, struct bdev *bdev)
{
	AUTO_SUBSYSTEM *subsystem = nvmf_subsystem_get(nqn);

	if (!subsystem)
		return -ENODEV;

	CORE_LOCK_SCOPE(&subsystem->storage_lock);
	struct nvmf_ns *ns = find(subsystem, nsid);
	int rc = ns ? bind_bdev(subsystem, ns, bdev) : -ENODEV;

	if (rc == 0) {
		pthread_mutex_lock(&nvmf_lock);
		nvmf_ns_refresh(subsystem, ns);
		pthread_mutex_unlock(&nvmf_lock);
		nvmf_target_wake(); /* for listeners that await it */
	}
	return rc;
}

int nvmf_ns_set_ana_group(const char *nqn, uint32_t nsid, uint32_t group)
{
	NVMF_LOCK_SCOPE();
	struct nvmf_subsystem *subsystem = nvmf_subsystem_find(nqn);
	struct nvmf_ns *ns = subsystem ? find(subsystem, nsid) : NULL;
	struct nvmf_ctrlr *ctrlr;

	if (!ns)
		return -ENODEV;
	if (ns->ana_group == group)
		return 0;
	ns->ana_group = group;
	tell_hosts(subsystem, nsid);
	LIST_FOREACH(ctrlr, &subsystem->ctrlrs, link)
		nvmf_event_raise(ctrlr, NVMF_EVENT_ANA);
	return 0;
}

bool nvmf_ns_get_ids(const char *nqn, uint32_t nsid, struct nvme_ns_ids *ids)
{
	NVMF_LOCK_SCOPE();
	const struct nvmf_subsystem *subsystem = nvmf_subsystem_find(nqn);
	const struct nvmf_ns *ns = subsystem ? nvmf_ns_active(subsystem, nsid) : NULL;

	if (ns)
		*ids = ns->options.ids;
	return ns != NULL;
}

/* ---- Removing ---- */

struct removal {
	struct nvmf_subsystem *subsystem;
	struct nvmf_ns_channel *channel;
	bool idle;
};

/* The caller's storage lock keeps the list of queue pairs still. */
static void remove_channel(void *arg)
{
	struct removal *removal = arg;
	struct nvmf_qpair *qpair;

	nvmf_io_channel_remove(removal->channel);
	LIST_FOREACH(qpair, &removal->subsystem->mapped, mapped_link)
		if (qpair->reactor == core_reactor_self())
			nvmf_io_withdraw(qpair, removal->channel->ns);
	bdev_hurry(removal->channel->storage.channel);
}

static void check_channel(void *arg)
{
	struct removal *removal = arg;

	removal->idle = removal->channel->in_flight == 0;
}

/* Returns the namespace, unless there is none or another thread is removing it. */
static struct nvmf_ns *withdraw(struct nvmf_subsystem *subsystem, uint32_t nsid, bool *gone)
{
	CORE_LOCK_SCOPE(&subsystem->storage_lock);
	struct nvmf_ns *ns = subsystem->namespaces[nsid];
	struct nvmf_ctrlr *ctrlr;

	*gone = !ns;
	if (!ns || ns->removing)
		return NULL;
	pthread_mutex_lock(&nvmf_lock);
	ns->removing = true;
	LIST_FOREACH(ctrlr, &subsystem->ctrlrs, link)
		ctrlr->withdrawn[nsid] = true;
	nvmf_ns_refresh(subsystem, ns);
	pthread_mutex_unlock(&nvmf_lock);
	for (unsigned i = 0; ns->channels && i < core_reactor_count(); i++)
		core_reactor_call(core_reactor_at(i), remove_channel,
				  &(struct removal){ subsystem, &ns->channels[i], false });
	return ns;
}

/* With no lock, since the storage may take any time. */
static void await_idle(struct nvmf_ns *ns)
{
	for (unsigned i = 0; ns->channels && i < core_reactor_count(); i++) {
		struct removal removal = { .channel = &ns->channels[i] };

		while (core_reactor_call(core_reactor_at(i), check_channel, &removal),
		       !removal.idle)
			usleep(IDLE_POLL_US);
	}
}

void nvmf_ns_delete(struct nvmf_subsystem *subsystem, uint32_t nsid)
{
	struct nvmf_qpair *qpair;
	struct nvmf_ns *ns;
	bool gone;

	while (!(ns = withdraw(subsystem, nsid, &gone))) {
		if (gone)
			return;
		usleep(IDLE_POLL_US);
	}
	await_idle(ns);

	CORE_LOCK_SCOPE(&subsystem->storage_lock);
	pthread_mutex_lock(&nvmf_lock);
	subsystem->namespaces[nsid] = NULL;
	pthread_mutex_unlock(&nvmf_lock);
	close_channels(ns);
	LIST_FOREACH(qpair, &subsystem->mapped, mapped_link)
		bdev_handle_unmap(ns->handle, qpair->memory);
	bdev_handle_close(ns->handle);
	free(ns);
	nvmf_target_wake(); /* for listeners that awaited it */
}

void nvmf_ns_remove(const char *nqn, uint32_t nsid)
{
	AUTO_SUBSYSTEM *subsystem = nvmf_subsystem_get(nqn);

	if (subsystem && nsid <= NVMF_NAMESPACES_MAX)
		nvmf_ns_delete(subsystem, nsid);
}
