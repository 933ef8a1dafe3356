/* A drive or target as lspci, nvme-cli or SPDK prints it, respelt as a source. */
#include <ctype.h>
#include <errno.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bdev/modules/nvme/rpc.h"

/* ferrulectl has the same two patterns, to tell these from relative paths. */
#define PCI_ADDRESS "^([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\\.[0-7]$"
#define PASTED                                                                       \
	"^[[:space:]]*((sudo )?nvme connect |-[-a-z]+[ =].* -|nvme-subsys[0-9]+ - |" \
	"Discovery Log |(nqn|transport)=)|"                                          \
	"(^|[[:space:]\"])(trtype|adrfam|traddr|trsvcid|subnqn)\"?[:=]"
#define SPACE " \t\r\n,\"'{}\\"

/* Those before FIRST_OPTION make the URI. */
enum field {
	TRTYPE,
	TRADDR,
	TRSVCID,
	SUBNQN,
	FIRST_OPTION,
	NSID = FIRST_OPTION,
	HOSTNQN,
	HOSTADDR,
	LOSS_TIMEOUT,
	RECONNECT_DELAY,
	FIRST_SWITCH,
	HDGST = FIRST_SWITCH,
	DDGST,
	FIELD_COUNT,
	REMARK = FIELD_COUNT, /* says nothing that we need, in any number of words */
	SECRET,
	UNKNOWN,
};

/* The first name is ours. The others are keys, or flags of `nvme connect`. */
static const char *const names[] = {
	[TRTYPE] = "trtype transport -t",
	[TRADDR] = "traddr -a",
	[TRSVCID] = "trsvcid -s",
	[SUBNQN] = "subnqn nqn -n",
	[NSID] = "nsid ns",
	[HOSTNQN] = "hostnqn -q",
	[HOSTADDR] = "hostaddr host-traddr -w",
	[LOSS_TIMEOUT] = "ctrlr-loss-timeout-sec ctrl-loss-tmo -l",
	[RECONNECT_DELAY] = "reconnect-delay-sec reconnect-delay -c",
	[HDGST] = "hdgst hdr-digest -g",
	[DDGST] = "ddgst data-digest -G",
	[REMARK] = ("adrfam subtype treq sq portid eflags sectype rdma-prtype rdma-qptype rdma-cms "
		    "rdma-pkey src-addr iopolicy discovery generation"),
	[SECRET] = "dhchap-secret -S dhchap-ctrl-secret -C tls-key",
};

static bool matches(const char *pattern, const char *text)
{
	regex_t compiled;

	if (regcomp(&compiled, pattern, REG_EXTENDED | REG_ICASE | REG_NOSUB) != 0)
		return false;

	bool found = regexec(&compiled, text, 0, NULL, 0) == 0;

	regfree(&compiled);
	return found;
}

static size_t key_length(const char *word)
{
	return strcspn(word, SPACE ":=");
}

static enum field find_field(const char *word)
{
	bool is_letter = word[0] == '-' && key_length(word) == 2;
	char key[32];

	word += is_letter ? 0 : strspn(word, "-");
	snprintf(key, sizeof(key), "%.*s", (int)key_length(word), word);
	for (char *c = key; *c && !is_letter; c++)
		*c = (char)(*c == '_' ? '-' : tolower((unsigned char)*c));
	for (enum field field = 0; field < UNKNOWN; field++)
		for (const char *name = names[field]; *name; name += *name == ' ') {
			size_t length = strcspn(name, " ");

			if (length == strlen(key) && strncmp(name, key, length) == 0)
				return field;
			name += length;
		}
	return UNKNOWN;
}

/* The pasted text has commas of its own. Our options start at the first before no key of its. */
static const char *find_options(const char *text)
{
	for (const char *comma = text; (comma = strchr(comma, ',')); comma++) {
		enum field next = find_field(comma + strspn(comma, SPACE));

		if (next == UNKNOWN || next == HDGST || next == DDGST)
			return comma;
	}
	return text + strlen(text);
}

static int set_field(const char *fields[], enum field field, const char *value)
{
	int length = (int)strcspn(names[field], " ");

	if (!value)
		return core_fail(-EINVAL, "the target's %.*s has no value; give one", length,
				 names[field]);
	if (fields[field] && strcmp(fields[field], value) != 0)
		return core_fail(-EINVAL, "the target has more than one %.*s; give one path of it",
				 length, names[field]);
	fields[field] = value;
	return 0;
}

static int read_fields(char *text, const char *fields[])
{
	bool in_remark = false;
	char *rest;
	int rc = 0;

	for (char *word = strtok_r(text, SPACE, &rest); word && rc == 0;
	     word = strtok_r(NULL, SPACE, &rest)) {
		word += strspn(word, "="); /* of the heading of a discovery entry */

		enum field field = find_field(word);
		char *value = word + key_length(word);

		if (field == SECRET)
			return core_fail(-EINVAL,
					 "every user can read a key on a command line; put it in a "
					 "file, and add ,dhchap-key=FILE or ,psk=FILE");
		if (field < FIRST_SWITCH) {
			value += *value != '\0';
			if (!*value && (value = strtok_r(NULL, SPACE, &rest)) &&
			    !strcmp(value, ":"))
				value = strtok_r(NULL, SPACE, &rest);
			rc = set_field(fields, field, value);
		} else if (field < FIELD_COUNT) {
			fields[field] = *value ? value + 1 : "on";
		} else if (matches("^(tcp|rdma|pcie|fc|loop)$", word)) {
			rc = set_field(fields, TRTYPE, word);
		} else if (matches(PCI_ADDRESS, word)) {
			rc = set_field(fields, TRADDR, word);
		} else if (field == UNKNOWN &&
			   (!in_remark || matches("^(-[-a-z]|[a-z_]+[:=])", word)) &&
			   !matches("^(sudo|nvme[0-9]*|connect|nvme-subsys[0-9]+|[-+]+|live|"
				    "connecting|(non-)?optimized)$",
				    word)) {
			return core_fail(
				-EINVAL,
				"Ferrule has no use for \"%.*s\" in a target; leave it out",
				(int)CORE_MIN(key_length(word), 32), word);
		}
		in_remark = field == REMARK ? strlen(value) <= 1 : in_remark && field == UNKNOWN;
	}
	return rc;
}

static int write_source(FILE *out, const char *fields[])
{
	const char *address = fields[TRADDR], *transport = fields[TRTYPE] ?: "";
	bool is_local = strcasecmp(transport, "pcie") == 0;

	if (!address || !transport[0] || (!is_local && !fields[SUBNQN]))
		return core_fail(-EINVAL, "the target has no %s; add it, as in %s",
				 !address	 ? "address"
				 : !transport[0] ? "transport"
						 : "NQN",
				 !address	 ? "traddr:192.0.2.1"
				 : !transport[0] ? "trtype:tcp"
						 : "subnqn:NQN");
	if (is_local) {
		fprintf(out, "pcie://%s", address);
	} else if (matches("^(tcp|rdma)$", transport)) {
		bool needs_brackets =
			strchr(address, ':') != strrchr(address, ':') && address[0] != '[';

		fprintf(out, needs_brackets ? "nvme+%s://[%s]" : "nvme+%s://%s", transport,
			address);
		fprintf(out, "%s%s/%s", fields[TRSVCID] ? ":" : "", fields[TRSVCID] ?: "",
			fields[SUBNQN]);
	} else {
		return core_fail(-ENOTSUP,
				 "Ferrule does not have the transport %.32s; use PCIe, TCP or RDMA",
				 transport);
	}
	for (enum field field = FIRST_OPTION; field < FIELD_COUNT; field++)
		if (fields[field] && (!is_local || field == NSID))
			fprintf(out, ",%.*s=%s", (int)strcspn(names[field], " "), names[field],
				fields[field]);
	return 0;
}

int nvme_rpc_respell_source(const char *text, char **source)
{
	CORE_AUTO_FREE char *first = strndup(text, strcspn(text, ","));

	if (!first)
		return control_fail_memory();

	bool is_address = matches(PCI_ADDRESS, first);

	/* A path or a URI has a slash in its first word. A file of this name wins too. */
	if (first[strcspn(first, "/ \n")] == '/' || !(is_address || matches(PASTED, first)) ||
	    access(first, F_OK) == 0)
		return 0;

	const char *options = find_options(text);
	const char *fields[FIELD_COUNT] = { [TRTYPE] = is_address ? "pcie" : NULL };
	CORE_AUTO_FREE char *pasted = strndup(text, options - text);
	size_t length;
	FILE *out = pasted ? open_memstream(source, &length) : NULL;

	if (!out)
		return control_fail_memory();

	int rc = read_fields(pasted, fields) ?: write_source(out, fields);

	fputs(options, out);
	return (ferror(out) | fclose(out)) != 0 || !*source ? control_fail_memory() : rc;
}
