nvmf_target_sources = files(
  'address.c',
  'admin.c',
  'admission.c',
  'auth.c',
  'connect.c',
  'ctrlr.c',
  'discovery.c',
  'events.c',
  'identify.c',
  'io.c',
  'logs.c',
  'namespace.c',
  'port.c',
  'qpair.c',
  'rdma.c',
  'rdma_io.c',
  'rdma_qpair.c',
  'report.c',
  'request.c',
  'subsystem.c',
  'target.c',
  'tcp.c',
  'tcp_gather.c',
  'tcp_receive.c',
  'tcp_send.c',
)
nvmf_target = declare_dependency(
  link_with: static_library('nvmf_target', nvmf_target_sources, dependencies: [bdev, nvmf_common]),
  dependencies: [bdev, nvmf_common],
)
nvmf_target_control = declare_dependency(
  link_with: static_library(
    'nvmf_target-control',
    files('rpc.c', 'rpc_listener.c', 'rpc_namespace.c', 'rpc_report.c', 'rpc_subsystem.c', 'rpc_url.c'),
    dependencies: [nvmf_target, bdev_control],
  ),
  dependencies: [nvmf_target, bdev_control],
)
