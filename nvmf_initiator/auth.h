/* In-band authentication. */
#pragma once

#include "nvme/transport.h"

/* On the controller's thread, after a Connect whose answer asked for it. */
int nvmf_authenticate(struct nvme_queue *queue);
