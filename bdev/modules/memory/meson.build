bdev_sources += files('malloc.c', 'null.c')
bdev_rpc_sources += files('rpc.c', 'rpc_takeover.c')
