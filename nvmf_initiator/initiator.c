/* The list of fabrics. */
#include "nvmf_initiator/fabrics.h"
#include "nvmf_initiator/nvmf_initiator.h"
#include "nvmf_initiator/rdma.h"

void nvmf_initiator_register(void)
{
	nvme_transport_register(&nvmf_rdma_transport);
	nvme_transport_register(&nvmf_tcp_transport);
}
