bdev_sources += files('aio.c', 'direct.c', 'file.c', 'format.c', 'full.c', 'guard.c', 'io.c', 'uring.c')
bdev_sources += files('stall.c', 'volume.c')
bdev_sources += files('identity.c', 'watch.c')
bdev_rpc_sources += files('rpc.c')
bdev_dependencies += [dependency('liburing'), cc.find_library('aio')]
