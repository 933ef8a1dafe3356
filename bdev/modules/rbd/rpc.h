/* What the module's methods share. */
#pragma once

#include "bdev/modules/rbd/rbd.h"
#include "bdev/rpc.h"

#define RBD_SETTINGS_MAX 128

/* A cluster's description, and the memory that it points into. Zero it to start. */
struct rbd_rpc_cluster {
	struct bdev_rbd_cluster description;
	json_object *params;
	const char *settings[2 * RBD_SETTINGS_MAX + 1];
};

extern const struct control_kind *const rbd_rpc_image_kind;
extern const struct control_method rbd_rpc_cluster_methods[];
extern const struct control_takeover rbd_takeover;

/* In a plan: fails unless an image's parameters describe one cluster, or name a registered one. */
int rbd_rpc_cluster_check(struct control_call *call);
/* Finds the cluster of an image with these parameters. */
int rbd_rpc_cluster_read(json_object *params, struct rbd_rpc_cluster *cluster);
void rbd_rpc_cluster_release(struct rbd_rpc_cluster *cluster);
/* Takes a key out of settings that are to be shown. */
void rbd_rpc_hide_key(json_object *settings);

bool rbd_rpc_can_stand_by(const struct control_object *image);
/* On standby: the number that Ceph knows the predecessor by, if that has this bdev; or 0. */
uint64_t rbd_rpc_get_predecessor(const char *name);
