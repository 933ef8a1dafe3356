/* Addresses and names on a fabric. `field` is what a message calls the text. */
#pragma once

#include <netinet/in.h>

#include "nvme/nvme.h"

#define NVMF_IO_PORT 4420

union nvmf_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

/* AF_INET for "IPv4" and AF_INET6 for "IPv6", in any letter case; else AF_UNSPEC. */
int nvmf_family_of(const char *adrfam);
/*
 * Respells an IP address or a host name, so that equal ones compare equal. An address must fit
 * `family`, and settles it if it is AF_UNSPEC. No name server is asked.
 */
int nvmf_host_normalize(const char *field, char text[NVME_TEXT_MAX], int *family);
/* Likewise a port, from `lowest` up. Port 0 becomes the empty text. */
int nvmf_port_normalize(const char *field, char *text, size_t size, unsigned lowest);
/* Linux takes any text as a name, so only the length is checked. */
int nvmf_nqn_check(const char *field, const char *nqn);
