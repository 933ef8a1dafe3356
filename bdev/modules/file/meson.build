bdev_sources += files(
  'aio.c',
  'batch.c',
  'direct.c',
  'extent.c',
  'file.c',
  'format.c',
  'full.c',
  'guard.c',
  'identity.c',
  'io.c',
  'stall.c',
  'uring.c',
  'volume.c',
  'watch.c',
)
bdev_rpc_sources += files('rpc.c')
bdev_dependencies += [dependency('liburing'), cc.find_library('aio')]
