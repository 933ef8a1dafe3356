/* What the methods of bdev modules share. */
#pragma once

#include "bdev/bdev.h"
#include "control/takeover.h"

extern const struct control_module bdev_control_module;
extern const struct control_method bdev_report_methods[], bdev_qos_methods[], bdev_stats_methods[],
	bdev_health_methods[], bdev_snapshot_methods[], bdev_waits_methods[];
extern const struct control_takeover bdev_takeover;
extern const struct control_metric bdev_metrics[];

/* A kind of object that offers bdevs. Its `type` is the name of their module. */
struct bdev_kind {
	struct control_kind kind;
	/* Optional. Fills "driver_specific", which starts with a copy of the parameters at `own`.
	 */
	void (*describe)(json_object *drivers, json_object *own, const struct bdev_info *info);
	/* Optional. Grows the bdev, or with size 0 takes up that of its storage. */
	int (*resize)(const struct bdev_info *info, uint64_t size);
	uint64_t size_unit; /* what a new size is a multiple of; 0: a block */
};

/* The fields of a kind whose object is one bdev of the same name. */
#define BDEV_KIND(type_)                                                                 \
	.noun = "bdev", .type = (type_), .subsystem = "bdev", .offers = bdev_rpc_offers, \
	.stop = bdev_rpc_stop
#define BDEV_UUID_PARAM CONTROL_PARAM("uuid", UUID, OPTIONAL, "its UUID; random by default")
#define BDEV_NAME_PARAM CONTROL_PARAM("name", STRING, REQUIRED, "the bdev's name")
#define BDEV_DELETE_METHOD(name_, kind_, ...)                     \
	{ .name = (name_),                                        \
	  .plan = bdev_rpc_delete,                                \
	  .kind = &(kind_).kind,                                  \
	  .help = "Deletes a bdev once its requests have ended.", \
	  .params = CONTROL_PARAMS(BDEV_NAME_PARAM),              \
	  __VA_ARGS__ }

bool bdev_rpc_offers(const struct control_object *object, const char *name);
int bdev_rpc_stop(const struct control_step *step);
/* Plans that add and remove the object "name" of the method's kind. The first returns the name. */
int bdev_rpc_create(struct control_call *call);
int bdev_rpc_delete(struct control_call *call);
/* In a plan: finds the object of the method's `target`, which must be of its kind if it has one. */
int bdev_rpc_target(struct control_call *call, struct control_object **provider,
		    char name[BDEV_NAME_MAX + 1]);
/* A plan that keeps the call as a setting of that bdev. */
int bdev_rpc_set(struct control_call *call);
/* Reads the checked parameter "uuid". */
void bdev_rpc_get_uuid(json_object *params, uuid_t uuid);
/* As bdev_find(), but it explains a failure. */
int bdev_rpc_find(const char *name, struct bdev **bdev);
/* Returns a reference to the bdev that a step needs, or NULL if it has none or that has gone. */
struct bdev *bdev_rpc_find_need(const struct control_step *step);
/* Returns the kind of the bdev's object, or NULL. `params`, unless NULL, gets a copy of its own. */
const struct bdev_kind *bdev_rpc_get_kind(const char *name, json_object **params);
/* Whether a layer is stacked on this bdev. */
bool bdev_rpc_is_claimed(const char *name);

/* Adds "assigned_rate_limits", any "rate_limits" and, if the bdev is in a group, "qos_group". */
void bdev_qos_describe(json_object *item, struct bdev *bdev);
/* The name of a limit in parameters, replies and metrics. */
const char *bdev_qos_name(enum bdev_qos_kind kind);
/* Sets a key for each kind of bdev_time. */
void bdev_describe_waits(json_object *item, struct bdev *bdev);
void bdev_put_metrics(struct control_page *page);
