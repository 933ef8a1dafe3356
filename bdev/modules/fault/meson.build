bdev_sources += files('delay.c', 'error.c')
bdev_rpc_sources += files('rpc.c')
