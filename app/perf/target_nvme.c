/* An NVMe namespace as a target, straight on the driver: what a bdev costs is the difference. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "app/perf/local.h"
#include "bdev/modules/nvme/rpc.h"
#include "nvme/nvme.h"

struct nvme_target {
	struct perf_target target;
	struct nvme_ctrlr *ctrlr;
	const struct nvme_ns *ns;
};

struct slot {
	struct nvme_request request;
	struct iovec iov;
	struct perf_local *owner;
	uint16_t index;
};

struct driver_queue {
	struct perf_local local;
	struct nvme_qpair *qpair;
	struct nvme_ctrlr *ctrlr;
	struct slot slots[];
};

static void slot_done(struct nvme_request *request)
{
	struct slot *slot = CORE_CONTAINER_OF(request, struct slot, request);

	perf_local_complete(slot->owner, slot->index, request->status);
}

static void queue_submit(struct perf_queue *queue, const uint16_t *slots, unsigned count)
{
	struct driver_queue *state = queue->state;

	for (unsigned i = 0; i < count; i++) {
		const struct perf_request *wanted = &queue->requests[slots[i]];
		struct nvme_request *request = &state->slots[slots[i]].request;

		request->offset = wanted->offset;
		request->op = wanted->write ? NVME_OP_WRITE : NVME_OP_READ;
		nvme_qpair_submit(state->qpair, request);
	}
}

static void queue_close(struct perf_queue *queue)
{
	struct driver_queue *state = queue->state;

	nvme_ctrlr_unmap(state->ctrlr, state->local.region);
	perf_local_close(queue);
}

static int queue_open(struct perf_target *target, unsigned index, struct perf_queue *queue)
{
	const struct nvme_target *self = CORE_CONTAINER_OF(target, struct nvme_target, target);
	const struct perf_shape *shape = &target->shape;
	int rc = perf_local_open(queue, shape,
				 sizeof(struct driver_queue) + shape->depth * sizeof(struct slot));
	struct driver_queue *state = queue->state;

	if (rc < 0)
		return rc;
	if ((rc = nvme_ctrlr_map(self->ctrlr, state->local.region)) < 0) {
		perf_local_close(queue);
		return rc;
	}
	state->ctrlr = self->ctrlr;
	state->qpair = nvme_ctrlr_qpair(self->ctrlr, queue->reactor);
	for (unsigned i = 0; i < shape->depth; i++)
		state->slots[i] = (struct slot){
			.request = { .done = slot_done,
				     .ns = self->ns,
				     .iov = &state->slots[i].iov,
				     .iov_count = 1,
				     .length = shape->io_size },
			.iov = { queue->buffers + (size_t)i * shape->io_size, shape->io_size },
			.owner = &state->local,
			.index = i,
		};
	return 0;
}

static void target_destroy(struct perf_target *target)
{
	struct nvme_target *self = CORE_CONTAINER_OF(target, struct nvme_target, target);

	if (self->ctrlr)
		nvme_ctrlr_detach(self->ctrlr);
	free(self);
}

static const struct perf_target_ops ops = {
	.open = queue_open,
	.close = queue_close,
	.destroy = target_destroy,
	.submit = queue_submit,
	.reap = perf_local_reap,
};

static int choose_namespace(struct nvme_target *self, uint32_t nsid)
{
	struct perf_target *target = &self->target;
	struct nvme_ns_info info;

	while ((self->ns = nvme_ctrlr_next_ns(self->ctrlr, self->ns))) {
		nvme_ns_get_info(self->ns, &info);
		if (!nsid || info.nsid == nsid)
			break;
	}
	if (!self->ns)
		return core_fail(-ENOENT, "%s: the controller has no such namespace", target->name);
	if (!nsid && nvme_ctrlr_next_ns(self->ctrlr, self->ns))
		return core_fail(-EINVAL, "%s: the controller has several namespaces; add ,nsid=N",
				 target->name);
	if (info.refusal[0])
		return core_fail(-EOPNOTSUPP, "%s: %s", target->name, info.refusal);
	if (target->shape.io_size > info.limits.max_transfer)
		return core_fail(-EINVAL,
				 "%s: a command moves at most %u bytes; lower -o, or use --disk, "
				 "which splits requests",
				 target->name, info.limits.max_transfer);
	target->size = info.size;
	target->block_size = info.block_size;
	target->read_only = info.read_only;
	return 0;
}

int perf_nvme_create(const char *uri, const struct perf_shape *shape, struct perf_target **target)
{
	static unsigned count;
	struct nvme_target *self = calloc(1, sizeof(*self));
	struct nvme_options options;
	char name[32];
	uint32_t nsid;
	int rc;

	if (!self)
		return core_fail(-ENOMEM, "out of memory");
	self->target = (struct perf_target){ .ops = &ops, .name = uri, .shape = *shape };
	snprintf(name, sizeof(name), "nvme%u", count++);
	if ((rc = nvme_rpc_read_source(name, uri, &options, &nsid)) < 0 ||
	    (rc = nvme_ctrlr_attach(&options, NULL, NULL, &self->ctrlr)) < 0 ||
	    (rc = nvme_ctrlr_wait(self->ctrlr, NVME_FOREVER)) < 0 ||
	    (rc = choose_namespace(self, nsid)) < 0) {
		target_destroy(&self->target);
		return rc;
	}
	*target = &self->target;
	return 0;
}
