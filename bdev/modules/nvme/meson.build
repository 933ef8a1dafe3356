bdev_sources += files('choice.c', 'ctrlr.c', 'disk.c', 'follow.c', 'io.c', 'report.c')
bdev_rpc_sources += files(
  'discovery.c',
  'discovery_paths.c',
  'rpc.c',
  'rpc_discovery.c',
  'rpc_multipath.c',
  'rpc_options.c',
  'rpc_pasted.c',
  'rpc_report.c',
  'rpc_source.c',
  'rpc_stop.c',
)
bdev_dependencies += nvme
bdev_rpc_dependencies += nvmf_initiator
