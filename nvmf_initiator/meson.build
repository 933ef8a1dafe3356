nvmf_initiator_sources = files(
  'address.c',
  'auth.c',
  'discovery.c',
  'fabrics.c',
  'host.c',
  'initiator.c',
  'rdma.c',
  'rdma_io.c',
  'rdma_memory.c',
  'rdma_queue.c',
  'tcp.c',
  'tcp_receive.c',
  'tcp_send.c',
  'tcp_stream.c',
  'tcp_wakeup.c',
)
nvmf_initiator_dependencies = [core, nvme, nvmf_common, dependency('uuid')]
nvmf_initiator = declare_dependency(
  link_with: static_library(
    'nvmf_initiator',
    nvmf_initiator_sources,
    dependencies: nvmf_initiator_dependencies,
  ),
  dependencies: nvmf_initiator_dependencies,
)
