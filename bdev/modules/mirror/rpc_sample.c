/* What a client needs to tell whether two servers' disks are one: names of the storage, and
 * samples. */
#include <errno.h>
#include <stdlib.h>

#include "bdev/blocking.h"
#include "bdev/modules/mirror/rpc.h"

#define SAMPLE_BYTES (16 * CORE_KIB)
#define SAMPLES_MAX 1024

static void add_mark(void *marks, const char *mark)
{
	control_append_string(marks, mark);
}

/* Returns where the bdev starts on its storage, leaving out what encryption has put before it. */
static uint64_t find_offset(struct bdev *bdev)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *stored = bdev_get_stored(bdev);
	CORE_CLEANUP(bdev_put_at) struct bdev *base = bdev_get_base(stored);
	struct bdev_info info;

	bdev_get_info(stored, &info);
	return base ? info.base_offset + find_offset(base) : 0;
}

static void report_storage(json_object *report, struct bdev *bdev)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bottom = bdev_get_bottom(bdev);
	char name[BDEV_NAME_MAX + 1];
	struct bdev_info info;

	bdev_get_info(bottom, &info);
	bdev_list_marks(bottom, add_mark, control_set_array(report, "marks"));
	control_set_string(report, "storage", info.name);
	control_set_int(report, "offset", (int64_t)find_offset(bdev));

	CONTROL_LOCK_SCOPE();
	const struct control_object *provider = control_provider_find(NULL, info.name, name);

	control_set_string(report, "namespace",
			   provider ? control_identity_get(provider, name) : NULL);
}

/* Sample `index` lies at the start of that share of the disk, moved on by the seed. */
static int take_samples(json_object *digests, struct bdev *bdev, unsigned count, uint64_t seed)
{
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *blocking = NULL;
	CORE_AUTO_FREE char *bytes = malloc(SAMPLE_BYTES);
	int rc = bytes ? bdev_blocking_open(bdev, &blocking) : control_fail_memory();
	struct bdev_info info;

	bdev_get_info(bdev, &info);
	for (unsigned index = 0; rc == 0 && index < count; index++) {
		uint64_t share = info.size / BDEV_SECTOR_SIZE / count;
		uint64_t offset =
			(index * share + (index ? seed % (share ?: 1) : 0)) * BDEV_SECTOR_SIZE;
		uint64_t length = CORE_MIN(SAMPLE_BYTES, info.size - offset);
		char text[UUID_STR_LEN];
		uuid_t digest;

		if ((rc = bdev_blocking_do(blocking, BDEV_OP_READ, offset, length, bytes,
					   BDEV_IO_UNLIMITED)) < 0)
			break;
		uuid_generate_sha1(digest, (uuid_t){ 0 }, bytes, length);
		uuid_unparse_lower(digest, text);
		control_append_string(digests, text);
	}
	return rc;
}

int move_sample(struct control_call *call)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	int64_t count = control_get_int(call->params, "count", 0);
	int rc = bdev_rpc_find(control_get_string(call->params, "name"), &bdev);

	if (rc < 0)
		return rc;
	if (count > SAMPLES_MAX)
		return core_fail(-EINVAL, "count: give at most %d", SAMPLES_MAX);
	call->result = control_new_object();
	report_storage(call->result, bdev);

	json_object *digests = control_set_array(call->result, "digests");

	return count ? take_samples(digests, bdev, count, control_get_int(call->params, "seed", 0))
		     : 0;
}
