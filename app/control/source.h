/* A SOURCE of --disk, taken apart. */
#pragma once

#include "app/control/param.h"

struct source {
	const struct scheme *scheme;
	const char *address;  /* what follows the scheme's prefix */
	json_object *options; /* checked against the scheme's */
	json_object *params;  /* of the call; "name" and any "block_size" are set */
	char *text;	      /* which `address` points into */
};

struct scheme {
	const char *prefix;
	const char *method;
	int (*create)(const struct source *source);
	const struct control_param *options;
	const char *trtype; /* NULL but for NVMe */
};

/* Fills in the parameters of bdev_nvme_attach_controller, and adds key files to the keyring. */
int control_source_nvme_params(const struct source *source);
