/*
 * The limits on connections. One that has yet to be admitted to a subsystem is a *stranger*.
 * Strangers make way for newcomers, so that hosts which connect and say nothing keep nobody out.
 */
#include <string.h>
#include <sys/resource.h>

#include "nvmf_target/target.h"

#define CONNECTIONS_MAX 4096
/* Linux opens all of a controller's sockets before it sends the first Connect. */
#define STRANGERS_MAX 1024
#define STRANGERS_PER_ADDRESS 512
#define SUBSYSTEM_CONNECTIONS_MAX 1024
#define SUBSYSTEM_CONNECTIONS_PER_ADDRESS 512
#define DISCOVERY_CONNECTIONS_PER_ADDRESS 32

/* A connection takes two descriptors, and half of the process's are left for the rest of it. */
static unsigned connection_limit(void)
{
	struct rlimit files = { 0 };

	getrlimit(RLIMIT_NOFILE, &files);
	return CORE_MIN(files.rlim_cur / 4, CONNECTIONS_MAX);
}

bool nvmf_admission_make_room(const struct nvmf_endpoint *peer)
{
	struct nvmf_qpair *qpair, *oldest = NULL, *oldest_of_peer = NULL, *discoverer = NULL;
	unsigned all = 0, strangers = 0, of_peer = 0;

	TAILQ_FOREACH(qpair, &nvmf_qpairs, link) {
		all++;
		if (qpair->closing)
			continue;
		if (qpair->admitted) {
			if (!discoverer && qpair->ctrlr->subsystem->is_discovery)
				discoverer = qpair;
			continue;
		}
		strangers++;
		oldest = oldest ?: qpair;
		if (strcmp(qpair->peer.traddr, peer->traddr) == 0) {
			of_peer++;
			oldest_of_peer = oldest_of_peer ?: qpair;
		}
	}
	if (all < connection_limit() && strangers < STRANGERS_MAX &&
	    of_peer < STRANGERS_PER_ADDRESS)
		return true;
	/* An address that has many pays for its own. Discovery admits anyone, so it comes next. */
	if (!(qpair = (2 * of_peer >= strangers ? oldest_of_peer : oldest) ?: discoverer))
		return false;
	nvmf_qpair_log(qpair, "it uses no disk, and must make way for a newer connection");
	nvmf_qpair_close(qpair);
	return true;
}

/* Closed connections count too, since stalled storage can keep them for any time. */
bool nvmf_admission_has_share(const struct nvmf_subsystem *subsystem,
			      const struct nvmf_qpair *qpair)
{
	const struct nvmf_qpair *other;
	unsigned all = 0, of_peer = 0;

	TAILQ_FOREACH(other, &nvmf_qpairs, link) {
		if (!other->ctrlr || other->ctrlr->subsystem != subsystem)
			continue;
		all++;
		of_peer += strcmp(other->peer.traddr, qpair->peer.traddr) == 0;
	}
	return all < SUBSYSTEM_CONNECTIONS_MAX &&
	       of_peer < (subsystem->is_discovery ? DISCOVERY_CONNECTIONS_PER_ADDRESS
						  : SUBSYSTEM_CONNECTIONS_PER_ADDRESS);
}
