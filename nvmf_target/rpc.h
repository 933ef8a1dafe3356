/*
 * The target's objects. A subsystem's *parts* (hosts, namespaces and listeners) are objects of
 * their own, with its NQN as their parameter "nqn".
 */
#pragma once

#include "bdev/rpc.h"
#include "nvmf_target/nvmf_target.h"

#define NVMF_CONFIG_SUBSYSTEM "nvmf"
#define NVMF_DEFAULT_NAMESPACES 256
#define NVMF_PART_NAME_MAX (2 * NVME_NQN_LENGTH)

#define NVMF_NQN_PARAM CONTROL_PARAM("nqn", STRING, REQUIRED, "the subsystem's NQN")
#define NVMF_TARGET_PARAM \
	CONTROL_PARAM("tgt_name", CHOICE, OPTIONAL, "there is one", CONTROL_CHOICES("nvmf_tgt"))
#define NVMF_CODES .params_code = CONTROL_INVALID_PARAMS, .failure_code = CONTROL_INVALID_PARAMS

extern const struct control_module nvmf_target_module;
extern const struct control_kind nvmf_transport_kind, nvmf_subsystem_kind, nvmf_host_kind,
	nvmf_namespace_kind, nvmf_listener_kind, nvmf_referral_kind;
extern const struct control_method nvmf_subsystem_methods[], nvmf_namespace_methods[],
	nvmf_listener_methods[], nvmf_report_methods[];
extern const struct control_scheme nvmf_export_schemes[];
extern const struct control_metric nvmf_metrics[];

/* ---- rpc.c ---- */

/* Reads a transport's parameters, which may be NULL, over the defaults. */
struct nvmf_limits nvmf_rpc_limits(json_object *params);

/* ---- rpc_subsystem.c: under the lock, but for the last ---- */

const char *nvmf_rpc_nqn(const struct control_object *object);
/* Returns the subsystem's next part of this kind. It takes NULL for the start. */
struct control_object *nvmf_rpc_next_part(const struct control_object *part,
					  const struct control_kind *kind, const char *nqn);
#define NVMF_FOREACH_PART(part, kind, nqn) \
	for (struct control_object *part = NULL; ((part) = nvmf_rpc_next_part(part, kind, nqn));)

/* Finds the call's subsystem. `found` is NULL for discovery's, which has no object. */
int nvmf_rpc_find_subsystem(struct control_call *call, struct control_object **found);
/* Adds an object. What the state file has takes the place of a flag's. */
int nvmf_rpc_add(struct control_call *call, const struct control_kind *kind, const char *name);
/* A subsystem's options, from parameters that may be NULL. */
struct nvmf_subsystem_options nvmf_rpc_subsystem_options(json_object *params);
/* In a part's step at the server's start: waits for the subsystem's objects of this kind to start.
 */
void nvmf_rpc_await(const struct control_step *step, const struct control_kind *kind);

/* ---- rpc_listener.c ---- */

/* Reads the member `key` of parameters that have been checked. */
struct nvmf_endpoint nvmf_rpc_endpoint(json_object *params, const char *key);
void nvmf_rpc_put_endpoint(json_object *address, const struct nvmf_endpoint *endpoint);
/* Under the lock. Returns NULL if there is none. */
struct control_object *nvmf_rpc_find_listener(struct control_call *call, const char *nqn,
					      const struct nvmf_endpoint *endpoint);
void nvmf_rpc_ana_states(json_object *params, uint8_t states[NVMF_NAMESPACES_MAX + 1]);

/* ---- rpc_url.c: a namespace's `report_export` and `remove` ---- */

void nvmf_rpc_report_export(const struct control_object *ns, json_object *report);
int nvmf_rpc_remove_export(struct control_call *call, struct control_object *ns);

/* ---- rpc_report.c ---- */

void nvmf_put_metrics(struct control_page *page);
