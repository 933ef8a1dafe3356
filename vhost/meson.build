vhost_sources = files(
  'blk.c',
  'chain.c',
  'controller.c',
  'device.c',
  'dirty_log.c',
  'drops.c',
  'inflight.c',
  'memory.c',
  'messages.c',
  'notify.c',
  'queue.c',
  'ring.c',
  'session.c',
  'transport.c',
)
vhost = declare_dependency(
  link_with: static_library('vhost', vhost_sources, dependencies: bdev),
  # See transport.c. DPDK calls the wrappers, and it is linked after us.
  link_args: [
    '-Wl,--wrap=accept,--wrap=bind,--wrap=recvmsg',
    '-Wl,--undefined=__wrap_accept,--undefined=__wrap_bind',
  ],
  dependencies: bdev,
)
