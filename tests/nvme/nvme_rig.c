#include "tests/nvme/nvme_rig.h"
#include "bdev/modules/nvme/nvme.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BLOCK 4096
#define MAX_DEPTH 128

void rig_create(struct rig *rig, const char *trtype)
{
	struct sim_namespace *ns = &rig->state.namespaces[0];
	struct nvme_transport_id *trid = &rig->options.path.trid;

	ns->block_shift = ns->block_shift ?: 9;
	ns->blocks = ns->blocks ?: RIG_SIZE >> ns->block_shift;
	ns->identity = 1;
	ns->media = rig->media = calloc(1, RIG_SIZE);
	rig->sim = sim_create("a", &rig->state);
	rig->options.name = "c";
	rig->options.path.policy = nvme_default_policy;
	rig->options.path.policy.reconnect_delay_ns = 10 * CORE_MSEC;
	snprintf(trid->trtype, sizeof(trid->trtype), "%s", trtype);
	snprintf(trid->traddr, sizeof(trid->traddr), "a");
}

void rig_attach(struct rig *rig)
{
	CU_ASSERT_EQUAL_FATAL(bdev_nvme_attach(&rig->options), 0);
	unit_disk_open(&rig->disk, "cn1", 1);
}

void rig_destroy(struct rig *rig)
{
	bdev_nvme_detach_all();
	CU_ASSERT_FALSE(rig_has_bdev("cn1"));
	if (rig->disk.bdev)
		unit_disk_close(&rig->disk);
	sim_destroy(rig->sim);
	free(rig->media);
}

struct nvme_ctrlr_info rig_info(void)
{
	struct bdev_nvme_ctrlr_info *list;

	CU_ASSERT_EQUAL_FATAL(bdev_nvme_list("c", &list), 0);

	struct nvme_ctrlr_info info = list->paths[0];

	bdev_nvme_list_free(list);
	return info;
}

bool rig_has_bdev(const char *name)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);

	return bdev;
}

void rig_start(struct rig *rig, struct rig_request *request, enum bdev_op op, unsigned flags)
{
	bool data = op <= BDEV_OP_WRITE;

	memset(request->data, 0x5a, sizeof(request->data));
	request->iov = (struct iovec){ request->data, sizeof(request->data) };
	request->request.io = (struct bdev_io){
		.op = op,
		.flags = flags | (data ? BDEV_IO_COPY : 0),
		.length = op == BDEV_OP_FLUSH ? 0 : sizeof(request->data),
		.iov = &request->iov,
		.iov_count = data,
	};
	unit_disk_start(&rig->disk, &request->request);
}

int rig_do(struct rig *rig, enum bdev_op op)
{
	struct rig_request request;

	rig_start(rig, &request, op, 0);
	return unit_disk_finish(&request.request);
}

/* ---- Load ---- */

struct stream {
	struct bdev_io io;
	struct iovec iov;
	uint64_t stamp;
	struct worker *worker;
};

struct worker {
	struct unit_disk disk;
	struct rig_load *load;
	atomic_uint completed;
	struct stream streams[MAX_DEPTH];
};

struct rig_load {
	struct core_dma_region *buffers;
	unsigned depth;
	atomic_bool stopping;
	atomic_uint running, failed, wrong;
	struct worker workers[2];
};

static void stream_next(struct bdev_io *io)
{
	struct stream *stream = CORE_CONTAINER_OF(io, struct stream, io);
	struct rig_load *load = stream->worker->load;
	uint64_t *words = stream->iov.iov_base, last = BLOCK / sizeof(*words) - 1;

	if (io->status < 0)
		load->failed++;
	else if (io->op == BDEV_OP_READ && (words[0] != stream->stamp || words[last] != words[0]))
		load->wrong++;
	if (core_reactor_self() != stream->worker->disk.reactor)
		load->wrong++;
	stream->worker->completed++;
	if (io->status < 0 || load->stopping) {
		load->running--;
		return;
	}
	io->op = io->op == BDEV_OP_WRITE ? BDEV_OP_READ : BDEV_OP_WRITE;
	words[0] = words[last] = io->op == BDEV_OP_WRITE ? ++stream->stamp : 0;
	bdev_submit(stream->worker->disk.channel, io);
}

static void worker_start(void *arg)
{
	struct worker *worker = arg;

	for (unsigned i = 0; i < worker->load->depth; i++)
		stream_next(&worker->streams[i].io);
}

struct rig_load *rig_load_start(unsigned depth)
{
	struct rig_load *load = calloc(1, sizeof(*load));

	load->depth = depth;
	load->running = 2 * depth;
	CU_ASSERT_EQUAL_FATAL(core_dma_alloc(2UL * depth * BLOCK, -1, &load->buffers), 0);
	for (unsigned w = 0; w < 2; w++) {
		struct worker *worker = &load->workers[w];

		worker->load = load;
		unit_disk_open(&worker->disk, "cn1", w);
		CU_ASSERT_EQUAL_FATAL(bdev_map(worker->disk.bdev, load->buffers), 0);
		for (unsigned i = 0; i < depth; i++) {
			struct stream *stream = &worker->streams[i];
			size_t offset = (size_t)(w * depth + i) * BLOCK;

			*stream = (struct stream){
				.io = { .done = stream_next,
					.iov = &stream->iov,
					.offset = offset,
					.length = BLOCK,
					.iov_count = 1,
					.op = BDEV_OP_FLUSH },
				.iov = { (char *)load->buffers->addr + offset, BLOCK },
				.stamp = offset << 20,
				.worker = worker,
			};
		}
		core_reactor_call(worker->disk.reactor, worker_start, worker);
	}
	return load;
}

void rig_load_await_progress(struct rig_load *load)
{
	for (unsigned w = 0; w < 2; w++) {
		unsigned goal = load->workers[w].completed + 3 * load->depth;

		UNIT_AWAIT(load->workers[w].completed >= goal);
	}
}

unsigned rig_load_stop(struct rig_load *load)
{
	load->stopping = true;
	UNIT_AWAIT(load->running == 0);
	CU_ASSERT_EQUAL(load->wrong, 0);

	unsigned failed = load->failed;

	for (unsigned w = 0; w < 2; w++) {
		bdev_unmap(load->workers[w].disk.bdev, load->buffers);
		unit_disk_close(&load->workers[w].disk);
	}
	core_dma_put(load->buffers);
	free(load);
	return failed;
}
