/* Finds the mistakes in a job before it starts, so that each gets one message. */
#include "app/fio/engine.h"
#include "bdev/rpc.h"

#define NAMES_SHOWN 8

static int refuse_unknown(const struct thread_data *td, const char *name)
{
	struct bdev **bdevs = bdev_list();
	char names[NAMES_SHOWN * 70] = "";
	int length = 0;

	for (unsigned i = 0; bdevs && bdevs[i] && i <= NAMES_SHOWN; i++) {
		struct bdev_info info;

		bdev_get_info(bdevs[i], &info);
		length += sprintf(names + length, "%s%.64s", i ? ", " : "",
				  i < NAMES_SHOWN ? info.name : "...");
	}
	bdev_list_free(bdevs);
	if (!length)
		return core_fail(-ENODEV, "the config makes no bdev; add one to it");
	if (!td->o.filename && !td->o.read_iolog_file)
		return core_fail(-ENODEV, "job %s names no bdev; set filename to one of: %s",
				 td->o.name, names);
	return core_fail(-ENODEV, "bdev %s does not exist; set filename to one of: %s", name,
			 names);
}

static int check_multiple(const struct bdev_info *info, const char *option, uint64_t bytes)
{
	if (bytes % info->block_size == 0)
		return 0;
	return core_fail(-EINVAL,
			 "bdev %s: %s=%" PRIu64 " splits its blocks; give a multiple of %u",
			 info->name, option, bytes, info->block_size);
}

/* fio's sizes are multiples of the least one, and its random offsets of `ba`. */
static int check_alignment(struct thread_data *td, struct fio_file *file,
			   const struct bdev_info *info)
{
	const struct thread_options *o = &td->o;
	const bool used[DDIR_RWDIR_CNT] = { td_read(td) || o->bs_is_seq_rand,
					    td_write(td) || o->bs_is_seq_rand, td_trim(td) };
	int rc;

	for (int ddir = 0; ddir < DDIR_RWDIR_CNT; ddir++) {
		if (!used[ddir])
			continue;
		if (o->bs_unaligned && o->min_bs[ddir] != o->max_bs[ddir])
			return core_fail(-EINVAL,
					 "bdev %s: bs_unaligned splits its blocks; remove it",
					 info->name);
		if ((rc = check_multiple(info, "bs", o->min_bs[ddir])) < 0 ||
		    (td_random(td) && (rc = check_multiple(info, "blockalign", o->ba[ddir])) < 0))
			return rc;
	}
	if ((rc = check_multiple(info, "the skip of rw", llabs(o->ddir_seq_add))) < 0)
		return rc;
	return check_multiple(info, "offset", get_start_offset(td, file));
}

int engine_check_file(struct thread_data *td, struct fio_file *file, struct bdev **found)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(file->file_name);
	struct bdev_info info;
	int rc;

	if (!bdev)
		return refuse_unknown(td, file->file_name);
	bdev_get_info(bdev, &info);
	file->filetype = FIO_TYPE_BLOCK;
	file->real_file_size = info.size;
	fio_file_set_size_known(file);
	if (info.read_only && (td_write(td) || td_trim(td)) && !td->o.verify_only)
		return core_fail(
			-EROFS,
			"bdev %s is read-only; only read it, or make it writable in the config",
			info.name);
	if ((rc = check_alignment(td, file, &info)) < 0)
		return rc;
	*found = bdev_get(bdev);
	return 0;
}

/* In SPDK's job files, filename=* is every bdev that no other is stacked on. */
static int name_all_bdevs(struct thread_data *td)
{
	struct bdev **bdevs = bdev_list();
	bool first = true;

	if (!bdevs)
		return core_fail(-ENOMEM, "out of memory");
	for (struct bdev **bdev = bdevs; *bdev; bdev++) {
		struct bdev_info info;

		bdev_get_info(*bdev, &info);
		if (bdev_rpc_is_claimed(info.name))
			continue;
		if (first) {
			fio_file_free(td->files[0]);
			td->files_index = td->o.nr_files = 0;
		}
		first = false;
		add_file(td, info.name, 0, 1);
		td->o.open_files = td->o.nr_files;
	}
	bdev_list_free(bdevs);
	return 0;
}

static int check_options(struct thread_options *o)
{
	if (!o->use_thread)
		return core_fail(-EINVAL,
				 "jobs share their bdevs, so they must be threads; add thread=1");
	if (o->io_submit_mode == IO_MODE_OFFLOAD)
		return core_fail(-EINVAL,
				 "each job submits on its own thread; remove io_submit_mode");
	if (fio_option_is_set(o, mem_type))
		return core_fail(-EINVAL,
				 "the engine makes buffers that devices can reach; remove iomem");
	if (o->zone_mode == ZONE_MODE_ZBD)
		return core_fail(-EINVAL, "a bdev has no zones; remove zonemode=zbd");
	return 0;
}

static bool is_on(const char *value)
{
	return value && strcmp(value, "0") != 0;
}

static int check_spdk_options(const struct engine_options *options)
{
	if (options->rpc_address)
		return core_fail(-ENOTSUP,
				 "SPDK's engine has an RPC socket, and Ferrule's does not; "
				 "remove spdk_rpc_listen_addr");
	if (is_on(options->zone_reset) || is_on(options->zone_append))
		return core_fail(-ENOTSUP, "SPDK has zoned disks, and Ferrule does not; remove "
					   "initial_zone_reset and zone_append");
	return 0;
}

int engine_check_job(struct thread_data *td)
{
	int rc;

	/* fio checks only the version of the table of calls. This field lies past most that move.
	 */
	if (td->io_ops != &ioengine) {
		log_err("fio: error: the engine was built for another fio; rebuild it with this "
			"one's source\n");
		exit(EXIT_FAILURE);
	}
	if ((rc = check_options(&td->o) ?: check_spdk_options(td->eo)) < 0 ||
	    (rc = engine_run_prepare(td)) < 0)
		return rc;
	if (td->files_index == 1 && strcmp(td->files[0]->file_name, "*") == 0)
		rc = name_all_bdevs(td);
	for (unsigned i = 0; i < td->files_index && rc == 0; i++) {
		CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;

		rc = engine_check_file(td, td->files[i], &bdev);
	}
	return rc;
}
