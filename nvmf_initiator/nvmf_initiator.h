/* NVMe over Fabrics: more transports for the driver in nvme/. */
#pragma once

/* Makes the fabrics' trtypes known to the driver, before any controller uses one. */
void nvmf_initiator_register(void);
