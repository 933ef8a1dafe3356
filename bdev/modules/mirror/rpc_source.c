/* Which bdev a move copies, and whether everything that uses it can follow. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "bdev/modules/mirror/rpc.h"
#include "bdev/reopen.h"

/* An error layer or a split takes its name from its base, and so cannot be given another. */
static bool can_change_base(const struct control_object *user)
{
	return user->kind->role == CONTROL_EXPORTS ||
	       ((user->kind->role == CONTROL_PASSES_ON || user->kind->is_envelope) &&
		control_get_string(user->spec.params, "name"));
}

int move_check_origin(const struct control_object *object, const char *disk)
{
	if (object->origin != CONTROL_FROM_FLAG &&
	    (object->origin != CONTROL_FROM_CONFIG || control_state_is_kept()))
		return 0;
	return core_fail(-EPERM,
			 "disk %s: the next start would bring back its old source, from the %s; "
			 "keep disks that are to move in a state file alone",
			 disk, object->origin == CONTROL_FROM_FLAG ? "command line" : "config");
}

int move_check_sole_way(const struct control_object *layer, const char *disk)
{
	char base[BDEV_NAME_MAX + 1];
	const struct control_object *other;

	while (layer && layer->kind->role == CONTROL_PASSES_ON) {
		const struct control_object *under = control_need_find(layer, base);

		if ((other = control_user_find(base, ~0U, layer)))
			return core_fail(-EBUSY,
					 "disk %s: %s %s uses its base %s too; remove that first",
					 disk, other->kind->noun, other->name, base);
		layer = under;
	}
	return 0;
}

int move_find_source(struct control_call *call, const char *disk, struct control_object **provider,
		     char bdev[BDEV_NAME_MAX + 1])
{
	char name[BDEV_NAME_MAX + 1];

	control_disk_find(call, disk, name);
	if (!(*provider = control_provider_find(call, name, bdev)))
		return core_fail(-ENODEV, "there is no disk named %s; `ferrulectl list` shows them",
				 disk);
	for (unsigned depth = 0;
	     *provider && (*provider)->kind->need && can_change_base(*provider);)
		*provider =
			++depth < CONTROL_LAYERS_MAX ? control_need_find(*provider, bdev) : NULL;
	if (!*provider || !control_find_bdev(bdev, name))
		return core_fail(-EAGAIN,
				 "disk %s: its storage is not there; see `ferrulectl list`", disk);

	int rc = move_check_origin(*provider, disk) ?: move_check_sole_way(*provider, disk);

	CONTROL_FOREACH_OBJECT(user) {
		const struct control_object *under = control_need_find(user, name);

		if (rc == 0 && user->kind->names_disk && strcmp(user->name, disk) == 0 && !under)
			rc = core_fail(-ENODEV, "disk %s has lost its storage", disk);
		if (rc < 0 || under != *provider || strcmp(name, bdev) != 0)
			continue;
		rc = can_change_base(user)
			     ? move_check_origin(user, disk)
			     : core_fail(-EBUSY,
					 "disk %s: %s %s is built on bdev %s; remove that first",
					 disk, user->kind->noun, user->name, bdev);
	}
	return rc;
}

json_object *move_fingerprint(struct bdev *bdev)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *image = bdev_image_find(bdev);
	char name[BDEV_NAME_MAX + 1];
	struct bdev_info info;

	bdev_get_info(bdev, &info);

	CONTROL_LOCK_SCOPE();
	const struct control_object *provider = control_provider_find(NULL, info.name, name);

	return control_new_text("%s %016" PRIx64,
				provider ? control_get_string(provider->spec.facts, "uuid") : "",
				image ? bdev_image_get_id(image).identity : 0);
}
