nvmf_common_dependencies = [core, dependency('libcrypto'), dependency('libisal')]
nvmf_common = declare_dependency(
  link_with: static_library('nvmf_common', 'secret.c', dependencies: nvmf_common_dependencies),
  dependencies: nvmf_common_dependencies,
)
