vhost_sources = files(
  'admission.c',
  'adopted.c',
  'blk.c',
  'chain.c',
  'controller.c',
  'device.c',
  'dirty_log.c',
  'drops.c',
  'eal.c',
  'inflight.c',
  'memory.c',
  'messages.c',
  'notify.c',
  'queue.c',
  'reader.c',
  'record.c',
  'record_socket.c',
  'ring.c',
  'session.c',
  'sharing.c',
  'store.c',
  'takeover.c',
  'transport.c',
)
vhost = declare_dependency(
  link_with: static_library('vhost', vhost_sources, dependencies: bdev),
  dependencies: bdev,
)
vhost_control = declare_dependency(
  link_with: static_library(
    'vhost-control',
    files('rpc.c', 'rpc_disk.c', 'rpc_poll.c', 'rpc_takeover.c'),
    dependencies: [vhost, bdev_control],
  ),
  dependencies: [vhost, bdev_control],
)
