bdev_sources += files('cryptsetup.c', 'layer.c', 'luks.c', 'luks_format.c', 'secret.c', 'xts.c')
bdev_rpc_sources += files('rpc.c', 'rpc_luks.c', 'rpc_spdk.c', 'rpc_takeover.c')
# Both are loaded when first used.
foreach library : [dependency('libcryptsetup'), dependency('libgcrypt')]
  bdev_dependencies += library.partial_dependency(compile_args: true, includes: true)
endforeach
