bdev_sources = files(
  'aio.c',
  'channel.c',
  'delay.c',
  'error.c',
  'file.c',
  'file_guard.c',
  'file_io.c',
  'io.c',
  'malloc.c',
  'null.c',
  'nvme_choice.c',
  'nvme_ctrlr.c',
  'nvme_disk.c',
  'nvme_follow.c',
  'nvme_io.c',
  'nvme_report.c',
  'registry.c',
  'reshape.c',
  'split.c',
  'stack.c',
  'stats.c',
  'uring.c',
)
bdev_dependencies = [core, nvme, dependency('uuid'), dependency('liburing'), cc.find_library('aio')]
bdev = declare_dependency(
  link_with: static_library('bdev', bdev_sources, dependencies: bdev_dependencies),
  dependencies: bdev_dependencies,
)
