bdev_sources = files(
  'channel.c',
  'io.c',
  'malloc.c',
  'null.c',
  'registry.c',
  'reshape.c',
  'stats.c',
)
bdev_dependencies = [core, dependency('uuid')]
bdev = declare_dependency(
  link_with: static_library('bdev', bdev_sources, dependencies: bdev_dependencies),
  dependencies: bdev_dependencies,
)
