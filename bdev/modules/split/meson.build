bdev_sources += files('split.c')
bdev_rpc_sources += files('rpc.c')
