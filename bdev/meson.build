bdev_sources = files(
  'blank.c',
  'blocking.c',
  'channel.c',
  'exports.c',
  'extent.c',
  'gate.c',
  'handle.c',
  'health.c',
  'hold.c',
  'io.c',
  'qos.c',
  'range_lock.c',
  'registry.c',
  'reopen.c',
  'reshape.c',
  'seal.c',
  'snapshot.c',
  'stack.c',
  'stats.c',
  'throttle.c',
  'times.c',
  'track.c',
  'witness.c',
)
bdev_dependencies = [core, dependency('blkid'), dependency('uuid')]
# What knows the control plane is a library apart, which the data path's tests do without.
bdev_rpc_sources = files(
  'rpc.c',
  'rpc_health.c',
  'rpc_metrics.c',
  'rpc_qos.c',
  'rpc_report.c',
  'rpc_snapshot.c',
  'rpc_stats.c',
  'rpc_takeover.c',
  'rpc_waits.c',
)
bdev_rpc_dependencies = [control, dependency('libcrypto')]

# Each adds to those four lists.
foreach module : ['crypt', 'fault', 'file', 'memory', 'mirror', 'nvme', 'passthru', 'pool', 'qcow2', 'rbd', 'split']
  subdir('modules' / module)
endforeach

bdev = declare_dependency(
  link_with: static_library('bdev', bdev_sources, dependencies: bdev_dependencies),
  dependencies: bdev_dependencies,
)
bdev_control = declare_dependency(
  link_with: static_library('bdev-control', bdev_rpc_sources, dependencies: [bdev, bdev_rpc_dependencies]),
  dependencies: [bdev, bdev_rpc_dependencies],
)
