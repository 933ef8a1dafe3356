nvme_sources = files(
  'admin.c',
  'ana.c',
  'bringup.c',
  'ctrlr.c',
  'iommu.c',
  'iova.c',
  'lifecycle.c',
  'ns.c',
  'options.c',
  'pcie.c',
  'pcie_queue.c',
  'qpair.c',
  'quirks.c',
  'recovery.c',
  'vfio.c',
)
nvme_dependencies = [core, dependency('libnvme'), dependency('uuid')]
nvme = declare_dependency(
  link_with: static_library('ferrule-nvme', nvme_sources, dependencies: nvme_dependencies),
  dependencies: nvme_dependencies,
)
