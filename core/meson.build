core_sources = files(
  'clock.c',
  'cpuset.c',
  'dma.c',
  'dma_domain.c',
  'error.c',
  'histogram.c',
  'loan.c',
  'log.c',
  'message.c',
  'patience.c',
  'reactor.c',
  'reactor_set.c',
  'scope.c',
  'socket.c',
  'thread.c',
  'workers.c',
)
core = declare_dependency(
  link_with: static_library('core', core_sources, include_directories: root, dependencies: dpdk),
  include_directories: root,
  dependencies: dpdk,
)
