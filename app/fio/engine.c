/* What fio loads: the engine's options and its table of calls. */
#include "app/fio/engine.h"

#include <optgroup.h>

#define OPTION(field, option, other_name, text)                 \
	{                                                       \
		.name = (option),                               \
		.lname = (option),                              \
		.alias = (other_name),                          \
		.type = FIO_OPT_STR_STORE,                      \
		.help = (text),                                 \
		.off1 = offsetof(struct engine_options, field), \
		.category = FIO_OPT_C_ENGINE,                   \
		.group = FIO_OPT_G_INVALID,                     \
	}
#define IGNORED(option) OPTION(ignored, option, NULL, "Ignored; it sets up SPDK's engine")
#define LACKING(field, option) OPTION(field, option, NULL, "Refused; only SPDK's engine has it")

static struct fio_option options[] = {
	OPTION(config, "ferrule_conf", NULL, "The JSON config that makes the bdevs"),
	OPTION(config, "spdk_json_conf", "spdk_conf", "The same as ferrule_conf"),
	IGNORED("spdk_mem"),
	IGNORED("spdk_single_seg"),
	IGNORED("env_context"),
	IGNORED("log_flags"),
	LACKING(rpc_address, "spdk_rpc_listen_addr"),
	LACKING(zone_reset, "initial_zone_reset"),
	LACKING(zone_append, "zone_append"),
	{ 0 },
};

/*
 * By default fio takes one completion a call, and counts the others' wait for it as latency. A job
 * with `thinktime` keeps that default, since it pauses once for each call.
 */
static void reap_in_batches(struct thread_options *o)
{
	if (!o->thinktime && !fio_option_is_set(o, iodepth_batch_complete_min) &&
	    !fio_option_is_set(o, iodepth_batch_complete_max))
		o->iodepth_batch_complete_max = o->iodepth;
}

/* It runs on fio's main thread before any job starts, unless create_serialize is 0. */
static int setup(struct thread_data *td)
{
	int rc = engine_check_job(td);

	/* For these two, fio would use a descriptor that does not exist. A bdev has no cache to
	 * fill. */
	td->o.pre_read = 0;
	td->o.end_fsync |= td->o.fsync_on_close;
	td->o.fsync_on_close = 0;
	reap_in_batches(&td->o);
	return rc < 0 ? engine_run_fail(td, rc) : 0;
}

/* Closing needs nothing, and unlink=1 must not delete a file that has the name of the bdev. */
static int keep_file(struct thread_data *td, struct fio_file *file)
{
	return 0;
}

struct ioengine_ops ioengine = {
	.name = "ferrule",
	.version = FIO_IOOPS_VERSION,
	.flags = FIO_DISKLESSIO | FIO_NODISKUTIL | FIO_NOEXTEND | FIO_RAWIO | FIO_MEMALIGN |
		 FIO_ASYNCIO_SETS_ISSUE_TIME,
	.setup = setup,
	.init = engine_job_init,
	.post_init = engine_job_start,
	.cleanup = engine_job_cleanup,
	.open_file = engine_job_open_file,
	.close_file = keep_file,
	.unlink_file = keep_file,
	.iomem_alloc = engine_job_alloc_buffers,
	.iomem_free = engine_job_free_buffers,
	.queue = engine_job_queue,
	.commit = engine_job_commit,
	.getevents = engine_job_reap,
	.event = engine_job_event,
	.options = options,
	.option_struct_size = sizeof(struct engine_options),
};
