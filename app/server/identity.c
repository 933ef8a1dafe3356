/* Which NVMe namespace each saved bdev is, so that no other is ever served under its name. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "app/control/nvme.h"
#include "app/control/saved.h"
#include "app/server/server.h"

#define IDENTITY_MAX 256

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static json_object *identities; /* texts, by key_of() */

static char *append_id(char *end, const char *label, const uint8_t *id, size_t size)
{
	static const uint8_t none[16];

	if (memcmp(id, none, size) == 0)
		return end;
	end += sprintf(end, "%s=", label);
	for (size_t i = 0; i < size; i++)
		end += sprintf(end, "%02x", id[i]);
	return stpcpy(end, " ");
}

static void describe(const struct nvme_ns_info *ns, const struct nvme_ctrlr_info *path,
		     char text[IDENTITY_MAX])
{
	char *end = append_id(text, "uuid", ns->ids.uuid, sizeof(ns->ids.uuid));

	end = append_id(end, "nguid", ns->ids.nguid, sizeof(ns->ids.nguid));
	end = append_id(end, "eui64", ns->ids.eui64, sizeof(ns->ids.eui64));
	/* Some drives all have the same identifiers, but a target may make up its serial at boot.
	 */
	if (end == text || strcmp(path->options.trid.trtype, "PCIe") == 0)
		end += sprintf(end, "serial=%s nsid=%u ", path->serial, ns->nsid);
	sprintf(end, "block_size=%u", ns->block_size);
}

static bool is_saved(const char *name)
{
	return control_saved_makes(name, CONTROL_SAVED_DONE | CONTROL_SAVED_OWED);
}

/* A disk of --disk goes by the whole argument, so that changing that starts afresh. */
static const char *key_of(const char *name)
{
	for (size_t i = 0; i < server_options.disk_count; i++)
		if (strcmp(server_options.disks[i].name, name) == 0 && !is_saved(name))
			return server_options.disks[i].text;
	return name;
}

static bool is_wanted(const char *key)
{
	for (size_t i = 0; i < server_options.disk_count; i++)
		if (strcmp(server_options.disks[i].text, key) == 0)
			return control_saved_makes(server_options.disks[i].name,
						   CONTROL_SAVED_FLAGS);
	return is_saved(key);
}

static int admit(const char *name, const struct nvme_ns_info *ns,
		 const struct nvme_ctrlr_info *path)
{
	CORE_LOCK_SCOPE(&lock);
	const char *key = key_of(name), *saved = control_get_string(identities, key);
	char found[IDENTITY_MAX];

	describe(ns, path, found);
	if (!saved || strcmp(saved, found) == 0)
		return 0;
	return core_fail(
		-ESTALE,
		"bdev %s: the state file has it as [%s], but %s has [%s]; put the right drive "
		"there, or to serve this one %s",
		name, saved, path->options.trid.traddr, found,
		key == name ? "detach and attach the controller" : "remove its line from the file");
}

void server_identities_enforce(void)
{
	identities = json_object_new_object();
	bdev_nvme_set_guard(admit);
}

int server_identities_load(json_object *saved)
{
	CORE_LOCK_SCOPE(&lock);

	json_object_object_foreach(saved, name, text) {
		if (!json_object_is_type(text, json_type_string))
			return core_fail(-EINVAL, "the identity of %.64s is not a string", name);
		control_set_string(identities, name, json_object_get_string(text));
	}
	return 0;
}

json_object *server_identities_update(void)
{
	CONTROL_AUTO_NVME_LIST struct bdev_nvme_ctrlr_info *list = NULL;
	json_object *copy = NULL;
	char text[IDENTITY_MAX];

	bdev_nvme_list(NULL, &list);

	CORE_LOCK_SCOPE(&lock);
	/* json-c's loop allows its own key to be deleted. */
	json_object_object_foreach(identities, name, unused) {
		(void)unused;
		if (!is_wanted(name))
			json_object_object_del(identities, name);
	}
	for (const struct bdev_nvme_ctrlr_info *item = list; item; item = item->next) {
		const struct nvme_ctrlr_info *path = item->paths;

		while (path + 1 < item->paths + item->path_count && !path->connections)
			path++;
		for (unsigned i = 0; item->path_count > 0 && i < item->disk_count; i++) {
			const char *key = key_of(item->disks[i].name);

			describe(&item->disks[i].ns, path, text);
			if (!control_get_string(identities, key) && is_wanted(key))
				control_set_string(identities, key, text);
		}
	}
	json_object_deep_copy(identities, &copy, NULL);
	return copy;
}
