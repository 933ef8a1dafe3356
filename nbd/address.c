/* NBD's URIs, as its clients take them. */
#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nbd/nbd.h"

#define TCP_PREFIX "nbd://"
#define UNIX_PREFIX "nbd+unix://"
#define SOCKET_QUERY "?socket="

/* Undoes percent-encoding. `max` does not count the end of the string. */
static int decode(const char *what, const char *text, size_t length, char *out, size_t max)
{
	size_t count = 0;

	for (size_t i = 0; i < length; i++) {
		char c = text[i];

		if (c == '%') {
			bool is_hex = i + 2 < length && isxdigit((unsigned char)text[i + 1]) &&
				      isxdigit((unsigned char)text[i + 2]);

			if (!is_hex ||
			    !(c = (char)strtol((char[]){ text[i + 1], text[i + 2], 0 }, NULL, 16)))
				return core_fail(-EINVAL, "the %s has a stray %%; write it as %%25",
						 what);
			i += 2;
		}
		if (count == max)
			return core_fail(-ENAMETOOLONG,
					 "the %s is over %zu bytes; use a shorter one", what, max);
		out[count++] = c;
	}
	out[count] = '\0';
	return 0;
}

static int parse_socket(const char *query, struct nbd_address *address)
{
	char path[PATH_MAX];

	if (strncasecmp(query, SOCKET_QUERY, strlen(SOCKET_QUERY)) != 0 || strchr(query, '&') ||
	    !query[strlen(SOCKET_QUERY)])
		return core_fail(-EINVAL, "write " UNIX_PREFIX "/[NAME]" SOCKET_QUERY "PATH");
	query += strlen(SOCKET_QUERY);

	int rc = decode("path", query, strlen(query), path, sizeof(path) - 1);

	if (rc < 0)
		return rc;

	CORE_AUTO_FREE char *directory = path[0] == '/' ? NULL : getcwd(NULL, 0);
	const char *rest = path + (strncmp(path, "./", 2) == 0 ? 2 : 0);

	if (snprintf(address->socket, sizeof(address->socket), "%s%s%s", directory ?: "",
		     directory && directory[1] ? "/" : "", rest) > CORE_SOCKET_PATH_MAX)
		return core_fail(-ENAMETOOLONG,
				 "the socket's whole path is over %d bytes; use a shorter one",
				 CORE_SOCKET_PATH_MAX);
	return 0;
}

static int parse_host(const char *text, const char *end, struct nbd_address *address)
{
	bool is_bracketed = *text == '[';
	const char *host = text + is_bracketed;
	const char *host_end = host + strcspn(host, is_bracketed ? "]/?" : ":/?");
	const char *colon = host_end + (is_bracketed && *host_end == ']');
	char *port_end = NULL;
	unsigned long port = *colon == ':' && isdigit((unsigned char)colon[1])
				     ? strtoul(colon + 1, &port_end, 10)
				     : 0;

	if (host == host_end || (is_bracketed && *host_end != ']') || strchr(end, '?') ||
	    (colon != end && (port_end != end || port == 0 || port > UINT16_MAX)))
		return core_fail(-EINVAL,
				 "write " TCP_PREFIX "HOST[:PORT][/NAME], with a port from 1 "
				 "to 65535 and an IPv6 address in brackets");
	address->port = port;
	return decode("host", host, host_end - host, address->host, NBD_HOST_MAX);
}

static int parse(const char *url, struct nbd_address *address)
{
	bool is_unix = strncasecmp(url, UNIX_PREFIX, strlen(UNIX_PREFIX)) == 0;

	if (!is_unix && strncasecmp(url, TCP_PREFIX, strlen(TCP_PREFIX)) != 0)
		return core_fail(-EINVAL, "start it with " TCP_PREFIX " or " UNIX_PREFIX);

	const char *authority = url + strlen(is_unix ? UNIX_PREFIX : TCP_PREFIX);
	const char *path = authority + strcspn(authority, "/?");
	const char *name = path + (*path == '/'), *query = name + strcspn(name, "?");
	int rc = is_unix ? parse_socket(path == authority ? query : "", address)
			 : parse_host(authority, path, address);

	return rc ?: decode("name", name, query - name, address->name, NBD_NAME_MAX);
}

int nbd_address_parse(const char *url, struct nbd_address *address)
{
	*address = (struct nbd_address){ 0 };

	int rc = parse(url, address);

	return rc < 0 ? core_fail(rc, "URL %.200s: %s", url, core_error()) : 0;
}

static void encode(FILE *out, const char *text)
{
	for (const unsigned char *c = (const unsigned char *)text; *c; c++)
		fprintf(out,
			isascii(*c) && (isalnum(*c) || strchr("-._~/:@", *c)) ? "%c" : "%%%02X",
			*c);
}

char *nbd_address_format(const struct nbd_address *address)
{
	bool is_ipv6 = strchr(address->host, ':');
	char *url = NULL;
	size_t size;
	FILE *out = open_memstream(&url, &size);

	if (!out)
		return NULL;
	fputs(address->socket[0] ? UNIX_PREFIX : is_ipv6 ? TCP_PREFIX "[" : TCP_PREFIX, out);
	encode(out, address->host);
	fputs(is_ipv6 ? "]" : "", out);
	if (address->port)
		fprintf(out, ":%u", address->port);
	fputs(address->socket[0] || address->name[0] ? "/" : "", out);
	encode(out, address->name);
	fputs(address->socket[0] ? SOCKET_QUERY : "", out);
	encode(out, address->socket);
	fclose(out);
	return url;
}
