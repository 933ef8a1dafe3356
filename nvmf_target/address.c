/* The transports, and the spelling of their addresses. */
#include "nvmf_common/address.h"

#include <netdb.h>
#include <stdio.h>
#include <string.h>

#include "nvmf_target/target.h"

static const struct nvmf_transport *const transports[] = { &nvmf_target_tcp, &nvmf_target_rdma };

const struct nvmf_transport *nvmf_transport_find(const char *trtype)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(transports); i++)
		if (strcasecmp(trtype, transports[i]->name) == 0)
			return transports[i];
	core_error_set("Ferrule's target has no transport '%.32s'; use TCP or RDMA", trtype);
	return NULL;
}

void nvmf_endpoint_describe(struct nvmf_endpoint *endpoint, const struct nvmf_transport *transport,
			    const struct sockaddr *address)
{
	bool is_v6 = address->sa_family == AF_INET6;

	*endpoint = (struct nvmf_endpoint){ 0 };
	snprintf(endpoint->trtype, sizeof endpoint->trtype, "%s", transport->name);
	snprintf(endpoint->adrfam, sizeof endpoint->adrfam, is_v6 ? "IPv6" : "IPv4");
	getnameinfo(address, is_v6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in),
		    endpoint->traddr, sizeof endpoint->traddr, endpoint->trsvcid,
		    sizeof endpoint->trsvcid, NI_NUMERICHOST | NI_NUMERICSERV);
}

int nvmf_endpoint_resolve(const struct nvmf_endpoint *endpoint, struct sockaddr_storage *address)
{
	struct addrinfo *found,
		hints = { .ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV };
	int error = getaddrinfo(endpoint->traddr, endpoint->trsvcid, &hints, &found);

	if (error)
		return core_fail(-EADDRNOTAVAIL, "cannot use address %s: %s; check its interface",
				 endpoint->traddr, gai_strerror(error));
	memcpy(address, found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
	return 0;
}

int nvmf_endpoint_normalize(struct nvmf_endpoint *endpoint, const char *trtype, const char *adrfam,
			    const char *traddr, const char *trsvcid)
{
	const struct nvmf_transport *transport = nvmf_transport_find(trtype ?: "TCP");
	int family = AF_UNSPEC, rc;
	char host[NVME_TEXT_MAX], port[32];

	if (!transport)
		return -EPROTONOSUPPORT;
	snprintf(host, sizeof host, "%s", traddr);
	snprintf(port, sizeof port, "%d", NVMF_IO_PORT);
	if (trsvcid && trsvcid[0])
		snprintf(port, sizeof port, "%s", trsvcid);
	if ((rc = nvmf_host_normalize("traddr", host, &family)) < 0 ||
	    (rc = nvmf_port_normalize("trsvcid", port, sizeof port, 1)) < 0)
		return rc;
	if (family == AF_UNSPEC)
		return core_fail(-EINVAL, "traddr '%s' is a host name; give an IP address", host);
	if (adrfam && adrfam[0] && nvmf_family_of(adrfam) != family)
		return core_fail(-EINVAL, "traddr '%s' is not of adrfam '%.16s'; correct either",
				 host, adrfam);
	*endpoint = (struct nvmf_endpoint){ 0 };
	snprintf(endpoint->trtype, sizeof endpoint->trtype, "%s", transport->name);
	snprintf(endpoint->adrfam, sizeof endpoint->adrfam, family == AF_INET ? "IPv4" : "IPv6");
	snprintf(endpoint->traddr, sizeof endpoint->traddr, "%.63s", host);
	snprintf(endpoint->trsvcid, sizeof endpoint->trsvcid, "%.7s", port);
	return 0;
}
