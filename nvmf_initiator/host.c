/* Who this host is to a target: the same after every restart, and the same as to nvme-cli. */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "nvmf_initiator/fabrics.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define BLANKS " \t\r\n"

/* Reads the one word in a file, apart from comments. A missing file has the empty word. */
static int read_word(const char *etc, const char *name, char word[NVME_NQN_LENGTH])
{
	char path[PATH_MAX], text[4096], *lines, *words;

	word[0] = 0;
	snprintf(path, sizeof path, "%s/%s", etc, name);

	FILE *file = fopen(path, "re");

	if (!file && errno == ENOENT)
		return 0;

	size_t size = file ? fread(text, 1, sizeof text, file) : 0;
	int error = !file || ferror(file) ? errno : 0;

	if (file)
		fclose(file);
	if (error)
		return core_fail(-error, "%s: %s; make it readable", path, strerror(error));
	if (size == sizeof text || memchr(text, 0, size))
		return core_fail(-EINVAL, "%s: not a short text; save it as one line of UTF-8",
				 path);
	text[size] = 0;

	char *start = text + (strncmp(text, BYTE_ORDER_MARK, 3) ? 0 : 3);

	for (char *line; (line = strtok_r(start, "\n", &lines)); start = NULL) {
		for (char *next; (next = strtok_r(line, BLANKS, &words)) && *next != '#';
		     line = NULL) {
			if (word[0] || strlen(next) > NVMF_NQN_SIZE)
				return core_fail(-EINVAL,
						 "%s: expected one name of at most %d bytes; "
						 "remove the rest",
						 path, NVMF_NQN_SIZE);
			snprintf(word, NVME_NQN_LENGTH, "%s", next);
		}
	}
	return 0;
}

/* Hashed, because the machine's id is not to be shown to the network. */
static int derive_id(const char *etc, uuid_t id)
{
	static const uuid_t ferrule = { 0x6f, 0x1c, 0x52, 0xd4, 0x8b, 0x07, 0x4e, 0x39,
					0xa5, 0x6e, 0x90, 0x2b, 0xc7, 0x41, 0xf3, 0x88 };
	char machine[NVME_NQN_LENGTH];
	int rc = read_word(etc, "machine-id", machine);

	if (rc < 0)
		return rc;
	if (!machine[0])
		gethostname(machine, sizeof machine);
	uuid_generate_sha1(id, ferrule, machine, strlen(machine));
	return 0;
}

static int find_id(const char *etc, uuid_t id)
{
	char text[NVME_NQN_LENGTH];
	int rc = read_word(etc, "nvme/hostid", text);

	if (rc < 0)
		return rc;
	if (!text[0])
		return derive_id(etc, id);
	if (uuid_parse(text, id) < 0)
		return core_fail(-EINVAL,
				 "%s/nvme/hostid: '%s' is not a UUID; write one with uuidgen", etc,
				 text);
	return 0;
}

int nvmf_host_identify(struct nvme_transport_id *trid, const char *etc)
{
	char id[UUID_STR_LEN], own_nqn[NVME_NQN_LENGTH];
	bool has_id = !uuid_is_null(trid->hostid);
	int rc;

	if (!has_id && (rc = find_id(etc, trid->hostid)) < 0)
		return rc;
	/* A file that is wrong is no bar to a host that is named in its place. */
	if ((rc = read_word(etc, "nvme/hostnqn", own_nqn)) < 0 && !trid->hostnqn[0])
		return rc;
	if (!own_nqn[0]) {
		uuid_unparse_lower(trid->hostid, id);
		snprintf(own_nqn, sizeof own_nqn, "nqn.2014-08.org.nvmexpress:uuid:%s", id);
	}
	if (!trid->hostnqn[0]) {
		memcpy(trid->hostnqn, own_nqn, sizeof own_nqn);
	} else if (!has_id && strcmp(trid->hostnqn, own_nqn) != 0) {
		uuid_t machine;

		/* A target takes two NQNs with one id for the same host. */
		uuid_copy(machine, trid->hostid);
		uuid_generate_sha1(trid->hostid, machine, trid->hostnqn, strlen(trid->hostnqn));
	}
	return 0;
}
