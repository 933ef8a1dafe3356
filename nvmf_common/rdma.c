/* What either end asks of an RDMA device. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "nvmf_common/rdma.h"

int nvmf_rdma_explain(const char *name, const char *what)
{
	int cause = errno ?: EIO;
	char remedy[160] = "see the kernel's log";
	struct rlimit limit;

	if ((cause == ENOMEM || cause == EPERM) && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
	    limit.rlim_cur != RLIM_INFINITY)
		snprintf(remedy, sizeof remedy,
			 "raise the memlock limit of %lu KiB, with `ulimit -l unlimited` or "
			 "systemd's LimitMEMLOCK=infinity",
			 (unsigned long)(limit.rlim_cur / CORE_KIB));
	errno = cause;
	return core_fail(-cause, "%s: the RDMA device cannot %s: %m; %s", name, what, remedy);
}

int nvmf_rdma_open_events(const char *name, struct rdma_event_channel **events)
{
	if (!(*events = rdma_create_event_channel()))
		return core_fail(
			-ENODEV,
			"%s: no RDMA device can be opened: %m; check that `rdma link` lists "
			"one, that the module rdma_ucm is loaded, and that this user may "
			"open /dev/infiniband",
			name);
	fcntl((*events)->fd, F_SETFL, O_NONBLOCK);
	return 0;
}

int nvmf_rdma_numa_node(const struct ibv_device *device)
{
	char path[IBV_SYSFS_PATH_MAX + 32], text[16];

	snprintf(path, sizeof path, "%s/device/numa_node", device->ibdev_path);

	FILE *file = fopen(path, "re");
	int node = file && fgets(text, sizeof text, file) ? (int)strtol(text, NULL, 10) : -1;

	if (file)
		fclose(file);
	return node;
}

int nvmf_rdma_cq_create(struct nvmf_rdma_cq *cq, struct ibv_context *device, unsigned entries,
			unsigned turn)
{
	if (!(cq->channel = ibv_create_comp_channel(device)) ||
	    fcntl(cq->channel->fd, F_SETFL, O_NONBLOCK) < 0)
		return -1;
	cq->cq = ibv_create_cq(device, (int)entries, NULL, cq->channel,
			       (int)(turn % device->num_comp_vectors));
	return cq->cq ? 0 : -1;
}

void nvmf_rdma_cq_destroy(struct nvmf_rdma_cq *cq)
{
	if (cq->cq) {
		ibv_ack_cq_events(cq->cq, cq->events_taken);
		ibv_destroy_cq(cq->cq);
	}
	if (cq->channel)
		ibv_destroy_comp_channel(cq->channel);
}

/* Old events are read here rather than on waking, where a request would wait for it. */
bool nvmf_rdma_cq_arm(struct nvmf_rdma_cq *cq)
{
	struct ibv_cq *fired;
	void *context;

	while (ibv_get_cq_event(cq->channel, &fired, &context) == 0)
		cq->events_taken++;
	return ibv_req_notify_cq(cq->cq, 0) == 0;
}
