bdev_sources += files('cache.c', 'header.c', 'image.c', 'map.c', 'qcow2.c')
bdev_rpc_sources += files('rpc.c')
bdev_dependencies += [dependency('libisal'), dependency('libzstd')]
