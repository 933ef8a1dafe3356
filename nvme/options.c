/* The options of a controller, and the transports that they can name. */
#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <strings.h>

#include "nvme/internal.h"
#include "nvme/pcie.h"

/* A fence is up to three times this, and must fit a request's 32 bits of milliseconds. */
#define MAX_KEEP_ALIVE_NS (3600 * CORE_SEC)
#define MAX_QUIESCE_NS (3600 * CORE_SEC)

const struct nvme_policy nvme_default_policy = {
	.timeout_action = NVME_TIMEOUT_ABORT,
	.io_timeout_ns = 30 * CORE_SEC,
	.admin_timeout_ns = 60 * CORE_SEC,
	.retry_count = 3,
	.keep_alive_ns = 5 * CORE_SEC,
	.connect_timeout_ns = 10 * CORE_SEC,
	.reconnect_delay_ns = CORE_SEC,
	.ctrlr_loss_ns = NVME_FOREVER,
	.dhchap_digests = 0x0e,	 /* SHA-256, -384 and -512 */
	.dhchap_dhgroups = 0x3f, /* none, and ffdhe2048 to ffdhe8192 */
};

static pthread_mutex_t transports_lock = PTHREAD_MUTEX_INITIALIZER;
static const struct nvme_transport *transports[8] = { &nvme_pcie_transport };

static bool hotplug;

void nvme_set_hotplug(bool enabled)
{
	__atomic_store_n(&hotplug, enabled, __ATOMIC_RELAXED);
}

bool nvme_get_hotplug(void)
{
	return __atomic_load_n(&hotplug, __ATOMIC_RELAXED);
}

void nvme_transport_register(const struct nvme_transport *transport)
{
	CORE_LOCK_SCOPE(&transports_lock);
	size_t i = 0;

	while (transports[i] && transports[i] != transport)
		i++;
	assert(i + 1 < CORE_ARRAY_SIZE(transports));
	transports[i] = transport;
}

const struct nvme_transport *nvme_transport_find(const char *name)
{
	CORE_LOCK_SCOPE(&transports_lock);
	char known[128] = "";
	int length = 0;

	for (size_t i = 0; transports[i]; i++) {
		if (strcasecmp(transports[i]->name, name) == 0)
			return transports[i];
		length += snprintf(known + length, sizeof(known) - length, "%s%s", i ? ", " : "",
				   transports[i]->name);
	}
	core_error_set("nvme: unknown trtype \"%s\"; use one of: %s", name, known);
	return NULL;
}

int nvme_policy_check(const struct nvme_policy *policy)
{
	uint64_t loss = policy->ctrlr_loss_ns, fast_fail = policy->fast_io_fail_ns;

	if (policy->keep_alive_ns < CORE_MSEC || policy->keep_alive_ns > MAX_KEEP_ALIVE_NS)
		return core_fail(-EINVAL, "nvme: the keep-alive time-out must be from 1 ms to an "
					  "hour; it cannot be off, as it fences lost writes");
	if (policy->quiesce_ns > MAX_QUIESCE_NS)
		return core_fail(-EINVAL, "nvme: the command quiesce time must be at most an hour");
	if (policy->retry_count < -1)
		return core_fail(-EINVAL, "nvme: the retry count must be -1 (endless) or more");
	if (loss && !policy->reconnect_delay_ns)
		return core_fail(-EINVAL, "nvme: the reconnect delay cannot be 0 unless the "
					  "controller loss time-out is too");
	if (loss && policy->reconnect_delay_ns > (fast_fail ? fast_fail : loss))
		return core_fail(-EINVAL, "nvme: the reconnect delay must not exceed the fast I/O "
					  "fail or controller loss time-out");
	if (fast_fail > loss)
		return core_fail(-EINVAL, "nvme: the fast I/O fail time-out must not exceed the "
					  "controller loss time-out");
	return 0;
}

int nvme_options_normalize(struct nvme_options *options)
{
	const struct nvme_transport *transport = nvme_transport_find(options->trid.trtype);
	struct nvme_policy *policy = &options->policy;
	int rc;

	if (!transport)
		return -EINVAL;
	if ((rc = nvme_policy_check(policy)) < 0)
		return rc;
	if (options->queue_depth > NVME_MAX_DEPTH)
		return core_fail(-EINVAL, "nvme: a queue depth of %u is past the limit of %u",
				 options->queue_depth, NVME_MAX_DEPTH);
	snprintf(options->trid.trtype, sizeof(options->trid.trtype), "%s", transport->name);
	if (!options->queue_depth)
		options->queue_depth = NVME_DEFAULT_DEPTH;
	if (!policy->admin_timeout_ns)
		policy->admin_timeout_ns = nvme_default_policy.admin_timeout_ns;
	if (!policy->connect_timeout_ns)
		policy->connect_timeout_ns = nvme_default_policy.connect_timeout_ns;
	options->keep_trying &= transport->fabrics;
	return transport->normalize(options);
}
