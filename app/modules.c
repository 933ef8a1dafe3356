#include "app/modules.h"

#include "control/control.h"

#define ADD(module)                                        \
	do {                                               \
		extern const struct control_module module; \
		control_module_add(&(module));             \
	} while (0)

void app_modules_add(void)
{
	ADD(bdev_control_module); /* the layer itself */
	ADD(bdev_file_module);
	ADD(bdev_qcow2_module);
	ADD(bdev_memory_module);
	ADD(bdev_nvme_module);
	ADD(bdev_rbd_module);
	ADD(bdev_crypt_module);
	ADD(bdev_split_module);
	ADD(bdev_fault_module);
	ADD(bdev_passthru_module);
	ADD(bdev_pool_module);	 /* after all that a pool may lie on, so that it stops first */
	ADD(bdev_mirror_module); /* last, so that moves stop before their storage */
}
