bdev_rpc_sources += files('rpc.c')
