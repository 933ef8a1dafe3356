bdev_sources += files('copier.c', 'mirror.c')
bdev_rpc_sources += files(
  'rpc.c',
  'rpc_end.c',
  'rpc_image.c',
  'rpc_run.c',
  'rpc_sample.c',
  'rpc_source.c',
  'rpc_start.c',
  'rpc_takeover.c',
  'rpc_window.c',
)
