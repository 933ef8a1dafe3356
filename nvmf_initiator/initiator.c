/* The list of fabrics. */
#include "nvmf_initiator/fabrics.h"
#include "nvmf_initiator/nvmf_initiator.h"

void nvmf_initiator_register(void)
{
}
