nbd_sources = files(
  'address.c',
  'contexts.c',
  'export.c',
  'handover.c',
  'handshake.c',
  'listener.c',
  'pipeline.c',
  'transmission.c',
  'wire.c',
)
nbd = declare_dependency(link_with: static_library('nbd', nbd_sources, dependencies: bdev), dependencies: bdev)
nbd_control = declare_dependency(
  link_with: static_library('nbd-control', 'rpc.c', 'rpc_takeover.c', dependencies: [nbd, bdev_control]),
  dependencies: [nbd, bdev_control],
)
