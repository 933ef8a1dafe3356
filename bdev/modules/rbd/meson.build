bdev_sources += files('connection.c', 'cookie.c', 'device.c', 'extent.c', 'handover.c', 'io.c', 'snapshot.c', 'watch.c', 'writers.c')
bdev_rpc_sources += files('rpc.c', 'rpc_cluster.c', 'rpc_takeover.c')
cc.has_header('rbd/librbd.h', required: true) # the library itself is loaded on first use
