/* Spelling an address one way. */
#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nvmf_common/address.h"

#define DIGITS "0123456789"

int nvmf_family_of(const char *adrfam)
{
	if (strcasecmp(adrfam, "IPv4") == 0)
		return AF_INET;
	return strcasecmp(adrfam, "IPv6") == 0 ? AF_INET6 : AF_UNSPEC;
}

int nvmf_host_normalize(const char *field, char text[NVME_TEXT_MAX], int *family)
{
	char host[NVME_TEXT_MAX], canonical[INET6_ADDRSTRLEN];
	size_t length = strlen(text);
	int bracket = length > 2 && text[0] == '[' && text[length - 1] == ']';
	struct in6_addr binary;

	snprintf(host, sizeof host, "%.*s", (int)length - 2 * bracket, text + bracket);

	int found = strchr(host, ':') ? AF_INET6 : AF_INET;
	/* An interface's name keeps its letter case. */
	char *zone = found == AF_INET6 ? strchr(host, '%') : NULL;

	if (zone)
		*zone++ = 0;
	if (inet_pton(found, host, &binary) == 1) {
		if (*family != AF_UNSPEC && *family != found)
			return core_fail(-EINVAL,
					 "%s '%s' is not an IPv%d address; correct it or adrfam",
					 field, text, *family == AF_INET ? 4 : 6);
		*family = found;
		inet_ntop(found, &binary, canonical, sizeof canonical);
		snprintf(text, NVME_TEXT_MAX, "%s%s%.16s", canonical, zone ? "%" : "",
			 zone ? zone : "");
		return 0;
	}
	for (char *c = host; *c; c++)
		*c = (char)tolower((unsigned char)*c);
	/* The resolver would take "010.1" for an address, and not the one that was meant. */
	if (bracket || !host[strspn(host, DIGITS ".")] ||
	    host[strspn(host, "abcdefghijklmnopqrstuvwxyz-_." DIGITS)])
		return core_fail(-EINVAL,
				 "%s '%s' is neither an IP address nor a host name; give one, "
				 "without a port",
				 field, text);
	memcpy(text, host, length + 1);
	return 0;
}

int nvmf_port_normalize(const char *field, char *text, size_t size, unsigned lowest)
{
	unsigned long port = strtoul(text, NULL, 10);

	if (text[strspn(text, DIGITS)] || port < lowest || port > UINT16_MAX)
		return core_fail(-EINVAL, "%s '%s' is not a port; give a number from %u to 65535",
				 field, text, lowest);
	snprintf(text, size, "%.0u", (unsigned)port); /* port 0 is the same as none */
	return 0;
}

int nvmf_nqn_check(const char *field, const char *nqn)
{
	if (!nqn[0] || strlen(nqn) > NVMF_NQN_SIZE)
		return core_fail(-EINVAL, "%s '%s' is not an NQN; give one of 1 to %d bytes", field,
				 nqn, NVMF_NQN_SIZE);
	return 0;
}
