/* Checking a target's address, and finding the routes to it. */
#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nvmf_initiator/fabrics.h"

int nvmf_normalize(struct nvme_options *options)
{
	struct nvme_transport_id *trid = &options->trid;
	bool discovery_port = options->admin_only && strcasecmp(trid->trtype, "TCP") == 0;
	int family = nvmf_family_of(trid->adrfam), rc;

	if (trid->adrfam[0] && family == AF_UNSPEC)
		return core_fail(-EINVAL, "adrfam '%s' is unknown; use IPv4 or IPv6", trid->adrfam);
	if (!trid->trsvcid[0])
		snprintf(trid->trsvcid, sizeof trid->trsvcid, "%d",
			 discovery_port ? NVME_DISC_IP_PORT : NVMF_IO_PORT);
	if (!trid->subnqn[0] && options->admin_only)
		snprintf(trid->subnqn, sizeof trid->subnqn, NVME_DISC_SUBSYS_NAME);
	if ((rc = nvmf_host_normalize("traddr", trid->traddr, &family)) < 0 ||
	    (trid->hostaddr[0] &&
	     (rc = nvmf_host_normalize("hostaddr", trid->hostaddr, &family)) < 0) ||
	    (rc = nvmf_port_normalize("trsvcid", trid->trsvcid, sizeof trid->trsvcid, 1)) < 0 ||
	    (rc = nvmf_port_normalize("hostsvcid", trid->hostsvcid, sizeof trid->hostsvcid, 0)) <
		    0 ||
	    (rc = nvmf_nqn_check("subnqn", trid->subnqn)) < 0 ||
	    (rc = nvmf_host_identify(trid, "/etc")) < 0 ||
	    (rc = nvmf_nqn_check("hostnqn", trid->hostnqn)) < 0)
		return rc;
	if (family != AF_UNSPEC)
		snprintf(trid->adrfam, sizeof trid->adrfam, family == AF_INET ? "IPv4" : "IPv6");
	return 0;
}

/* ---- Resolution: getaddrinfo() cannot be interrupted, so it gets a thread to be left behind ----
 */

struct question {
	struct nvme_transport_id trid;
	int fd; /* for the answer */
};

struct answer {
	struct nvmf_routes routes;
	int error; /* from getaddrinfo(), if there is no route */
	bool source_at_fault;
};

static int find_source(const struct nvme_transport_id *trid, struct nvmf_route *route)
{
	struct addrinfo *found, hints = { .ai_family = route->target.any.sa_family,
					  .ai_socktype = SOCK_STREAM,
					  .ai_flags = AI_PASSIVE | AI_NUMERICSERV };

	if (!trid->hostaddr[0] && !trid->hostsvcid[0])
		return 0;

	int error = getaddrinfo(trid->hostaddr[0] ? trid->hostaddr : NULL,
				trid->hostsvcid[0] ? trid->hostsvcid : "0", &hints, &found);

	if (error)
		return error;
	memcpy(&route->source, found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
	return 0;
}

static void *answer_question(void *arg)
{
	CORE_AUTO_FREE struct question *question = arg;
	const struct nvme_transport_id *trid = &question->trid;
	struct addrinfo *found = NULL, hints = { .ai_family = nvmf_family_of(trid->adrfam),
						 .ai_socktype = SOCK_STREAM,
						 .ai_flags = AI_NUMERICSERV };
	struct answer answer = { .error =
					 getaddrinfo(trid->traddr, trid->trsvcid, &hints, &found) };
	struct nvmf_routes *routes = &answer.routes;

	answer.source_at_fault = !answer.error;
	for (struct addrinfo *at = found; at && routes->count < NVMF_ROUTES_MAX; at = at->ai_next) {
		memcpy(&routes->at[routes->count].target, at->ai_addr, at->ai_addrlen);
		answer.error = find_source(trid, &routes->at[routes->count]);
		routes->count += !answer.error;
	}
	if (found)
		freeaddrinfo(found);
	send(question->fd, &answer, sizeof answer, MSG_NOSIGNAL);
	close(question->fd);
	return NULL;
}

/* Returns the descriptor on which the answer comes. */
static int ask(const struct nvme_link *link)
{
	struct question *question = malloc(sizeof *question);
	pthread_t thread;
	int ends[2];

	if (!question || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0) {
		free(question);
		return core_fail(-errno, "%s: cannot look up the address: %m", link->name);
	}
	*question = (struct question){ .trid = link->options->trid, .fd = ends[1] };

	int rc = core_thread_start(&thread, "resolver", answer_question, question);

	if (rc < 0) {
		close(ends[0]);
		close(ends[1]);
		free(question);
		return rc;
	}
	pthread_detach(thread);
	return ends[0];
}

int nvmf_resolve(struct nvme_link *link, struct nvmf_routes *routes)
{
	const struct nvme_transport_id *trid = &link->options->trid;
	uint64_t deadline = core_clock() + link->options->policy.connect_timeout_ns;
	struct answer answer = { .error = EAI_AGAIN };
	CORE_AUTO_CLOSE int fd = ask(link);
	int rc = fd < 0 ? fd : nvme_link_wait(link, fd, POLLIN, deadline);

	if (rc < 0 && rc != -ETIMEDOUT)
		return rc;
	if (recv(fd, &answer, sizeof answer, MSG_DONTWAIT) < 0 || answer.routes.count == 0)
		return core_fail(-EHOSTUNREACH,
				 "%s: cannot resolve '%s': %s; check the name, or give an address",
				 link->name, answer.source_at_fault ? trid->hostaddr : trid->traddr,
				 gai_strerror(answer.error));
	*routes = answer.routes;
	return 0;
}
