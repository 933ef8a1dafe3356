/* An image as a bdev. Its own workers do all the reading and decompressing, and no reactor. */
#include "bdev/modules/qcow2/qcow2.h"

#include <stdlib.h>
#include <sys/resource.h>

#include "bdev/module.h"
#include "bdev/modules/qcow2/image.h"

#define MAX_WORKERS 8
#define WORKER_NICENESS 10

struct qcow2_device {
	struct qcow2_image *image;
	struct core_workers *workers;
	struct bdev_monitor monitor;
	struct core_ratelimit log_limit;
};

/* Lives in a request's scratch space. */
struct __attribute__((may_alias)) qcow2_job {
	struct core_job job;
	struct qcow2_device *device;
	int status;
};

_Static_assert(sizeof(struct qcow2_job) <= sizeof(((struct bdev_io *)0)->scratch), "job too large");

/* A worker keeps off the reactors' cores or, where they have them all, gives way to them. */
static void avoid_reactors(void)
{
	static __thread bool is_done;
	cpu_set_t cores;

	if (is_done)
		return;
	is_done = true;
	core_spare_cores(&cores);
	sched_setaffinity(0, sizeof(cores), &cores);
	setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, getpid()) + WORKER_NICENESS);
}

static int check_unchanged(struct qcow2_device *device)
{
	int rc = qcow2_image_check(device->image);

	if (rc == -ESTALE)
		bdev_trouble_set(&device->monitor, BDEV_TROUBLE_REPLACED,
				 "put the original back with cp -p, and restart the server",
				 "%s, so its reads fail", core_error());
	else if (rc == 0)
		bdev_trouble_clear(&device->monitor, BDEV_TROUBLE_REPLACED);
	return rc;
}

static void job_run(struct core_job *job)
{
	struct qcow2_job *work = (struct qcow2_job *)job;
	struct qcow2_device *device = work->device;
	const struct bdev_io *io = CORE_CONTAINER_OF(job, struct bdev_io, scratch);
	uint64_t offset = io->offset;
	int rc = 0;

	avoid_reactors();
	for (unsigned i = 0; i < io->iov_count && rc == 0; offset += io->iov[i++].iov_len)
		rc = qcow2_image_read(device->image, io->iov[i].iov_base, io->iov[i].iov_len,
				      offset);
	/* Afterwards, since a writer changes the file's time before its bytes. */
	rc = check_unchanged(device) ?: rc;
	if (rc < 0 && core_ratelimit_pass(&device->log_limit))
		core_log(CORE_LOG_ERROR, "a read failed: %s", core_error());
	work->status = rc < 0 ? -EIO : 0;
}

static void job_done(struct core_job *job)
{
	bdev_io_complete(CORE_CONTAINER_OF(job, struct bdev_io, scratch),
			 ((struct qcow2_job *)job)->status);
}

static void submit(void *channel, struct bdev_io *io)
{
	struct qcow2_job *work = (struct qcow2_job *)io->scratch;

	if (io->op == BDEV_OP_FLUSH) {
		bdev_io_complete(io, 0);
		return;
	}
	*work = (struct qcow2_job){ .job = { .run = job_run, .done = job_done },
				    .device = channel };
	core_workers_submit(work->device->workers, &work->job);
}

static void check(void *device)
{
	check_unchanged(device);
}

/* A run that ends within a sector, as the last one may, leaves that sector as data. */
static int get_extent(void *opened, const char *since, uint64_t offset, struct bdev_extent *extent)
{
	struct qcow2_device *device = opened;

	if (since)
		return 0;

	int rc = qcow2_image_get_extent(device->image, offset, &extent->length, &extent->zero);

	if (extent->length < BDEV_SECTOR_SIZE)
		*extent = (struct bdev_extent){ .length = BDEV_SECTOR_SIZE, .changed = true };
	extent->hole = extent->zero;
	return check_unchanged(device) ?: rc;
}

static void destroy(void *opened)
{
	struct qcow2_device *device = opened;

	core_workers_destroy(device->workers);
	qcow2_image_close(device->image);
	free(device);
}

static const struct bdev_module module = {
	.name = "qcow2",
	.product = "Read-only image",
	.submit = submit,
	.check = check,
	.get_extent = get_extent,
	.destroy = destroy,
};

int bdev_qcow2_create(const struct bdev_qcow2_options *options, uuid_t identity)
{
	struct qcow2_device *device = calloc(1, sizeof(*device));
	unsigned flags = (options->is_raw ? QCOW2_RAW : 0) |
			 (options->follow_backing ? QCOW2_FOLLOW_BACKING : 0);

	if (!device)
		return core_fail(-ENOMEM, "%s: out of memory", options->path);

	struct bdev_definition definition = {
		.module = &module,
		.device = device,
		.info = { .name = options->name,
			  .block_size = BDEV_SECTOR_SIZE,
			  .numa_node = -1,
			  .read_only = true },
		.limits = { .max_transfer = CORE_MIB },
		.monitor = &device->monitor,
	};
	int rc = qcow2_image_open(options->path, flags, &device->image)
			 ?: core_workers_create(module.name, MAX_WORKERS, &device->workers);

	if (rc == 0) {
		qcow2_image_identify(device->image, identity);
		uuid_copy(definition.info.uuid, options->uuid);
		definition.info.size = core_align_up(device->image->header.size, BDEV_SECTOR_SIZE);
		rc = bdev_register(&definition);
	}
	if (rc < 0)
		destroy(device);
	return rc;
}
