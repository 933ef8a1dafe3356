/* In-band authentication. */
#include <errno.h>

#include "nvmf_initiator/auth.h"

int nvmf_authenticate(struct nvme_queue *queue)
{
	return core_fail(-EOPNOTSUPP, "%s: the target demands DH-HMAC-CHAP, which this build lacks",
			 queue->link->name);
}
